"""Decides whom to kill, freeze or cut off, and when: by chance, or by the scenario's script."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import get_args

from dppfl.protocol.contract.state import State
from dppfl.schemas.settings.scenario import CheatKind, Scripted
from dppfl.schemas.wire.phases import STAGE_KEYS, STAGES
from dppfl.schemas.wire.primitives import Role
from dppfl.soak.faults.cheats import Cheat
from dppfl.soak.faults.liars import Liar
from dppfl.soak.report import RoundWatch
from dppfl.soak.simulator.host import Host, World
from dppfl.soak.simulator.machine import Obstacle, Trap

# Where a dropout leaves: as a phase begins, or once it has sent something. The last two of
# each come only with proofs.
_CLIENT_EXITS = (("train", None), ("train", "Ready"), ("upload", None), ("upload", "Upload"),
                 ("upload", "vector"), ("proof", None), ("upload", "Proof"))  # fmt: skip
_MEMBER_EXITS = (("train", None), ("train", "Receipts"), ("upload", None), ("recover", None),
                 ("recover", "MaskSum"), ("upload", "Nonce"), ("upload", "Links"))  # fmt: skip
_CUTS: tuple[tuple[Obstacle, ...], ...] = (("in", "out"), ("in", "out"), ("in",), ("out",))
# The one coordinator has many lies to tell. The committer's are for the audit to catch.
_MENDACITY = {Role.COORDINATOR: 3, Role.COMMITTER: 0}
_WORDS = {
    ("down",): ("crashes", "restarts"),
    ("paused",): ("freezes", "thaws"),
    ("in", "out"): ("is cut off", "is reconnected"),
    ("in",): ("can send but not receive", "can receive again"),
    ("out",): ("can receive but not send", "can send again"),
}


class Outages:
    def __init__(self, world: World, hosts: dict[str, Host], watch: RoundWatch) -> None:
        self._world, self._hosts, self._watch = world, hosts, watch
        self._clock, self._dice, self._conditions = world.clock, world.clock.dice, world.conditions
        self.busy_until = 0.0  # When the last fault that has an end will be over.
        self.cheats = dict(world.scenario.faults.cheats)  # They outlast the other faults.
        # Without a deadline, a client that never announces is awaited for an hour at least.
        has_deadline = world.scenario.deadlines.train is not None
        self._ways_to_cheat = [
            kind for kind in get_args(CheatKind) if has_deadline or kind != "no_announcement"
        ]
        self._played = 0
        self._step: tuple[int, str] | None = None
        self._planned: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)
        self._cures: list[Callable[[], None]] = []
        self._at_close: list[Callable[[], None]] = []
        self._script: defaultdict[tuple[int, str], list[Scripted]] = defaultdict(list)
        for scripted in world.scenario.script:
            self._script[scripted.round, scripted.phase].append(scripted)

    def note(self, state: State) -> None:
        step = (state.round.number, STAGES[state.round.stage].key)
        before, self._step = self._step, step
        if self._conditions.healed or step == before:
            return
        if before is None or before[0] != step[0]:
            self._plan_round(state)
        for action in self._planned.pop(step[1], []):
            action()
        for scripted in self._script.pop(step, []):
            self._clock.after(scripted.after, self._play, scripted)

    def heal(self) -> None:
        self._conditions.heal()
        for host in self._hosts.values():
            if host.lie:  # An honest process takes the liar's place.
                self._hinder(host, "crash", ("down",), math.inf)
        self._disarm()
        for cure in list(self._cures):
            cure()
        self.busy_until = 0.0
        if missed := len(self._world.scenario.script) - self._played:
            self._conditions.struck["scripted_but_never_reached"] += missed

    def replace_cheats(self) -> None:
        cheats, self.cheats = self.cheats, {}
        self._disarm()
        for name in cheats:
            self._hosts[name].hinder("down")
            self._hosts[name].clear("down")

    def _disarm(self) -> None:
        self._planned.clear()
        for host in self._hosts.values():
            kind = self.cheats.get(host.name)
            host.trap = host.lie = None
            host.cheat = Cheat(self._world, host, kind) if kind else None

    def _plan_round(self, state: State) -> None:
        self._disarm()
        returning, self._at_close = self._at_close, []
        for cure in returning:
            cure()
        faults, chance = self._conditions.faults, self._clock.chance
        for host in self._hosts.values():
            if host.is_hindered:
                self._watch.offline.add(host.name)
            for fault in ("crash", "pause", "partition"):
                if chance(getattr(faults, fault)):
                    self._sometime(partial(self._strike_at_random, host, fault))
            if faults.clock_skew and (state.round.number == 1 or chance(0.05)):
                self._sometime(partial(self._skew, host))
            if chance(faults.lying * _MENDACITY.get(host.role, 1)):
                host.lie = Liar(self._world, host)
                if host.role is Role.CLIENT and not host.cheat and chance(0.6):
                    host.cheat = Cheat(self._world, host, self._dice.choice(self._ways_to_cheat))
        if chance(faults.ledger_outage):
            self._sometime(lambda: self._stop_ledger(self._conditions.downtime()))
        self._plan_dropouts(state)

    def _plan_dropouts(self, state: State) -> None:
        scenario, chance = self._world.scenario, self._clock.chance
        members = [name for name in state.charter.members if chance(scenario.member_dropout)]
        self._dice.shuffle(members)
        # A dropout stays away for the round, and a seal waits for too few members for ever.
        del members[state.rules.members - state.rules.threshold :]
        for name in members + [name for name in state.clients if chance(scenario.dropout)]:
            exits = _MEMBER_EXITS if name in members else _CLIENT_EXITS
            phase, sent = self._dice.choice(exits[: None if state.standing.proofs_on else -2])
            self._watch.offline.add(name)
            self._planned[phase].append(partial(self._drop_out, self._hosts[name], sent))

    def _drop_out(self, host: Host, once_sent: str | None) -> None:
        if once_sent:
            host.trap = Trap(partial(self._drop_out, host, None), once_sent)
            return
        cure = self._hinder(host, "dropout", ("down",), math.inf)
        self._at_close.append(cure)
        if host.role is Role.MEMBER:  # With other faults on top, a seal may have to wait for it.
            wait = 3 * self._world.scenario.deadlines.silence
            come_back = partial(self._clock.after, wait, cure)
            if self._step and self._step[1] == "recover":
                come_back()
            else:
                self._planned["recover"].append(come_back)

    def _sometime(self, action: Callable[[], None]) -> None:
        def unless_healed() -> None:
            if not self._conditions.healed:
                action()

        wait = self._dice.uniform(0, 4) * self._conditions.hop()
        self._planned[self._dice.choice(STAGE_KEYS)].append(
            partial(self._clock.after, wait, unless_healed)
        )

    def _strike_at_random(self, host: Host, fault: str) -> None:
        seconds = self._conditions.downtime()
        if fault == "pause":
            self._hinder(host, fault, ("paused",), seconds)
        elif fault == "partition":
            self._hinder(host, fault, self._dice.choice(_CUTS), seconds)
        else:
            # A quick restart meets the very round that the crash interrupted.
            seconds *= self._dice.choice((0.01, 0.1, 1, 1))
            crash = partial(self._hinder, host, fault, ("down",), seconds)
            if host.trap or self._clock.chance(0.3):
                crash()
            else:
                effects = self._dice.randrange(12 if host.role is Role.COMMITTER else 4)
                host.trap = Trap(crash, effects)

    def _play(self, scripted: Scripted) -> None:
        if self._conditions.healed:
            return
        self._played += 1
        seconds = scripted.seconds or math.inf
        if scripted.agent is None:
            self._stop_ledger(seconds)
            return
        kinds: dict[str, tuple[Obstacle, ...]] = {
            "crash": ("down",), "pause": ("paused",), "partition": ("in", "out"),
        }  # fmt: skip
        self._hinder(self._hosts[scripted.agent], scripted.fault, kinds[scripted.fault], seconds)

    def _skew(self, host: Host) -> None:
        self._conditions.struck["clock_jump"] += 1
        seconds = self._dice.uniform(-1, 1) * self._conditions.faults.clock_skew
        host.skew_ms = int(1000 * seconds)
        self._clock.tell(host.name, f"has its wall clock set {seconds:+.1f} s off")

    def _hinder(
        self, host: Host, fault: str, obstacles: tuple[Obstacle, ...], seconds: float
    ) -> Callable[[], None]:
        self._watch.offline.add(host.name)
        for obstacle in obstacles:
            host.hinder(obstacle)

        def undo() -> None:
            for obstacle in obstacles:
                host.clear(obstacle)

        return self._struck(host.name, fault, _WORDS[obstacles], undo, seconds)

    def _stop_ledger(self, seconds: float) -> None:
        ledger = self._world.ledger
        ledger.outages += 1

        def undo() -> None:
            ledger.outages -= 1

        self._struck("ledger", "ledger_outage", ("goes down", "is back"), undo, seconds)

    def _struck(
        self, who: str, fault: str, words: tuple[str, str], undo: Callable[[], None], seconds: float
    ) -> Callable[[], None]:
        """Count a fault, and return its cure, which works once."""
        self._conditions.struck[fault] += 1
        self._clock.tell(who, "drops out" if fault == "dropout" else words[0])

        def cure() -> None:
            if cure in self._cures:
                self._cures.remove(cure)
                self._clock.tell(who, words[1])
                undo()

        self._cures.append(cure)
        if seconds < math.inf:
            self.busy_until = max(self.busy_until, self._clock.now + seconds)
            self._clock.after(seconds, cure)
        return cure
