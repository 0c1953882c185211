"""Lets several copies of the committer keep the same embedded ledger.

Alone, each copy would record whatever reached it first, and the two would sign a fork. So a copy
proposes a decision for a height on a single-partition topic, and every copy feeds that topic, in
order, to its own database. The first proposal that the contract accepts takes the height. A
committer that has lost its database rebuilds it in the same way.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path

from blake3 import blake3

from dppfl.bus.interface import Bus
from dppfl.chaincode_adapter.embedded import EmbeddedLedger
from dppfl.protocol.secure_sum.vectors import VectorSource
from dppfl.schemas.limits import CHUNK_BYTES
from dppfl.schemas.wire.envelope import Signer, pack, signature_holds, unpack
from dppfl.schemas.wire.primitives import Count, Digest, Frozen, chunk_count
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import Partition, Topic

_DOMAIN = b"dppfl proposal 1\0"
_PARTITION: Partition = (Topic.PROPOSAL, 0)


class _Piece(Frozen, frozen=True, array_like=True):
    height: Count
    decision: Digest
    index: Count
    count: Count
    data: bytes


class ReplicatedLedger:
    def __init__(self, ledger: EmbeddedLedger, bus: Bus, signer: Signer, bookmark: Path) -> None:
        self._ledger, self._bus, self._signer = ledger, bus, signer
        self._bookmark = bookmark
        self._public_key = signer.key.public_key().public_bytes_raw()
        self._pieces: dict[bytes, dict[int, bytes]] = {}
        self._verdicts: dict[bytes, int | RefusedError | None] = {}
        self._progress = asyncio.Event()
        self._position = 0

    async def start(self) -> None:
        await self._ledger.start()
        # Only a short cut: proposals for heights that are taken change nothing when read again.
        with contextlib.suppress(OSError, RefusedError):
            height, position = unpack(self._bookmark.read_bytes(), tuple[Count, Count])
            self._position = position if height <= await self._ledger.height() else 0
        self._following = asyncio.create_task(self._follow())
        self._following.add_done_callback(lambda _: self._progress.set())

    async def close(self) -> None:
        self._following.cancel()
        await asyncio.gather(self._following, return_exceptions=True)
        await self._ledger.close()

    async def height(self) -> int:
        end = (await self._bus.ends([Topic.PROPOSAL]))[_PARTITION]
        while self._position < end:
            await self._next_progress()
        return await self._ledger.height()

    def decisions(self, start: int) -> AsyncGenerator[bytes, None]:
        return self._ledger.decisions(start)

    async def submit(self, decision: bytes, vectors: VectorSource) -> int:
        digest = blake3(decision).digest()
        self._verdicts[digest] = None
        try:
            proposed_at = -1
            while (verdict := self._verdicts[digest]) is None:
                if (height := await self._ledger.height()) == proposed_at:
                    await self._next_progress()
                else:  # At first, and whenever another copy's proposal has taken the height.
                    proposed_at = height
                    records = list(self._records(height, digest, decision))
                    await self._bus.publish(Topic.PROPOSAL, self._signer.name, records)
        finally:
            del self._verdicts[digest]
        if isinstance(verdict, RefusedError):
            raise verdict
        return verdict

    def _records(self, height: int, digest: bytes, decision: bytes) -> Iterator[bytes]:
        count = chunk_count(len(decision))
        for index in range(count):
            data = decision[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
            body = pack(_Piece(height, digest, index, count, data))
            yield pack((body, self._signer.key.sign(self._signed_part(body))))

    def _signed_part(self, body: bytes) -> bytes:
        return _DOMAIN + self._signer.federation + blake3(body).digest()

    async def _next_progress(self) -> None:
        if self._following.done():
            self._following.result()
        self._progress.clear()
        await self._progress.wait()

    async def _follow(self) -> None:
        reader = self._bus.read([Topic.PROPOSAL], {_PARTITION: self._position})
        async with contextlib.aclosing(reader) as batches:
            async for batch in batches:
                for record in batch:
                    before = await self._ledger.height()
                    self._take(record.value, before)
                    self._position = record.next_position
                    if await self._ledger.height() > before:
                        self._pieces.clear()
                        self._bookmark.write_bytes(pack((before + 1, self._position)))
                self._progress.set()

    def _piece_in(self, record: bytes) -> _Piece | None:
        """None for junk, which anyone who can write to the topic may have put there."""
        with contextlib.suppress(RefusedError):
            body, signature = unpack(record, tuple[bytes, bytes])
            if signature_holds(self._public_key, signature, self._signed_part(body)):
                return unpack(body, _Piece)
        return None

    def _take(self, record: bytes, height: int) -> None:
        piece = self._piece_in(record)
        if piece is None or piece.height != height:
            return
        pieces = self._pieces.setdefault(piece.decision, {})
        pieces[piece.index] = piece.data
        if len(pieces) < piece.count:
            return
        decision = b"".join(data for _, data in sorted(self._pieces.pop(piece.decision).items()))
        verdict: int | RefusedError
        try:
            verdict = self._ledger.record(decision)
        except RefusedError as refusal:
            verdict = refusal
        if piece.decision in self._verdicts:
            self._verdicts[piece.decision] = verdict
