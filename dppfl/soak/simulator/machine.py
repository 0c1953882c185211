"""What the simulator can do to a process: kill it, freeze it, cut it off, and skew its clocks."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from dppfl.agents.base import Now
from dppfl.soak.simulator.clock import Clock
from dppfl.soak.simulator.parties import FOUNDED_MS

Line = Literal["in", "out"]
Obstacle = Literal["down", "paused", "in", "out"]
_Work = tuple[Line | None, Callable[..., object], tuple[Any, ...]]


class _KilledError(Exception):
    """Unwinds whatever a process was doing when it died."""


@dataclass
class Trap:
    """Springs between two effects: after the one that it names, or after so many of any kind."""

    spring: Callable[[], object]
    after: str | int


class Machine:
    def __init__(self, clock: Clock, name: str) -> None:
        self.name = name
        self.trap: Trap | None = None
        self.skew_ms = 0
        self.pace = 1.0
        self._clock = clock
        self._life = 0
        self._obstacles: Counter[Obstacle] = Counter(["down"])
        self._held: list[_Work] = []
        self._paused_at = self._paused_for = 0.0

    @property
    def is_hindered(self) -> bool:
        return bool(self._obstacles)

    def hinder(self, obstacle: Obstacle) -> None:
        """Obstacles add up: each must be cleared."""
        is_new = obstacle not in self._obstacles
        self._obstacles[obstacle] += 1
        if is_new and obstacle == "paused":
            self._paused_at = self._clock.now
        elif is_new and obstacle == "down":
            self._life, self._held = self._life + 1, []
            self._die()

    def clear(self, obstacle: Obstacle) -> None:
        self._obstacles -= Counter([obstacle])
        if obstacle in self._obstacles:
            return
        if obstacle == "paused":
            self._paused_for += self._clock.now - self._paused_at
        elif obstacle == "down":
            self.later(0, self._boot)
        held, self._held = self._held, []
        for line, action, arguments in held:
            self.later(0, action, *arguments, line=line)

    def now(self) -> Now:
        """As in a real process, the agents' clock stands still in a pause."""
        now = self._clock.now
        unix_ms = max(0, FOUNDED_MS + self.skew_ms + int(now * 1000))
        return Now((now - self._paused_for) * self.pace, unix_ms)

    def later(
        self, seconds: float, action: Callable[..., object], *given: Any, line: Line | None = None
    ) -> None:
        """Run `action` in this life of the process, once it runs and `line` is open."""
        self._clock.after(seconds, self._run, self._life, (line, action, given))

    def _run(self, life: int, work: _Work) -> None:
        if life != self._life:
            return
        line, action, arguments = work
        if "paused" in self._obstacles or line in self._obstacles:
            self._held.append(work)
            return
        try:
            action(*arguments)
        except _KilledError:
            return

    def _passed(self, effect: str) -> None:
        """An effect is complete, and the next has not begun."""
        trap, life = self.trap, self._life
        if trap is None:
            return
        if trap.after in (effect, 0):
            self.trap = None
            trap.spring()
        elif isinstance(trap.after, int):
            trap.after -= 1
        if life != self._life:
            raise _KilledError

    def _boot(self) -> None:
        raise NotImplementedError

    def _die(self) -> None:
        raise NotImplementedError
