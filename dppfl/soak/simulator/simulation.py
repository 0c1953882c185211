"""One simulated run: rounds under faults, then calm until a flawless round, then the checks."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from dppfl.agents.coordinator.ready import LEAST_PATIENCE_S, SLOWEST_RATIO
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import RoundRecord
from dppfl.schemas.settings.scenario import Scenario
from dppfl.schemas.wire import decisions
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.phases import STAGES
from dppfl.schemas.wire.primitives import OPERATOR, Role
from dppfl.schemas.wire.reasons import DropReason, Ending
from dppfl.soak.faults import forks
from dppfl.soak.faults.outages import Outages
from dppfl.soak.faults.outsider import Outsider
from dppfl.soak.invariants import leaks, rank
from dppfl.soak.invariants.audit_check import check_audit
from dppfl.soak.invariants.crowd_checks import could_seal
from dppfl.soak.invariants.ledger_checks import LedgerChecks
from dppfl.soak.invariants.names import BEST_MODEL, NO_CLIENT_HALTS, NO_CRASH, PROGRESS
from dppfl.soak.invariants.witness import Witness
from dppfl.soak.report import Failure, Report, RoundWatch
from dppfl.soak.simulator.clock import LONGEST_SPELL, Clock, ViolationError, demand
from dppfl.soak.simulator.host import Host, World
from dppfl.soak.simulator.network import Broker, Conditions, Ledger
from dppfl.soak.simulator.operator import Operator
from dppfl.soak.simulator.parties import Parties
from dppfl.soak.simulator.shared import parse_once
from dppfl.soak.simulator.task import RandomTask

CALM_ROUNDS = 6  # One of these must be flawless. A bench lasts three.
CHEATED_ROUNDS = 8  # With only the cheats left, one must commit. Three strikes make a bench.
LONGEST_CAP_S = 3600.0  # Waiting out a longer one would take millions of heartbeats.
CLOCK_DRIFT = 0.02
# A calm round may still leave a client out for these.
_BY_DESIGN = {DropReason.BENCHED, DropReason.COHORT_INCOMPLETE, DropReason.COHORT_REJECTED}


def simulate(scenario: Scenario, seed: int, show: Callable[[str], None] | None = None) -> Report:
    parse_once.cache_clear()
    report, clock = Report(seeds=1), Clock(seed, show)
    try:
        Simulation(scenario, seed, clock, report).run()
    except ViolationError as broken:
        report.failures.append(Failure(seed, broken.invariant, broken.detail, clock.last_lines()))
    except BrokenPipeError:  # Whoever read the timeline has left.
        raise
    except Exception:
        report.failures.append(Failure(seed, NO_CRASH, traceback.format_exc(), clock.last_lines()))
    return report


class Simulation:
    def __init__(self, scenario: Scenario, seed: int, clock: Clock, report: Report) -> None:
        self._seed, self._clock, self._report = seed, clock, report
        conditions = Conditions(clock, scenario, report.faults)
        task = RandomTask(seed, conditions, scenario.rules.range)
        parties = Parties(scenario, seed, task)
        ledger = Ledger(parties.genesis, checks_sums=scenario.ledger == "fabric")
        broker = Broker(clock, conditions, ledger, scenario.bus_partitions)
        witness = Witness(clock, parties, ledger)
        self.world = world = World(
            scenario, clock, conditions, parties, task, ledger, broker, witness
        )
        self._state = state = ledger.chain.state
        self.hosts: dict[str, Host] = {}
        self._watch = RoundWatch(report, state, clock.now)
        self._outages = Outages(world, self.hosts, self._watch)
        self.operator = Operator(world, wants_more=lambda: not self._flawless)
        self._checks = LedgerChecks(witness, task, broker.vectors, state)
        self._committed: set[int] = set()
        self._moved_at = 0.0
        self._healed_in = 0
        self._flawless = False
        ledger.on_entry, broker.on_event = self._recorded, Outsider(world).see

    def run(self) -> None:
        self._start_hosts()
        self.hosts["committer"].on_refusal = self.operator.refused
        self._react(self._state)
        self._watch_for_a_stall()
        self._clock.run_until(self._has_settled)
        self._check_the_end()

    def _start_hosts(self) -> None:
        for name in self._state.roster.parties:
            if name != OPERATOR and name not in self.hosts:
                self.hosts[name] = host = Host(self.world, name)
                if self.world.scenario.faults.clock_skew:
                    host.pace += self._clock.dice.uniform(-CLOCK_DRIFT, CLOCK_DRIFT)
                host.clear("down")

    def _recorded(self, decision: Event[Any]) -> None:
        clock, before = self._clock, self._state
        self._state = state = self.world.ledger.chain.state
        self._moved_at = clock.now
        clock.tell("ledger", _describe(decision, before, state))
        self._checks.recorded(decision, before, state)
        if not self.world.conditions.healed:
            self._watch.note(state, clock.now)
        if isinstance(decision.payload, decisions.Commit):
            self._committed.add(before.round.number)
        if self.world.conditions.healed and state.record and state.record is not before.record:
            judge = self._judge_cheated_round if self._outages.cheats else self._judge_calm_round
            judge(state.record)
        clock.after(0, self._react, state)  # Not from inside the committer's own step.

    def _react(self, state: State) -> None:
        world = self.world
        self._start_hosts()
        if not world.conditions.healed and self.has_had_its_faults(state):
            self._heal()
        if world.conditions.healed and self._outages.cheats and not self._can_do_without_cheats():
            self._replace_cheats()
        self._outages.note(state)
        self.operator.note(state)
        if self._clock.chance(world.conditions.faults.lying and 0.5):
            member = self.hosts[self._clock.dice.choice(state.charter.members)]
            wait = 4 * world.conditions.hop() + 2 * world.conditions.vector()
            self._clock.after(wait, forks.mislead, world, member)

    def has_had_its_faults(self, state: State) -> bool:
        return state.round.number > self.world.scenario.rounds

    def _heal(self) -> None:
        self._clock.tell("world", "all faults stop")
        self._healed_in, self._moved_at = self._state.round.number, self._clock.now
        self._outages.heal()
        if self._outages.cheats and not self._can_do_without_cheats():
            self._replace_cheats()
        self.operator.review()

    def _can_do_without_cheats(self) -> bool:
        state = self._state
        honest = [name for name in state.clients if name not in self._outages.cheats]
        return state.rules.proofs != "never" and could_seal(state, honest, state.clients)

    def _replace_cheats(self) -> None:
        self._clock.tell("world", "the cheats turn honest")
        self._healed_in, self._moved_at = self._state.round.number, self._clock.now
        self._outages.replace_cheats()

    def _judge_cheated_round(self, record: RoundRecord) -> None:
        if record.number <= self._healed_in or not self._can_do_without_cheats():
            return
        if record.outcome == "committed":
            self._report.checks["commits_despite_cheats"] += 1
            self._clock.after(0, self._replace_cheats)
            return
        blocked = self._state.standing.ending is Ending.BLOCKED
        in_time = record.number < self._healed_in + CHEATED_ROUNDS
        problem = f"{', '.join(self._outages.cheats)} keeps the honest clients from a commit"
        demand(in_time and not blocked, NO_CLIENT_HALTS, problem)

    def _judge_calm_round(self, record: RoundRecord) -> None:
        flaws = [
            f"{name} is {why.words}"
            for name, why in record.dropped.items()
            if why not in _BY_DESIGN
        ]
        sealed = self.world.witness.seals.get(record.number)
        if record.outcome != "committed" or sealed is None:
            flaws.append(f"it is {record.outcome}")
        elif record.lost_members or len(sealed.round.members) < sealed.rules.members:
            flaws.append("a member is missing")
        self._flawless = self._flawless or not flaws
        in_time = self._flawless or record.number < self._healed_in + CALM_ROUNDS
        problem = f"{CALM_ROUNDS} rounds after the last fault, {', '.join(flaws)}"
        demand(in_time, PROGRESS, problem)

    def _watch_for_a_stall(self) -> None:
        """No phase may outlast its cap, a few silences and the slowest training."""
        clock, state, timing = self._clock, self._state, self.world.scenario.timing
        caps, now = state.standing.deadlines, state.round
        phase = STAGES[now.stage].key
        proof = max(caps.escrow, caps.upload + caps.recover)
        cap = {"open": caps.escrow + caps.join, "train": caps.escrow, "proof": proof}.get(phase)
        pieces = len(state.committee.holder_sets) * max(1, len(state.roster.cohorts))
        longest = (
            min(cap or getattr(caps, phase), LONGEST_CAP_S)
            + 4 * caps.silence
            + LONGEST_SPELL * (2 * timing.slow_delay + timing.slow_train * (phase == "train"))
            + (50 + 2 * pieces) * (timing.delay + timing.vector)
        )
        if phase == "train" and "no_announcement" in self._outages.cheats.values():
            slowest = LONGEST_SPELL * (timing.slow_train + 4 * timing.slow_delay) + caps.silence
            longest += caps.train or max(LEAST_PATIENCE_S, SLOWEST_RATIO * slowest)
        if clock.now - max(self._moved_at, self._outages.busy_until) > longest:
            where = f"round {now.number} waits in its {phase} phase"
            demand(not self.world.conditions.healed, PROGRESS, f"with no fault left, {where}")
            self._report.stalls.append(f"seed {self._seed}: {where}")
            self._heal()
        clock.after(caps.silence, self._watch_for_a_stall)

    def _has_settled(self) -> bool:
        if not (self._flawless and self._state.standing.ending and self.operator.is_idle):
            return False
        if self.hosts["committer"].node.has_work_for_the_ledger:  # A real one would not exit.
            return False
        height = self.world.ledger.chain.height
        return all(h.agent and h.node.chain.height == height for h in self.hosts.values())

    def _check_the_end(self) -> None:
        world, witness, checks = self.world, self.world.witness, self._report.checks
        checks["exact_sums"] += len(self._committed)
        for number in list(witness.rounds):
            base = self._checks.sums.bases.get(number, ())
            checks.update(rank.check_round(witness, number, base, number in self._committed))
        leaks.check_secrets(world)
        secrets = {secret for drawn in witness.drawn.values() for secret in drawn}
        result = self._state.standing.result
        for host in self.hosts.values():
            if host.role in (Role.CLIENT, Role.COMMITTER) and result != self._state.standing.model:
                demand(host.vectors.has(result), BEST_MODEL, f"{host.name} lacks the result")
            self._report.totals["reordered"] += host.overtaken
            self._report.refused += Counter(
                {str(k): n for k, n in host.node.intake.refused.items()}
            )
            leaks.check_disk(host)
            if host.role is not Role.CLIENT or host.name in ("client-0", "client-1"):
                leaks.check_memory(host, secrets)
        checks[f"audits_after_{check_audit(world)}"] += 1


def _in_short(groups: Iterable[Iterable[str]]) -> str:
    return " ".join("+".join(name.removeprefix("client-") for name in group) for group in groups)


def _describe(event: Event[Any], before: State, after: State) -> str:
    decision = event.payload
    words = f"records {type(decision).__name__} in round {before.round.number}"
    if reason := getattr(decision, "reason", None):
        words += f" ({reason.words})"
    if groups := getattr(decision, "groups", None):
        words += f": {_in_short(groups)}"
    for group in getattr(decision, "barred", ()):
        words += f"; bars {_in_short([group])}"
    if isinstance(decision, decisions.Enrol | decisions.Revoke) and after.roster.cohorts:
        words += f"; the cohorts are {_in_short(after.roster.cohorts)}"
    for name, why in getattr(decision, "dropped", {}).items():
        words += f"; {name} {why.words}"
    if ending := after.standing.ending:
        words += f"; the run ends, {ending.words}"
    return words
