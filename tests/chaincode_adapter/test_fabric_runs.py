"""Whole federations on real Kafka and real Fabric."""

import asyncio
import subprocess
import sys
from contextlib import aclosing

import numpy as np
import pytest
from safetensors.numpy import load_file

import dppfl
from dppfl.chaincode_adapter.fabric.blocks import read_history
from dppfl.chaincode_adapter.fabric.ledger import FabricLedger
from dppfl.schemas.wire import decisions
from dppfl.schemas.wire.envelope import parse

pytest_plugins = ["broker_fixtures", "fabric_fixtures"]
pytestmark = pytest.mark.fabric

DPPFL = (sys.executable, "-m", "dppfl")
TASK = """
import numpy as np

class Count:
    def initial_weights(self):
        return {"w": np.zeros(70_000)}

    def train(self, weights, context):
        return {"w": weights["w"] + context.client}
"""


def command(*arguments):
    return subprocess.run([*DPPFL, *map(str, arguments)], capture_output=True, text=True)


def audit(network, run):
    return command("audit", run, "--fabric", network.settings_file("auditor"))


@pytest.fixture
def task(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    return f"{tmp_path}/task.py:Count"


def test_a_run_on_a_wrong_channel_waits_and_resumes_once_corrected(fabric, task, tmp_path):
    out = tmp_path / "run"
    run = ("run", "--task", task, "--clients", "3", "--rounds", "1", "--out", out)
    right = (*run, "--fabric", fabric.settings_file())
    wrong = fabric.folder / "wrong-channel.toml"
    wrong.write_text(fabric.settings_file().read_text().replace('channel = "', 'channel = "no'))
    with subprocess.Popen(
        [*DPPFL, *run, "--fabric", wrong], stderr=subprocess.PIPE, text=True
    ) as waiting:
        said = next((line for line in waiting.stderr if "waiting for Fabric" in line), "")
        was_waiting = waiting.poll() is None
        waiting.kill()
    assert was_waiting
    assert "could not get last config for channel nodppfl" in said
    assert not list(out.glob("*.sqlite"))
    resumed = command(*right)
    assert resumed.returncode == 0, resumed.stderr
    assert audit(fabric, out).returncode == 0


def test_mnist_gives_the_embedded_runs_model(fabric, kafka, tmp_path):
    same = {"clients": 5, "rounds": 2, "seed": 3, "progress": False}
    embedded = dppfl.run(out=tmp_path / "embedded", **same)
    real = dppfl.run(out=tmp_path / "real", bus=kafka.url, config=fabric.settings_file(), **same)
    assert real.model.read_bytes() == embedded.model.read_bytes()
    assert not list(real.out.glob("*.sqlite"))

    passed = audit(fabric, real.out)
    assert passed.returncode == 0, passed.stdout
    assert "In rounds 1–2, the chaincode computed Z − R." in passed.stdout
    never_on_fabric = audit(fabric, embedded.out)
    assert never_on_fabric.returncode == 1
    assert "in none of Fabric's" in never_on_fabric.stdout


def test_mnist_trains_through_dropouts(fabric, kafka, tmp_path):
    result = dppfl.run(
        out=tmp_path / "run",
        bus=kafka.url,
        config=fabric.settings_file(),
        clients=10,
        rounds=3,
        dropout=0.25,
        progress=False,
    )
    assert result.rounds_committed == 3
    assert any(each.committed and each.dropped for each in result.rounds)
    assert result.accuracy > 0.8


async def test_deployed_agents_lose_nothing_when_nodes_die_in_mid_round(
    fabric, kafka, task, tmp_path
):
    victims = ["peer1", "peer2", "orderer", "chaincode1", "committer"]
    root, rounds = tmp_path / "federation", len(victims)
    made = command(
        *("init", root, "--clients", 4, "--rounds", rounds, "--bus", kafka.url),
        *("--task", task, "--set", "deadlines.silence=60"),
        *("--fabric", fabric.settings_file("org1"), "--fabric", fabric.settings_file("org2")),
    )
    assert made.returncode == 0, made.stderr
    federation = bytes.fromhex(made.stdout.split()[1])

    def start(name):
        with (tmp_path / f"{name}.log").open("a") as log:
            return subprocess.Popen([*DPPFL, "agent", root / name], stderr=log)

    agents = {path.name: start(path.name) for path in root.iterdir() if path.name != "operator"}
    ledger, recorded = FabricLedger(fabric.settings("auditor"), federation), []
    a_round = ["Open", "Group", "Fix", "Challenge", "Judge", "Seal", "Commit"]  # So few prove.
    try:
        async with asyncio.timeout(240), aclosing(ledger.decisions(0)) as following:
            while len(recorded) < 1 + len(a_round) * rounds:
                recorded.append(event := parse(await anext(following)))
                if not isinstance(event.payload, decisions.Seal):
                    continue
                if (victim := victims[event.round - 1]) in agents:
                    agents[victim].kill()
                    agents[victim].wait()
                    agents[victim] = start(victim)
                else:
                    fabric.kill(victim)
        assert {name: agent.wait(60) for name, agent in agents.items()} == dict.fromkeys(agents, 0)
    finally:
        for agent in agents.values():
            agent.kill()
            agent.wait()
        await ledger.close()

    steps = [type(event.payload).__name__ for event in recorded]
    assert steps == ["Genesis", *a_round * rounds]
    blocks = await read_history(fabric.settings(), federation)
    assert len(blocks.decisions) == len(recorded)
    # The mean of all four clients' steps, once for each round.
    assert np.all(load_file(root / "client-3/run/model.safetensors")["w"] == 1.5 * rounds)
    verdict = audit(fabric, root / "operator")
    assert verdict.returncode == 0, verdict.stdout + verdict.stderr
    for member, peer in (("member-0", "org1"), ("member-1", "org2")):
        assert fabric.settings(peer).peer in (tmp_path / f"{member}.log").read_text()
