"""Agents as processes of their own on Kafka: with cheats, with a client killed, and upgraded."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys

import cheating_task
import numpy as np
import pytest
from brokers import free_port, until
from deployments import (
    AGENTS,
    agents_of,
    cli_beside,
    count_in,
    get,
    init,
    run_to_end,
    state_when,
    states_until,
)
from released_code import release  # noqa: F401

from dppfl.identity.agent_folder import AgentFolder
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import CHEATED, DropReason, HaltReason
from dppfl.storage.model_file import load_weights

pytest_plugins = ["broker_fixtures"]
pytestmark = pytest.mark.broker

# Client 2 is held up in its training for the second commit, until the file `go` is there.
HELD_TASK = """
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent

class Count:
    def initial_weights(self):
        return {"w": np.zeros(100)}

    def train(self, weights, context):
        (HERE / f"trained-{context.round}-{context.client}").touch()
        while context.client == 2 and context.committed and not (HERE / "go").exists():
            time.sleep(0.05)
        return {"w": weights["w"] + 1}
"""


class Processes(contextlib.AbstractContextManager):
    def __init__(self, root, environment=None):
        self._root, self._environment, self.running = root, environment, {}

    def start(self, name, *options):
        command = [sys.executable, "-P", "-m", "dppfl", "agent", self._root / name, *options]
        with (self._root / f"{name}.log").open("a") as log:
            self.running[name] = subprocess.Popen(
                command, stdout=log, stderr=log, env=self._environment
            )

    def log_of(self, name):
        return (self._root / f"{name}.log").read_text()

    def kill(self, name):
        process = self.running.pop(name)
        process.kill()
        process.wait()

    async def finish(self):
        for name, process in self.running.items():
            assert await asyncio.to_thread(process.wait, 120) == 0, self.log_of(name)

    def __exit__(self, *_):
        for name in list(self.running):
            self.kill(name)


async def test_cheats_are_named_and_the_model_is_the_mean_of_those_counted(kafka, tmp_path):
    task = ("--task", f"{cheating_task.__file__}:Cheating")
    root = init(
        tmp_path, kafka.url, *task, "--clients", 9, "--set", "deadlines.silence=20", rounds=5
    )
    with Processes(root) as agents:
        for name in agents_of(9):
            agents.start(name)
        states = await states_until(kafka, root, lambda s: s.standing.ending or s.round.halt)
        await agents.finish()

    failed, *proved = {s.record.number: s.record for s in states if s.record}.values()
    assert (failed.failure, failed.proved) == (HaltReason.NONZERO_CHECK, False)
    assert all(record.proved and not record.failure for record in proved)
    cheats = {
        f"client-{cheating_task.WRONG_MASK}": DropReason.WRONG_MASK,
        f"client-{cheating_task.WRONG_ZERO}": DropReason.WRONG_MASK,
        f"client-{cheating_task.TOO_LONG}": DropReason.BAD_PROOF,
    }
    named = [(n, why) for record in proved for n, why in record.dropped.items() if why in CHEATED]
    assert set(named) == set(cheats.items())
    assert len(named) > len(cheats)  # Their benches run out, and they are named again.

    expected = np.zeros(cheating_task.SIZE, np.float32)
    for counted in (record.counted for record in proved if record.outcome == "committed"):
        assert cheats.keys().isdisjoint(counted)
        changes = [cheating_task.change_of(int(name.removeprefix("client-"))) for name in counted]
        expected = (expected + np.mean(changes, axis=0, dtype=np.float64)).astype(np.float32)
    for name in ("committer", "client-0"):
        model = load_weights(AgentFolder(root / name).run.model)["w"]
        # Float32's own rounding. One client more or less moves a weight by over 0.01.
        np.testing.assert_allclose(model, expected, rtol=0, atol=2e-6)
    assert "PASS: 5 models" in await cli_beside("audit", root / "operator")


async def test_four_clients_wait_for_one_that_is_killed_and_go_on_when_it_returns(kafka, tmp_path):
    root = init(
        tmp_path, kafka.url, "--clients", 4, "--set", "deadlines.silence=4", source=HELD_TASK
    )
    port = free_port()
    with Processes(root) as agents:
        for name in agents_of(4):
            agents.start(name, *(("--metrics", str(port)) if name == "coordinator" else ()))
        held = await state_when(kafka, root, lambda s: s.standing.committed and s.round.member_keys)
        await until((tmp_path / f"trained-{held.round.number}-2").exists)
        agents.kill("client-2")
        await until(lambda: re.search(r"dppfl_clients_awaited [1-4]", get(port, "/metrics")[1]))
        before = json.loads(await cli_beside("status", root / "operator", "--json"))
        number = before["round"]
        logged = re.compile(rf"nobody trains.* round={number} silent=.*client-2")
        await until(lambda: logged.search(agents.log_of("coordinator")))
        await asyncio.sleep(2 * held.standing.deadlines.silence)

        status = json.loads(await cli_beside("status", root / "operator", "--json"))
        assert (status["round"], status["stage"]) == (number, Stage.OPENING)
        assert status["rounds_skipped"] == before["rounds_skipped"]
        assert "client-2" in status["silent"]
        assert "so nobody trains" in await cli_beside("status", root / "operator")
        assert not list(tmp_path.glob(f"trained-{number}-*"))
        metrics = get(port, "/metrics")[1]
        assert 'dppfl_stage{stage="opening"} 1.0' in metrics
        assert re.search(r'dppfl_clients_left_out\{reason="absent"} [1-4]', metrics)

        (tmp_path / "go").touch()
        agents.start("client-2")
        await agents.finish()
    assert {count_in(root / name) for name in ("committer", "client-2")} == {2}


async def test_a_released_deployment_is_upgraded_in_the_middle_of_a_round(
    release,  # noqa: F811
    kafka,
    tmp_path,
):
    root, task = tmp_path / "fed", tmp_path / "task.py"
    task.write_text(HELD_TASK)
    options = ("--clients", 3, "--rounds", 3, "--bus", kafka.url, "--task", f"{task}:Count")
    release.cli("init", root, *options)
    # Only released code comes near the broker, which therefore has no topic for proofs.
    with Processes(root, release.environment) as agents:
        for name in AGENTS:
            agents.start(name)
        await until((tmp_path / "trained-2-2").exists)
        assert "1 of 3 committed" in release.cli("status", root / "operator")
    (tmp_path / "go").touch()

    await run_to_end(root)
    assert {count_in(root / name) for name in ("committer", "client-2")} == {3}
    assert "PASS: 3 models" in await cli_beside("audit", root / "operator")
