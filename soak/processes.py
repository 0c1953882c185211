"""A soak of real processes on a real broker: SIGKILL and SIGSTOP, then healing and an audit."""

import asyncio
import json
import math
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import structlog
from msgspec.structs import replace

from dppfl.bus.model_file import load_weights
from dppfl.protocol.chain import Chain
from dppfl.protocol.state import State
from dppfl.runtime.agent_folder import AgentFolder
from dppfl.runtime.deployment import Plan, found_deployment
from dppfl.runtime.orders import give_order
from dppfl.runtime.reading import LedgerReader, remote_bus
from dppfl.schemas.bus_settings import BusSettings
from dppfl.schemas.decisions import Amend
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.limits import MAX_ROUNDS
from dppfl.schemas.primitives import OPERATOR, Role
from dppfl.schemas.rules import Deadlines
from dppfl.schemas.scenario import Faults, Scenario, Timing
from dppfl.schemas.settings import Settings
from dppfl.soak import process_task
from dppfl.soak.process_pool import Process
from dppfl.soak.report import PHASE_OF, Failure, Report, RoundWatch

MOST_CLIENTS = 100
BROKER = "broker"
_DPPFL = (sys.executable, "-m", "dppfl")
_TICK_S = 0.05
_HEALING_S = 180.0
_SCRIPT_OVERTIME_S = 120.0
_BROKER_START_S = 120
_GROWTH_ALLOWED_BYTES = 8 * 2**20  # With a tenth of what a process held; allocators wander.
_INJECTED = ("crash", "pause", "ledger_outage", "downtime")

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
    chosen = scenario or Scenario(
        clients=5,
        deadlines=Deadlines(silence=3.0),
        timing=Timing(train=0.5),
        faults=Faults(
            crash=0.005, pause=0.002, ledger_outage=0.004 * bool(broker_command), downtime=2
        ),
    )
    _refuse_what_cannot_be_injected(chosen, broker_command)
    root = Path(tempfile.mkdtemp(prefix="dppfl-soak-"))
    soak, report = None, None
    try:
        soak = _Soak(chosen, root, bus, seed, broker_command)
        log.info("soaking real processes", folder=str(root), seconds=duration)
        report = asyncio.run(soak.run(duration, tour=scenario is None))
        return report
    except asyncio.CancelledError:
        raise RunError("the soak was stopped") from None
    finally:
        if soak is None or (report and not report.failures):
            shutil.rmtree(root)
        else:
            log.warning("the agents' folders and logs are kept", folder=str(root))


def _refuse_what_cannot_be_injected(scenario: Scenario, broker_command: str | None) -> None:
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
    if outages and broker_command is None:
        raise InputError("ledger_outage kills the broker, so it needs --broker-command")
    if scenario.clients > MOST_CLIENTS:
        raise InputError(f"clients: a soak of real processes starts at most {MOST_CLIENTS}")


class _Soak:
    def __init__(
        self, scenario: Scenario, root: Path, bus: str, seed: int, broker_command: str | None
    ) -> None:
        self._scenario, self._root, self._seed = scenario, root, seed
        self._random = random.Random(seed)
        self._report = Report(seeds=1)
        timing = scenario.timing
        (root / "timing.json").write_text(
            json.dumps([timing.train, timing.train_p99 or 2 * timing.train])
        )
        settings = Settings(
            task=f"{process_task.__file__}:Tally",
            data=str(root / "timing.json"),
            clients=scenario.clients,
            rounds=MAX_ROUNDS,
            rules=replace(scenario.rules, seed=seed, max_skips=MAX_ROUNDS),
            deadlines=scenario.deadlines,
            willingness=scenario.willingness,
            bus=bus,
        )
        self._folders = root / "federation"
        parties = found_deployment(self._folders, Plan(settings=settings))
        self._roles = {party.name: party.role for party in parties if party.role != BROKER}
        commands = {name: [*_DPPFL, "agent", str(self._folders / name)] for name in self._roles}
        if broker_command:
            commands[BROKER] = shlex.split(broker_command)
        self._processes = {
            name: Process(name, command, root / f"{name}.log") for name, command in commands.items()
        }
        for step in scenario.script:
            if step.agent is not None and step.agent not in self._roles:
                raise InputError(f"[[script]]: there is no agent named {step.agent}")
        self._operator = AgentFolder(self._folders / OPERATOR)
        self._state = Chain.begin(self._operator.genesis).state
        self._watch = RoundWatch(self._report, self._state, time.monotonic())
        self._script = list(scenario.script)
        self._planned: list[tuple[float, str, str, float]] = []  # When, fault, victim, seconds.
        self._round_s = 1.0
        self._round_began = time.monotonic()
        self._expected = np.zeros(scenario.clients)
        self._commits = 0

    async def run(self, duration: float, *, tour: bool) -> Report:
        task = asyncio.current_task()
        assert task is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        try:
            for process in self._processes.values():
                try:
                    process.start()
                except OSError as error:
                    raise InputError(f"cannot start the {process.name}: {error}") from None
            own = self._operator.command_settings()
            broker: BusSettings = own.broker
            if BROKER in self._processes:
                broker = replace(broker, wait_s=_BROKER_START_S)
            async with remote_bus(own.bus, self._operator.federation, broker) as bus:
                reader = LedgerReader(bus, Chain.begin(self._operator.genesis))
                self._following = asyncio.create_task(self._follow(reader))
                try:
                    await self._inject(duration, tour)
                    if not self._report.failures:
                        await self._heal_and_finish()
                finally:
                    self._following.cancel()
                    await asyncio.gather(self._following, return_exceptions=True)
            if not self._report.failures:
                self._check_models()
                self._check_memory()
                await asyncio.to_thread(self._audit)
        finally:
            for process in self._processes.values():
                process.kill()
        return self._report

    async def _follow(self, reader: LedgerReader) -> None:
        async for chain in reader.follow():
            before, self._state, now = self._state, chain.state, time.monotonic()
            self._watch.note(chain.state, now)
            if chain.state.round.number != before.round.number:
                self._round_closed(chain.state, now)
            for step in list(self._script):
                here = (chain.state.round.number, PHASE_OF[chain.state.round.stage])
                if here == (step.round, step.phase):
                    self._script.remove(step)
                    fault = "pause" if step.fault == "pause" else "crash"
                    seconds = step.seconds or math.inf
                    self._planned.append((now + step.after, fault, step.agent or BROKER, seconds))

    def _round_closed(self, state: State, now: float) -> None:
        record = state.record
        assert record is not None
        if record.outcome == "committed":
            self._commits += 1
            for name in record.counted:
                self._expected[state.roster.parties[name].index] += 1 / len(record.counted)
        self._round_s, self._round_began = min(now - self._round_began, 2 * self._round_s), now
        scenario, faults = self._scenario, self._scenario.faults
        dropouts = {Role.CLIENT.value: scenario.dropout, Role.MEMBER.value: scenario.member_dropout}
        for name, process in self._processes.items():
            process.sample_memory()
            chances = {"crash": faults.ledger_outage}
            if name != BROKER:
                crash = faults.crash + dropouts.get(self._roles[name], 0)
                chances = {"crash": crash, "pause": faults.pause}
            for fault, chance in chances.items():
                if self._random.random() < chance:
                    seconds = faults.downtime * self._random.lognormvariate(0, 0.5)
                    self._planned.append(
                        (now + self._random.uniform(0, self._round_s), fault, name, seconds)
                    )

    async def _inject(self, duration: float, tour: bool) -> None:
        began = time.monotonic()
        if tour:  # However short the soak, every kind of process is killed once.
            victims = [
                n
                for n in ("client-0", "member-0", "coordinator", "committer", BROKER)
                if n in self._processes
            ]
            for turn, name in enumerate(victims, 1):
                self._planned.append(
                    (began + duration * turn / (len(victims) + 1), "crash", name, 1.0)
                )
        while not self._report.failures:
            now = time.monotonic()
            if now > began + duration and not self._script_is_under_way(now - began - duration):
                return
            for planned in [each for each in self._planned if each[0] <= now]:
                self._planned.remove(planned)
                self._strike(*planned[1:])
            for process in self._processes.values():
                process.come_back(now)
                if process.is_away:
                    self._watch.offline.add(process.name)
                elif (code := process.exit_code) is not None:
                    self._fail(
                        "no process dies by itself", f"{process.name} exited with {code}", process
                    )
            await self._tick()

    def _script_is_under_way(self, overtime_s: float) -> bool:
        """A slow machine must not cut a script short, but a script may also stall the run."""
        to_come = any(step.round >= self._state.round.number for step in self._script)
        waiting = bool(self._scenario.script) and (to_come or bool(self._planned))
        return waiting and overtime_s < _SCRIPT_OVERTIME_S

    def _strike(self, fault: str, name: str, seconds: float) -> None:
        process = self._processes[name]
        if not process.is_away and process.exit_code is None:
            (process.kill if fault == "crash" else process.pause)(seconds)
            kind = self._roles.get(name, BROKER)
            self._report.faults[f"{kind}_{'killed' if fault == 'crash' else 'paused'}"] += 1
            log.info(fault, process=name, round=self._state.round.number, committed=self._commits)

    async def _tick(self) -> None:
        if self._following.done():
            self._following.result()
        await asyncio.sleep(_TICK_S)

    async def _heal_and_finish(self) -> None:
        for process in self._processes.values():
            process.come_back(math.inf)
        scenario, agents = self._scenario, [self._processes[name] for name in self._roles]
        patience_s = _HEALING_S + 10 * (scenario.deadlines.silence + scenario.timing.train)
        give_up, committed, ordered = time.monotonic() + patience_s, self._commits, None
        while any(agent.exit_code is None for agent in agents) or not self._state.standing.ending:
            # An order that the rounds have overtaken is refused, so it is given again.
            if (
                self._commits > committed
                and not self._state.standing.orders
                and (ordered is None or ordered.done())
            ):
                ordered = asyncio.ensure_future(
                    asyncio.to_thread(give_order, self._operator.root, _stop_soon)
                )
            if time.monotonic() > give_up:
                at = self._state.round
                detail = (
                    f"round {at.number} is at {at.stage} {patience_s:g} s after the faults stopped"
                )
                self._fail("rounds commit once faults stop", detail, self._processes["coordinator"])
                break
            await self._tick()
        if ordered is not None:
            await ordered
        for agent in agents:
            if agent.exit_code:
                self._fail(
                    "agents exit 0 at the end", f"{agent.name} exited with {agent.exit_code}", agent
                )

    def _check_models(self) -> None:
        """Every holder's model is the sum of each committed round's mean, taken once."""
        if self._commits != self._state.standing.committed:
            self._fail(
                "one commit a round", f"{self._commits} seen, of {self._state.standing.committed}"
            )
        rules = self._scenario.rules
        holders = [
            name for name, role in self._roles.items() if role in (Role.CLIENT, Role.COMMITTER)
        ]
        tallies = [
            load_weights(AgentFolder(self._folders / name).run.model)["tally"] for name in holders
        ]
        plain_mean = rules.server == Scenario().rules.server and rules.field == "standard"
        expected = np.resize(self._expected, process_task.PARAMETERS) if plain_mean else tallies[0]
        for name, tally in zip(holders, tallies, strict=True):
            if not np.allclose(tally, expected, rtol=0, atol=1e-6):
                self._fail(
                    "one commit a round", f"{name}'s model is not the sum of the rounds' means"
                )

    def _check_memory(self) -> None:
        for name in self._roles:
            if (memory := self._processes[name].memory()) is None:
                log.info("no life was long enough to judge its memory", process=name)
                continue
            rounds, early, late = memory
            mib = f"{early / 2**20:.1f} to {late / 2**20:.1f} MiB"
            log.info("memory", process=name, rounds=rounds, resident=mib)
            if late - early > _GROWTH_ALLOWED_BYTES + early / 10:
                self._fail("memory is level", f"{name} grew from {mib} in {rounds} rounds")

    def _audit(self) -> None:
        command = [*_DPPFL, "audit", str(self._operator.root)]
        audit = subprocess.run(command, capture_output=True, text=True)
        said = deque((audit.stdout + audit.stderr).splitlines(), maxlen=20)
        if audit.returncode:
            detail = f"dppfl audit exited with {audit.returncode}"
            self._report.failures.append(
                Failure(self._seed, "the audit passes", detail, tuple(said))
            )
        else:
            log.info("the audit passes", rounds=self._commits)

    def _fail(self, invariant: str, detail: str, witness: Process | None = None) -> None:
        timeline = witness.last_words() if witness else ()
        self._report.failures.append(Failure(self._seed, invariant, detail, timeline))


def _stop_soon(state: State, number: int) -> Amend:
    return Amend(number, state.standing.committed + 3, state.standing.deadlines)
