"""The secure sum of vectors of whole numbers, a chunk at a time: masking, then unmasking.

Each vector ends in zero coordinates. They expose a mask or a share that did not cancel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from dppfl.protocol.secure_sum.field import Field, FieldSum, Words, scratch
from dppfl.protocol.secure_sum.parts import LengthTest
from dppfl.protocol.secure_sum.vectors import Bytes, ForEach, VectorSource, VectorWriter
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import HaltReason

ZERO_COORDINATES = 4

# Each is called once for each chunk, on any thread, and may overwrite the `PASSING` slot.
GiveValues = Callable[[int, int], NDArray[Any]]  # From a first coordinate and a count.
TakeSum = Callable[[int, NDArray[Any]], None]  # A first coordinate, and the sums from there on.


class FailedSumError(Exception):
    """No honest uploads and mask sums add up to this."""

    def __init__(self, reason: HaltReason) -> None:
        super().__init__(reason)
        self.reason = reason


def vector_bytes(field: Field, values: int) -> int:
    return (values + ZERO_COORDINATES) * field.word.itemsize


def _span(field: Field, size: int, chunk: int) -> tuple[int, int, int]:
    """A chunk's first coordinate, its length, and how much of that is not zero coordinates."""
    start = chunk * field.chunk_length
    left = size // field.word.itemsize - start
    length = min(field.chunk_length, left)
    return start, length, max(0, min(length, left - ZERO_COORDINATES))


def combined(
    field: Field,
    size: int,
    *,
    values: GiveValues | None = None,
    stored: Sequence[Callable[[int], Bytes]] = (),
    added: Sequence[bytes] = (),
    subtracted: Sequence[bytes] = (),
) -> Callable[[int], Words]:
    """By chunk: the values + the stored vectors + the `added` seeds' streams − the other seeds'."""
    plus, minus = [AESGCM(seed) for seed in added], [AESGCM(seed) for seed in subtracted]

    def words_of(chunk: int) -> Words:
        start, length, count = _span(field, size, chunk)
        total = FieldSum(field, length)
        if values:
            total.start_from(values(start, count))
        for read in stored:
            total.add(read(chunk).view(field.word))
        for words in field.draw(plus, chunk, length):
            total.add(words)
        for words in field.draw(minus, chunk, length):
            total.subtract(words)
        return total.result()

    return words_of


def write_masked(
    writer: VectorWriter,
    field: Field,
    values: GiveValues | None,
    *,
    stored: Sequence[Callable[[int], Bytes]] = (),
    added: Sequence[bytes] = (),
    subtracted: Sequence[bytes] = (),
    each: ForEach,
) -> VectorRef:
    words_of = combined(
        field, writer.size, values=values, stored=stored, added=added, subtracted=subtracted
    )
    each(lambda chunk: writer.write(chunk, words_of(chunk)), writer.chunks)
    return writer.finish()


@dataclass(frozen=True)
class Pool:
    """Clients whose sum is unmasked together."""

    clients: tuple[str, ...]
    uploads: tuple[VectorRef, ...]
    mask_sums: tuple[VectorRef, ...]

    @property
    def vectors(self) -> tuple[VectorRef, ...]:
        return self.uploads + self.mask_sums

    def unmask(self, field: Field, source: VectorSource, chunk: int) -> Words:
        """One chunk of S = Z − R."""
        total = FieldSum(field, self.uploads[0].chunk_size(chunk) // field.word.itemsize)
        for upload in self.uploads:
            total.add(source.read(upload, chunk).view(field.word))
        for mask_sum in self.mask_sums:
            total.subtract(source.read(mask_sum, chunk).view(field.word))
        return total.result()


def unmask_pools(
    pools: Sequence[Pool],
    accepted: Sequence[bool],
    field: Field,
    source: VectorSource,
    take: TakeSum,
    *,
    owner: str,
    each: ForEach,
    length_tests: Sequence[LengthTest] = (),
) -> tuple[VectorRef, ...]:
    """Name each pool's S, and give `take` the signed sum over the accepted pools, if any.

    Raises `FailedSumError` for an accepted pool. `length_tests` has one for each pool, or none.
    """
    upload = pools[0].uploads[0]
    sums = [VectorWriter(upload.round, owner, upload.size) for _ in pools]

    def unmask_chunk(chunk: int) -> None:
        start, length, count = _span(field, upload.size, chunk)
        total = scratch("total", field.signed_word, length)
        total.fill(0)
        for index, (pool, ok, writer) in enumerate(zip(pools, accepted, sums, strict=True)):
            words = pool.unmask(field, source, chunk)
            writer.write(chunk, words)
            if not ok:
                continue
            if words[count:].any():
                raise FailedSumError(HaltReason.NONZERO_CHECK)
            values = field.centred(words)
            total += values
            if length_tests:
                length_tests[index].add(start, values[:count])
        if any(accepted):
            take(start, total[:count])

    each(unmask_chunk, upload.chunks)
    if not all(test.holds for test in length_tests):
        raise FailedSumError(HaltReason.SUM_TOO_LONG)
    return tuple(writer.finish() for writer in sums)
