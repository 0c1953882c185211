"""Wrong settings and dying nodes, against real Fabric."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from contextlib import aclosing

import pytest
from blake3 import blake3
from fabric_network import LAUNCHER, free_ports, launcher_environment, running_network
from ledger_history import STEPS, History
from msgspec.structs import replace
from structlog.testing import capture_logs

from dppfl.chaincode_adapter.fabric.blocks import read_history
from dppfl.chaincode_adapter.fabric.gateway import Gateway
from dppfl.chaincode_adapter.fabric.ledger import FabricLedger
from dppfl.chaincode_adapter.interface import LedgerUnavailableError

pytest_plugins = ["fabric_fixtures"]
pytestmark = pytest.mark.fabric


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ("peer", "Connection refused"),
        ("channel", "could not get last config for channel elsewhere"),
        ("chaincode", "no peers available to evaluate chaincode missing"),
        ("tls_ca", "CERTIFICATE_VERIFY_FAILED"),
        ("msp", "access denied"),
    ],
)
async def test_a_wrong_setting_is_waited_on_with_fabrics_reason(
    fabric, closed_port, mistake, reason
):
    other = fabric.settings("org2")
    wrong = {
        "peer": closed_port,
        "channel": "elsewhere",
        "chaincode": "missing",
        "tls_ca": other.tls_ca,
        "msp": other.msp,
    }
    ledger = FabricLedger(replace(fabric.settings(), **{mistake: wrong[mistake]}), bytes(32))
    with capture_logs() as logs:
        starting = asyncio.create_task(ledger.start())
        while not logs:
            await asyncio.sleep(0.01)
    assert reason in logs[0]["reason"]
    assert not starting.done()
    starting.cancel()
    await ledger.close()


async def submit_until_recorded(ledger, decision, vectors):
    while True:
        try:
            return await ledger.submit(decision, vectors)
        except LedgerUnavailableError:
            await asyncio.sleep(0.2)


async def collect(ledger, count):
    async with aclosing(ledger.decisions(0)) as decisions:
        return [await anext(decisions) for _ in range(count)]


@pytest.mark.parametrize("node", ["peer1", "peer2", "orderer", "chaincode1", "chaincode2"])
async def test_a_node_killed_with_a_commit_in_flight_loses_nothing(fabric, monkeypatch, node):
    history = History()
    committer, member = (
        FabricLedger(fabric.settings(party), history.federation) for party in ("org1", "org2")
    )
    followers = [asyncio.create_task(collect(ledger, 9)) for ledger in (committer, member)]
    submit = Gateway.submit

    async def submit_then_kill(gateway, endorsed):
        monkeypatch.undo()
        await submit(gateway, endorsed)
        fabric.kill(node)

    for height, step in enumerate(("genesis", *STEPS, *STEPS)):
        if height == 4:
            monkeypatch.setattr(Gateway, "submit", submit_then_kill)
        assert await submit_until_recorded(committer, history.next(step), history.vectors) == height

    assert await asyncio.gather(*followers) == [history.accepted] * 2
    blocks = await read_history(fabric.settings("auditor"), history.federation)
    assert [placed.digest for placed in blocks.decisions] == [
        blake3(decision).digest() for decision in history.accepted
    ]
    await asyncio.gather(committer.close(), member.close())


async def test_a_reader_never_takes_another_organisations_word(fabric):
    member = FabricLedger(fabric.settings("org2"), bytes(32))
    await member.start()
    fabric.kill("chaincode2")
    with capture_logs() as logs:
        await member.height()  # The first organisation's peer could have answered at once.
    assert logs[0]["event"] == "waiting for Fabric"
    await member.close()


async def submit_patiently(ledger, decision, vectors):
    """As an agent does. A restarted orderer listens before it has elected itself leader."""
    for _ in range(120):
        with contextlib.suppress(LedgerUnavailableError):
            return await ledger.submit(decision, vectors)
        await asyncio.sleep(0.5)
    return await ledger.submit(decision, vectors)


async def test_a_network_started_again_has_its_ledger(tmp_path):
    history = History()
    for steps, port in ((("genesis", "open"), [free_ports()]), (("group",), [])):
        with running_network(tmp_path, *port) as network:
            ledger = FabricLedger(network.settings(), history.federation)
            for step in steps:
                await submit_patiently(ledger, history.next(step), history.vectors)
            assert await collect(ledger, len(history.accepted)) == history.accepted
            await ledger.close()


def launch(*arguments):
    command = [sys.executable, LAUNCHER, *map(str, arguments)]
    done = subprocess.run(command, env=launcher_environment(), capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr


def test_the_launcher_spares_what_is_in_use(fabric, tmp_path):
    assert "is running already" in launch(fabric.folder)
    assert "has batch_timeout_ms 100, not 5" in launch(fabric.folder, "--batch-timeout-ms", 5)
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not empty" in launch(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    taken = int(fabric.settings().peer.rpartition(":")[2])
    assert "is taken" in launch(tmp_path / "second", taken)
