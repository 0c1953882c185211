"""Reading a bus up to a given point, and finding the ledger, orders and models on it."""

import contextlib
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, NamedTuple

from dppfl.agents.node.bookmark import Bookmark
from dppfl.agents.node.chunks import Assembler, is_chunk
from dppfl.agents.node.intake import Intake
from dppfl.bus.interface import Bus
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.wire.decisions import Order
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import NewModel
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import Partition, Positions, Record, Topic
from dppfl.storage.vector_folder import VectorFolder

COMMITS = (Topic.COMMIT, 0)


async def read_between(bus: Bus, start: Positions, ends: Positions) -> AsyncGenerator[Record, None]:
    behind = {partition for partition, end in ends.items() if start.get(partition, 0) < end}
    if not behind:
        return
    async with contextlib.aclosing(bus.read({topic for topic, _ in behind}, start)) as batches:
        while behind:
            for record in await anext(batches):
                if record.partition in behind:
                    if record.next_position >= ends[record.partition]:
                        behind.remove(record.partition)
                    yield record


async def position_of_model(bus: Bus, intake: Intake, start: int) -> int:
    """Where the oldest model that is still needed lies, so that a newcomer skips those before it.

    A broker's positions count records.
    """
    model = intake.chain.state.standing.result  # The current model is this one, or follows it.
    if model.round == 0:
        return start
    end = (await bus.ends([Topic.COMMIT]))[COMMITS]
    span = 2 * (model.chunks + 1)
    while end - start > 2 * span:
        tail = read_between(bus, {COMMITS: end - span}, {COMMITS: end})
        async with contextlib.aclosing(tail) as records:
            async for record in records:
                event = (
                    None if is_chunk(record.value) else intake.screen(Topic.COMMIT, record.value)
                )
                # An earlier header is no use: with two committers, it may follow the wanted one.
                if event is not None and event.payload == NewModel(model):
                    return record.position
        span *= 4
    return start


def load_bookmark(path: Path, genesis: bytes) -> Bookmark:
    return Bookmark(genesis, path.read_bytes() if path.exists() else b"")


class Outlook(NamedTuple):
    """What the committer will make of the orders on their way, if no round overtakes them."""

    chain: Chain
    accepted: list[bytes]  # Their digests.
    refused: list[tuple[Order, RefusedError]]  # Those that claim the next free number.


class LedgerReader:
    """For those who run no agent: each call reads on from where the last one stopped."""

    def __init__(
        self, bus: Bus, chain: Chain, positions: dict[Partition, int] | None = None
    ) -> None:
        """It reads from `positions`, such as a bookmark's, and moves them on."""
        self._bus = bus
        self._intake = Intake(chain, Verifier())
        # It expects no vector, so it writes none; it only joins the pieces of large events.
        self._assembler = Assembler(VectorFolder(Path()), self._intake.refused)
        self._positions = {} if positions is None else positions

    async def chain(self) -> Chain:
        async for _ in self.news():
            pass
        return self._intake.chain

    async def news(self) -> AsyncGenerator[Chain, None]:
        """The chain after each new entry that the bus has now."""
        ends = await self._bus.ends([Topic.LEDGER])
        async for record in read_between(self._bus, dict(self._positions), ends):
            if self._take_entry(record):
                yield self._intake.chain

    async def follow(self) -> AsyncGenerator[Chain, None]:
        """The chain after each new entry, for ever."""
        async with contextlib.aclosing(self._bus.read([Topic.LEDGER], self._positions)) as batches:
            async for batch in batches:
                for record in batch:
                    if self._take_entry(record):
                        yield self._intake.chain

    async def with_waiting_orders(self) -> Chain:
        return (await self.outlook()).chain

    async def outlook(self) -> Outlook:
        orders = []
        async for record in read_between(self._bus, {}, await self._bus.ends([Topic.OPERATOR])):
            if (event := self._event(record)) and isinstance(event.payload, Order):
                orders.append(event)
        chain, accepted, refused = self._intake.chain, [], []
        # By number, as the committer takes them.
        for order in sorted(orders, key=lambda order: order.payload.sequence):
            try:
                chain = chain.extended(order.raw, Verifier())
            except RefusedError as refusal:
                if order.payload.sequence == chain.state.standing.orders + 1:
                    refused.append((order.payload, refusal))
            else:
                accepted.append(order.digest)
                refused.clear()
        return Outlook(chain, accepted, refused)

    def _take_entry(self, record: Record) -> bool:
        if (event := self._event(record)) is None:  # Perhaps a piece of an entry still to come.
            return False
        self._positions[record.partition] = record.next_position
        return bool(self._intake.admit(event))

    def _event(self, record: Record) -> Event[Any] | None:
        content = self._assembler.take(record, self._intake.chain.state)
        if not isinstance(content, bytes):
            return None
        return self._intake.screen(record.partition[0], content)
