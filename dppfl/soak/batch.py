"""Simulates many seeds, on all cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from functools import partial

from dppfl.protocol.contract.operator_rules import rules_problem
from dppfl.runtime.founding import standard_parties
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.scenario import Scenario
from dppfl.schemas.wire.primitives import Role
from dppfl.soak.report import Report
from dppfl.soak.simulator.simulation import simulate
from dppfl.soak.worlds import draw_scenario

MOST_HEARTBEATS = 20_000_000
_SEEDS_WORTH_A_PROCESS = 10


def simulate_many(
    scenario: Scenario | None,
    seeds: range,
    *,
    jobs: int | None = None,
    show: Callable[[str], None] | None = None,
) -> Iterator[Report]:
    """Each seed's report, in order. Without a scenario, each seed draws its own."""
    if scenario:
        require_workable(scenario)
    worthwhile = len(seeds) if scenario else len(seeds) // _SEEDS_WORTH_A_PROCESS
    jobs = min(jobs or os.cpu_count() or 1, worthwhile)
    if show or jobs <= 1:
        yield from (_simulate(scenario, seed, show) for seed in seeds)
        return
    ignore_interrupt = (signal.SIGINT, signal.SIG_IGN)
    with multiprocessing.get_context("spawn").Pool(jobs, signal.signal, ignore_interrupt) as pool:
        yield from pool.imap(partial(_simulate, scenario), seeds)


def _simulate(
    scenario: Scenario | None, seed: int, show: Callable[[str], None] | None = None
) -> Report:
    scenario = scenario or draw_scenario(seed)
    if show:
        show(f"Seed {seed}: {scenario}")
    return simulate(scenario, seed, show)


def require_workable(scenario: Scenario) -> None:
    if problem := rules_problem(scenario.rules.as_founded(scenario.clients), scenario.clients):
        raise InputError(problem)
    timing, deadlines = scenario.timing, scenario.deadlines
    seconds = scenario.rounds * (timing.slow_train + 10 * (timing.slow_delay + timing.vector))
    seconds += sum(step.seconds or 0 for step in scenario.script)
    if (beats := scenario.clients * seconds / deadlines.heartbeat) > MOST_HEARTBEATS:
        raise InputError(
            f"one seed would sign about {beats:,.0f} heartbeats, and the limit is"
            f" {MOST_HEARTBEATS:,}: simulate fewer `rounds`, or lengthen `deadlines.silence`"
        )
    parties = standard_parties(scenario.clients, scenario.rules.members)
    for name in scenario.faults.cheats:
        if parties.get(name) is not Role.CLIENT:
            raise InputError(
                f"[faults.cheats]: there is no client {name!r};"
                f" choose client-0 to client-{scenario.clients - 1}"
            )
    for number, step in enumerate(scenario.script, 1):
        if step.agent is not None and step.agent not in parties:
            raise InputError(
                f"[[script]] number {number}: there is no agent {step.agent!r}; choose coordinator,"
                f" committer, member-0 to member-{scenario.rules.members - 1}"
                f" or client-0 to client-{scenario.clients - 1}"
            )
        if step.round > scenario.rounds:
            raise InputError(
                f"[[script]] number {number}: round {step.round} is past `rounds`"
                f" ({scenario.rounds})"
            )
