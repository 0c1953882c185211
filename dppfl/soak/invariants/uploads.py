"""Takes an upload's masks and shares off again, and holds what is left against its update."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from dppfl.agents.jobs.vector_jobs import MaskUpdate
from dppfl.protocol.model import Layout, Model
from dppfl.protocol.secure_sum.field import Field
from dppfl.protocol.secure_sum.vectors import Bytes

_NOISE_STEPS = 2**18  # A blur that spans this many encoded values cannot round away.


def coordinates(model: Model) -> list[Any]:
    return [value for tensor in model.flat for value in tensor.tolist()]


@lru_cache(maxsize=2)
def part_indices(layout: Layout) -> list[int]:
    """For each coordinate, which of the model's parts it lies in."""
    kinds = [2 if t.dtype == "int64" else t.buffer for t in layout.tensors for _ in range(t.length)]
    return [sorted(set(kinds)).index(kind) for kind in kinds]


def by_part(layout: Layout, values: Sequence[Any]) -> list[list[Any]]:
    parts: list[list[Any]] = [[] for _ in layout.parts]
    for part, value in zip(part_indices(layout), values, strict=False):
        parts[part].append(value)
    return parts


def part_lengths(layout: Layout, values: Sequence[Any]) -> list[float]:
    return [math.hypot(*part) for part in by_part(layout, values)]


def centred(value: int, prime: int) -> int:
    return (value + prime // 2) % prime - prime // 2


def streams_of(job: MaskUpdate) -> Counter[bytes]:
    streams = Counter(job.added)
    streams.subtract(job.subtracted)
    return streams


def unmasked(job: MaskUpdate, data: Bytes) -> list[int]:
    """What `data` adds to the sum once the job's streams have cancelled, zero coordinates too."""
    field = job.state.encoding.field
    values: list[int] = data.view(field.word).tolist()
    for seed, times in streams_of(job).items():
        stream = _stream(field, seed, len(values))
        values = [value - times * word for value, word in zip(values, stream, strict=True)]
    return [centred(value, field.prime) for value in values]


def flaw_in(
    values: Sequence[int], job: MaskUpdate, local: Model, base: Sequence[float]
) -> str | None:
    """How `values` differ from the round's encoding of the change from `base` to `local`."""
    state, parts = job.state, part_indices(local.layout)
    entrant = state.round.entrants[job.client]
    news = [value for tensor in local.flat for value in tensor]
    for value, new, old, part in zip(values, news, base, parts, strict=False):
        factor = entrant.weight * (entrant.shortening[part] if state.round.fit else 1)
        scale, change = math.ldexp(factor, state.encoding.scales[part]), new.item() - old
        blur = 0.0
        if state.round.fit and factor != 1 and isinstance(change, float):
            blur = scale * min(abs(float(np.spacing(new))) / 2, abs(change))
        error = abs(value - round(change * scale))
        if error > (blur and 1 + blur + abs(value) * 2**-50):
            return "is not its update under its streams"
        if not error and blur > _NOISE_STEPS and new.dtype == np.float32:
            return "shows its floats' spacing under an unequal weight"
    return "has a zero coordinate that is not zero" if any(values[len(parts) :]) else None


def _stream(field: Field, seed: bytes, length: int, attempt: int = 0) -> list[int]:
    """The start of a seed's stream, computed as the protocol's text gives it."""
    counter = modes.CTR(attempt.to_bytes(4) + (2).to_bytes(12))
    zeros = bytes(length * field.word.itemsize)
    keystream = Cipher(algorithms.AES(seed), counter).encryptor().update(zeros)
    words: list[int] = (np.frombuffer(keystream, field.word) & field.prime).tolist()
    if field.prime in words:
        again = _stream(field, seed, length, attempt + 1)
        return [new if old == field.prime else old for old, new in zip(words, again, strict=True)]
    return words
