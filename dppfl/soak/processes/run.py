"""A soak of real processes on a real broker: SIGKILL and SIGSTOP, then healing and an audit."""

import asyncio
import json
import math
import shlex
import shutil
import signal
import tempfile
import time
from pathlib import Path

import structlog
from msgspec.structs import replace

from dppfl.bus.address import parse_address
from dppfl.identity.agent_folder import AgentFolder
from dppfl.identity.enrolment import BROKER
from dppfl.protocol.contract.chain import Chain
from dppfl.runtime.connect import remote_bus
from dppfl.runtime.deployed.founding import Plan, found_deployment
from dppfl.runtime.orders import give_order
from dppfl.runtime.reading import LedgerReader
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.limits import MAX_ROUNDS
from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.settings.scenario import Faults, Scenario, Timing
from dppfl.schemas.wire.decisions import Stop
from dppfl.schemas.wire.primitives import OPERATOR
from dppfl.schemas.wire.rules import Deadlines
from dppfl.soak.processes import task as process_task
from dppfl.soak.processes.checks import ExpectedModel, Fairness, audit_problems, memory_problems
from dppfl.soak.processes.faults import FaultPlan, Strike, refuse_what_cannot_be_injected
from dppfl.soak.processes.pool import DPPFL, Process
from dppfl.soak.report import Failure, Report, RoundWatch

MOST_CLIENTS = 100
_TICK_S = 0.05
_HEALING_S = 180.0
_OVERTIME_S = 120.0  # A slow machine must not cut a script short, but a script may stall the run.
_BROKER_START_S = 120

log = structlog.get_logger()


def soak_processes(
    scenario: Scenario | None,
    *,
    bus: str,
    duration: float,
    seed: int,
    broker_command: str | None = None,
) -> Report:
    """`broker_command` runs the broker in the foreground, so that the soak can kill it too."""
    outages = 0.004 if broker_command else 0.0
    chosen = scenario or Scenario(
        clients=5,
        deadlines=Deadlines(silence=3.0),
        timing=Timing(train=0.5),
        faults=Faults(crash=0.005, pause=0.002, ledger_outage=outages, downtime=2),
    )
    refuse_what_cannot_be_injected(chosen, owns_broker=bool(broker_command))
    if chosen.clients > MOST_CLIENTS:
        raise InputError(f"clients: a soak of real processes starts at most {MOST_CLIENTS}")
    address = parse_address(bus, BusSettings(allow_plain=True))
    if address.scheme != "kafka" or not all(end.is_loopback for end in address.endpoints):
        raise InputError(f"a soak takes a plain Kafka on loopback, not {address}")

    root = Path(tempfile.mkdtemp(prefix="dppfl-soak-"))
    keep = False
    try:
        soak = _Soak(chosen, root, bus, seed, broker_command)
        log.info("soaking real processes", folder=str(root), seconds=duration)
        keep = True
        report = asyncio.run(soak.run(duration, tour=scenario is None))
        keep = bool(report.failures)
        return report
    except asyncio.CancelledError:
        raise RunError("the soak was stopped") from None
    finally:
        if keep:
            log.warning("the agents' folders and logs are kept", folder=str(root))
        else:
            shutil.rmtree(root)


def _settings(scenario: Scenario, root: Path, bus: str, seed: int) -> Settings:
    timing, timing_file = scenario.timing, root / "timing.json"
    timing_file.write_text(json.dumps([timing.train, timing.train_p99 or 2 * timing.train]))
    return Settings(
        task=f"{process_task.__file__}:Tally",
        data=str(timing_file),
        clients=scenario.clients,
        rounds=MAX_ROUNDS,
        rules=replace(scenario.rules, seed=seed, max_skips=MAX_ROUNDS),
        deadlines=scenario.deadlines,
        willingness=scenario.willingness,
        bus=bus,
    )


class _Soak:
    def __init__(
        self, scenario: Scenario, root: Path, bus: str, seed: int, broker_command: str | None
    ) -> None:
        self._scenario, self._seed, self._folders = scenario, seed, root / "federation"
        plan = Plan(settings=_settings(scenario, root, bus, seed))
        self._roles = {party.name: party.role for party in found_deployment(self._folders, plan)}
        self._agents = [
            Process(name, [*DPPFL, "agent", str(self._folders / name)], root / f"{name}.log")
            for name in self._roles
        ]
        self._processes = {agent.name: agent for agent in self._agents}
        if broker_command:
            self._roles[BROKER] = BROKER
            self._processes[BROKER] = Process(
                BROKER, shlex.split(broker_command), root / "broker.log"
            )
        self._operator = AgentFolder(self._folders / OPERATOR)
        self._state = Chain.begin(self._operator.genesis).state
        self._report = Report(seeds=1)
        self._watch = RoundWatch(self._report, self._state, time.monotonic())
        self._plan = FaultPlan(scenario, self._roles, seed, time.monotonic())
        self._expected = ExpectedModel(scenario.clients)
        self._fairness = Fairness(self._state.clients)

    async def run(self, duration: float, *, tour: bool) -> Report:
        task = asyncio.current_task()
        assert task is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        own = self._operator.command_settings()
        broker = (
            replace(own.broker, wait_s=_BROKER_START_S) if BROKER in self._roles else own.broker
        )
        try:
            for process in self._processes.values():
                process.start()
            async with remote_bus(own.bus, self._operator.federation, broker) as bus:
                reader = LedgerReader(bus, Chain.begin(self._operator.genesis))
                self._following = asyncio.create_task(self._follow(reader))
                try:
                    if tour:
                        self._plan.add_tour(time.monotonic(), duration)
                    await self._inject(time.monotonic() + duration)
                    if not self._report.failures:
                        await self._heal_and_finish()
                finally:
                    self._following.cancel()
                    await asyncio.gather(self._following, return_exceptions=True)
            if not self._report.failures:
                await asyncio.to_thread(self._check)
        finally:
            for process in self._processes.values():
                process.kill()
        return self._report

    async def _follow(self, reader: LedgerReader) -> None:
        async for chain in reader.follow():
            before, self._state, now = self._state, chain.state, time.monotonic()
            self._watch.note(chain.state, now)
            self._plan.ledger_moved(chain.state, now)
            if chain.state.record and chain.state.round.number != before.round.number:
                self._fairness.round_closed(chain.state.record)
                self._expected.round_closed(chain.state)
                for agent in self._agents:
                    agent.sample_memory()

    async def _inject(self, until: float) -> None:
        while not self._report.failures:
            now = time.monotonic()
            if now > until + (_OVERTIME_S if self._plan.owes_a_strike else 0):
                return
            self._plan.strikes = [
                strike for strike in self._plan.strikes if strike.at > now or not self._land(strike)
            ]
            for process in self._processes.values():
                process.come_back(now)
                if process.is_away:
                    self._watch.offline.add(process.name)
                elif (code := process.exit_code) is not None:
                    self._fail(
                        "no process dies by itself", f"{process.name} exited with {code}", process
                    )
            await self._tick()

    def _land(self, strike: Strike) -> bool:
        """Whether the strike is done with."""
        process = self._processes[strike.victim]
        if process.is_away or process.exit_code is not None:
            return not strike.insists
        (process.kill if strike.kills else process.pause)(strike.seconds)
        outcome = "killed" if strike.kills else "paused"
        self._report.faults[f"{self._roles[strike.victim]}_{outcome}"] += 1
        log.info(outcome, process=strike.victim, round=self._state.round.number)
        return True

    async def _tick(self) -> None:
        if self._following.done():
            self._following.result()
        await asyncio.sleep(_TICK_S)

    async def _heal_and_finish(self) -> None:
        for process in self._processes.values():
            process.come_back(math.inf)
        scenario, committed = self._scenario, self._expected.commits
        patience_s = _HEALING_S + 10 * (scenario.deadlines.silence + scenario.timing.train)
        give_up = time.monotonic() + patience_s
        while not self._state.standing.ending or any(a.exit_code is None for a in self._agents):
            if time.monotonic() > give_up:
                at = self._state.round
                detail = f"round {at.number} is at {at.stage} after {patience_s:g} s without faults"
                self._fail("rounds commit once faults stop", detail, self._processes["coordinator"])
                break
            if self._expected.commits > committed and not self._state.standing.orders:
                await asyncio.to_thread(
                    give_order, self._operator.root, lambda _, number: Stop(number)
                )
            await self._tick()
        for agent in self._agents:
            if agent.exit_code:
                self._fail("agents exit 0", f"{agent.name} exited with {agent.exit_code}", agent)

    def _check(self) -> None:
        for invariant, problems in (
            ("one commit a round", self._expected.problems(self._state, self._folders)),
            ("no honest client is blamed", self._fairness.blame_problems()),
            (
                "no client is singled out",
                self._fairness.crowd_problems(self._state.partition.crowd),
            ),
            ("memory is level", memory_problems(self._agents)),
            ("the audit passes", audit_problems(self._operator.root)),
        ):
            for problem in problems:
                self._fail(invariant, problem)

    def _fail(self, invariant: str, detail: str, witness: Process | None = None) -> None:
        timeline = witness.last_words() if witness else ()
        self._report.failures.append(Failure(self._seed, invariant, detail, timeline))
