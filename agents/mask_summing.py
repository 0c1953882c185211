"""A member's mask sums. It begins them while the uploads travel, so that a seal is answered soon.

Those early sums cover every grouped client, and so must never leave its memory.
"""

from collections.abc import Mapping

from dppfl.agents.base import Agent
from dppfl.agents.jobs.vector_jobs import SumEarly, SumMasks
from dppfl.protocol.secure_sum.masks import MaskScope
from dppfl.protocol.secure_sum.vectors import Bytes

MOST_EARLY_BYTES = 256 * 2**20  # Past this, a holder set's sum waits for the seal.


class MaskSumming:
    def __init__(self, member: Agent, seeds: Mapping[bytes, Mapping[int, bytes]]) -> None:
        """`seeds` are the member's, by announcement and holder set."""
        self._member, self._seeds = member, seeds
        self._has_begun = False
        self._streams: dict[int, dict[str, bytes]] = {}  # Of each early sum, by client.
        self._early: dict[int, Bytes] = {}

    def begin(self) -> None:
        state = self._member.state
        if self._has_begun or state.rules.cohort_size:  # The gate needs a sum for each cohort.
            return
        self._has_begun, entrants = True, state.round.entrants
        if any(entrant.announcement not in self._seeds for entrant in entrants.values()):
            return  # It has restarted, and is still reading them again.
        own = [
            holder_set
            for holder_set in range(len(state.committee.holder_sets))
            if self._member.name in state.committee.turns(holder_set, state.round.members)[:2]
        ]
        for holder_set in own[: MOST_EARLY_BYTES // state.vector_bytes]:
            streams = {name: self._stream(name, holder_set) for name in entrants}
            self._streams[holder_set] = streams
            self._member.start(SumEarly(state, holder_set, tuple(streams.values())))

    def finished(self, job: SumEarly, total: Bytes) -> None:
        self._early[job.holder_set] = total

    def is_busy_with(self, holder_set: int) -> bool:
        return holder_set in self._streams and holder_set not in self._early

    def answer(self, pool: int, holder_set: int, publish: bool) -> None:
        state, known = self._member.state, self._streams.get(holder_set, {})
        sealed = state.pools[pool]
        seeds = tuple(known.get(name) or self._stream(name, holder_set) for name in sealed)
        surplus = tuple(seed for name, seed in known.items() if name not in state.round.uploads)
        early = self._early.get(holder_set) if len(surplus) < len(seeds) else None
        name = self._member.name
        self._member.start(SumMasks(state, name, pool, holder_set, publish, seeds, early, surplus))

    def _stream(self, client: str, holder_set: int) -> bytes:
        state = self._member.state
        seed = self._seeds[state.round.entrants[client].announcement][holder_set]
        scope = MaskScope(state.charter.federation, state.round.number, client)
        return scope.stream_seed(holder_set, seed)
