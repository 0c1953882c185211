"""Who is alive, and who is still awaited."""

import math
from collections.abc import Iterable

from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Payload


class Pulse:
    """When each party was last heard from, in one round."""

    def __init__(self, now: float, silence: float) -> None:
        self.silence = silence
        self.since = now  # Everyone has a full spell of silence from here.
        self._heard: dict[str, float] = {}
        self._stamps: dict[str, int] = {}

    def hear(self, event: Event[Payload], now: float) -> None:
        # A replayed heartbeat must not keep the dead alive.
        if event.sent_ms > self._stamps.get(event.sender, -1):
            self._stamps[event.sender], self._heard[event.sender] = event.sent_ms, now

    def expiry(self, name: str) -> float:
        return max(self.since, self._heard.get(name, -math.inf)) + self.silence

    def alive(self, name: str, now: float) -> bool:
        return now < self.expiry(name)


class RollCall:
    """One phase's wait: over when every party has answered or is silent, or at the cap."""

    def __init__(self, names: Iterable[str], pulse: Pulse, now: float, cap: float | None) -> None:
        self.unanswered = set(names)
        self._awaited = set(self.unanswered)
        self._pulse = pulse
        self._cap = now + cap if cap else math.inf
        self._next_check = now

    @property
    def deadline(self) -> float:
        return min(self._cap, self._next_check) if self._awaited else math.inf

    @property
    def awaited(self) -> int:
        """How many are still to answer, and were alive at the last look."""
        return len(self._awaited)

    def end_by(self, seconds: float) -> None:
        self._cap = min(self._cap, seconds)

    def answered(self, name: str) -> None:
        self.unanswered.discard(name)
        self._awaited.discard(name)

    def heard(self, name: str) -> None:
        """Await a party again that had fallen silent."""
        if name in self.unanswered and name not in self._awaited:
            self._awaited.add(name)
            self._next_check = min(self._next_check, self._pulse.expiry(name))

    def is_over(self, now: float) -> bool:
        if now >= self._cap:
            self._awaited.clear()
        elif now >= self._next_check:  # Not on every call: that would be quadratic in parties.
            self._awaited = {name for name in self._awaited if self._pulse.alive(name, now)}
            self._next_check = min(map(self._pulse.expiry, self._awaited), default=math.inf)
        return not self._awaited
