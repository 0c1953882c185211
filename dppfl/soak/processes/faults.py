"""When a soak of real processes kills or pauses which of them."""

import math
import random
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from dppfl.identity.enrolment import BROKER
from dppfl.protocol.contract.state import State
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.scenario import Faults, Scenario, Timing
from dppfl.schemas.wire.phases import STAGES
from dppfl.schemas.wire.primitives import Role

_INJECTED = ("crash", "pause", "ledger_outage", "downtime")
_DOWNTIME_SPREAD = 0.5


class Strike(NamedTuple):
    at: float
    victim: str
    kills: bool  # Or pauses.
    seconds: float
    insists: bool = False  # Whether it waits for a victim that is away already.


def refuse_what_cannot_be_injected(scenario: Scenario, *, owns_broker: bool) -> None:
    faults, timing = scenario.faults, scenario.timing
    unsupported = [
        f"faults.{name}"
        for name in Faults.__struct_fields__
        if name not in _INJECTED and getattr(faults, name)
    ]
    unsupported += ["a scripted partition" for step in scenario.script if step.fault == "partition"]
    if replace(timing, train=0, train_p99=None) != Timing(train=0):
        unsupported.append("timing, other than train")
    if scenario.ledger != "embedded":
        unsupported.append("ledger")
    if unsupported:
        raise InputError(f"only the simulator can inject this: {', '.join(unsupported)}")
    outages = faults.ledger_outage or any(step.agent is None for step in scenario.script)
    if outages and not owns_broker:
        raise InputError("ledger_outage kills the broker, so it needs --broker-command")


class FaultPlan:
    def __init__(self, scenario: Scenario, roles: Mapping[str, str], seed: int, now: float) -> None:
        """`roles` names every process, with the broker if the soak runs it."""
        for step in scenario.script:
            if step.agent is not None and step.agent not in roles:
                raise InputError(f"[[script]]: there is no agent named {step.agent}")
        self._scenario, self._roles = scenario, roles
        self._random = random.Random(seed)
        self._script = list(scenario.script)
        self._round, self._round_began, self._round_s = 1, now, 1.0
        self.strikes: list[Strike] = []

    @property
    def owes_a_strike(self) -> bool:
        scripted = any(step.round >= self._round for step in self._script)
        return scripted or any(strike.insists for strike in self.strikes)

    def add_tour(self, now: float, duration: float) -> None:
        """Kill one process of every kind, however short the soak."""
        victims = {role: name for name, role in reversed(list(self._roles.items()))}.values()
        for turn, victim in enumerate(victims, 1):
            at = now + duration * turn / (len(victims) + 1)
            self.strikes.append(Strike(at, victim, kills=True, seconds=1.0, insists=True))

    def ledger_moved(self, state: State, now: float) -> None:
        if state.round.number != self._round:
            self._round = state.round.number
            # One stalled round must not spread the next one's faults over minutes.
            self._round_s, self._round_began = min(now - self._round_began, 2 * self._round_s), now
            self._draw(now)
        for step in list(self._script):
            if (step.round, step.phase) == (self._round, STAGES[state.round.stage].key):
                self._script.remove(step)
                victim, kills = step.agent or BROKER, step.fault != "pause"
                strike = Strike(now + step.after, victim, kills, step.seconds or math.inf, True)
                self.strikes.append(strike)

    def _draw(self, now: float) -> None:
        scenario, faults = self._scenario, self._scenario.faults
        dropouts = {Role.CLIENT.value: scenario.dropout, Role.MEMBER.value: scenario.member_dropout}
        for name, role in self._roles.items():
            kill, pause = faults.crash + dropouts.get(role, 0), faults.pause
            if role == BROKER:
                kill, pause = faults.ledger_outage, 0
            for kills, chance in ((True, kill), (False, pause)):
                if self._random.random() < chance:
                    at = now + self._random.uniform(0, self._round_s)
                    seconds = faults.downtime * self._random.lognormvariate(0, _DOWNTIME_SPREAD)
                    self.strikes.append(Strike(at, name, kills, seconds))
