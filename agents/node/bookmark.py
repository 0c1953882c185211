"""Where a process had got to when a round last closed, so that a restart reads one round only."""

from collections.abc import Callable
from typing import Any

from blake3 import blake3

from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import KEYS, State
from dppfl.schemas import formats
from dppfl.schemas.wire.envelope import Event, pack, unpack
from dppfl.schemas.wire.events import NewModel, NewMoments
from dppfl.schemas.wire.primitives import DIGEST_BYTES, Frozen
from dppfl.schemas.wire.topics import Partition, Record, Topic

_DOMAIN = b"dppfl bookmark %d\0" % formats.BOOKMARK


class _Stored(Frozen, frozen=True):
    height: int
    head: bytes
    state: dict[str, bytes]
    positions: list[tuple[Topic, int, int]]


class Bookmark:
    """Only a short cut. If `data` is empty or damaged, the log is read from the start."""

    def __init__(
        self, genesis: bytes, data: bytes, begin: Callable[[bytes], Chain] = Chain.begin
    ) -> None:
        self.genesis, self._key = genesis, blake3(_DOMAIN + genesis).digest()
        self._anchors: dict[tuple[Partition, type, int], int] = {}
        self.positions: dict[Partition, int] = {}
        if self._checksum(data[DIGEST_BYTES:]) != data[:DIGEST_BYTES]:
            self.chain = begin(genesis)
            return
        stored = unpack(data[DIGEST_BYTES:], _Stored)
        state = State.load(stored.state.get)
        assert state is not None
        self.chain = Chain(stored.height, stored.head, state)
        self.positions = {(topic, number): at for topic, number, at in stored.positions}

    def _checksum(self, body: bytes) -> bytes:
        return blake3(body, key=self._key).digest()

    def passed(self, record: Record, event: Event[Any] | None) -> None:
        topic = record.partition[0]
        # The operator's few orders are always read again: they may wait for any number of rounds.
        if topic in (Topic.HEARTBEAT, Topic.OPERATOR):
            return
        self.positions[record.partition] = record.next_position
        if event is not None and topic is not Topic.LEDGER:
            key = (record.partition, type(event.payload), event.round)
            self._anchors.setdefault(key, record.position)

    def at(self, chain: Chain) -> bytes:
        """What to store, so that a restart reads again all that this chain's round needs."""
        now, standing = chain.state.round.number, chain.state.standing
        needed_from: dict[type, int] = {
            NewModel: standing.result.round,
            NewMoments: standing.model.round,
        }
        self._anchors = {
            (partition, kind, round): position
            for (partition, kind, round), position in self._anchors.items()
            if round >= needed_from.get(kind, now)
        }
        positions = dict(self.positions)
        for (partition, _, _), position in self._anchors.items():
            positions[partition] = min(positions[partition], position)
        state = {key: pack(getattr(chain.state, key)) for key in KEYS}
        places = [(*partition, position) for partition, position in positions.items()]
        body = pack(_Stored(chain.height, chain.head, state, places))
        return self._checksum(body) + body
