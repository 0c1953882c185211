"""Deployed agents on real brokers."""

import asyncio
import contextlib
import random
import shutil
import signal
import subprocess
import sys

import pytest
from brokers import Cable, bridged, free_port, opened, until, values_in
from deployments import (
    AGENTS,
    SCORED_TASK,
    TASK,
    cli,
    cli_beside,
    count_in,
    federation_of,
    get,
    init,
    run_agent,
    run_to_end,
    running,
    state_when,
    task_in,
)

import dppfl
from dppfl.bus.disk import read_records, topic_path
from dppfl.bus.mqtt.log import MqttLog
from dppfl.chaincode_adapter.embedded import EmbeddedLedger
from dppfl.chaincode_adapter.replicated import ReplicatedLedger
from dppfl.identity.agent_folder import AgentFolder
from dppfl.runtime.log_copy import up_to_date
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.scenario import parse_scenario
from dppfl.schemas.wire.decisions import Amend
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.events import Proof
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.rules import Deadlines
from dppfl.schemas.wire.topics import Topic
from dppfl.soak.processes.run import soak_processes
from dppfl.storage.vector_folder import VectorFolder

pytest_plugins = ["broker_fixtures"]
pytestmark = pytest.mark.broker


async def test_kafka_and_mqtt_clients_train_and_prove_together_among_junk(
    kafka, mosquitto, tmp_path, monkeypatch
):
    fetched, fetch = set(), MqttLog.fetch

    def noting(log, positions):
        fetched.update(topic for topic, _ in positions)
        return fetch(log, positions)

    monkeypatch.setattr(MqttLog, "fetch", noting)
    root = init(tmp_path, kafka.url, "--mqtt", mosquitto.url, "--mqtt-clients", 2)
    junk = [b"", b"\xc1", b"\xc1\xff\xff", b"\xdd\xff\xff\xff\xff", b"\x91" * 100_000]
    async with opened(kafka.url, federation_of(root)) as bus:
        for topic in Topic:
            await bus.publish(topic, "stranger", junk)
    async with bridged(federation_of(root), kafka.url, mosquitto.url) as bridge:
        await run_to_end(root)
        assert bridge.answered
        assert fetched == {Topic.LEDGER, Topic.COMMIT}  # No client reads the others' proofs.
        assert "PASS" in await cli_beside("audit", root / "client-2")
    copied = read_records(
        topic_path(AgentFolder(root / "client-2").run.log, Topic.PROOF), Topic.PROOF
    )
    proofs = (
        event for record in copied if isinstance((event := parse(record.value)).payload, Proof)
    )
    assert {event.sender for event in proofs} == set(AGENTS[-3:])
    assert {count_in(root / name) for name in ("committer", "client-0", "client-2")} == {2}


async def test_a_client_that_trains_long_and_is_cut_off_in_mid_upload_counts_once(
    kafka, mosquitto, tmp_path
):
    async with Cable(mosquitto.port) as cable:
        edge = ("--mqtt", f"mqtt://127.0.0.1:{cable.port}", "--mqtt-clients", 1)
        root = init(tmp_path, kafka.url, *edge, "--set", "deadlines.silence=4", rounds=1)
        slow = TASK.replace(
            'return {"w": weights', 'import time; time.sleep(5); return {"w": weights'
        )
        (tmp_path / "task.py").write_text(slow)
        cable.cut_after = 300_000
        async with bridged(federation_of(root), kafka.url, mosquitto.url):
            await run_to_end(root)
    assert cable.cuts == 1
    record = (await state_when(kafka, root, lambda state: state.record)).record
    assert record.counted == ("client-0", "client-1", "client-2")
    assert count_in(root / "client-2") == 1


async def test_each_site_trains_on_its_own_table(kafka, tmp_path):
    chance = random.Random(0)
    for name in ("common", "client-0", "client-1", "client-2"):
        doses = [chance.uniform(0, 100) for _ in range(300)]
        rows = (f"{dose:.2f},{'high' if dose > 50 else 'low'}\n" for dose in doses)
        (tmp_path / f"{name}.csv").write_text("dose,risk\n" + "".join(rows))
    root, table = tmp_path / "fed", ("--validation", tmp_path / "common.csv", "--label", "risk")
    cli("init", root, "--clients", 3, "--rounds", 3, "--bus", kafka.url, *table)
    (tmp_path / "common.csv").unlink()
    with pytest.raises(InputError, match="has no table"):
        await run_agent(root / "client-0")
    async with running(root, AGENTS[:-3]) as others:
        sites = (run_agent(root / name, csv=str(tmp_path / f"{name}.csv")) for name in AGENTS[-3:])
        await asyncio.gather(*sites, *others.values())
    state = await state_when(kafka, root, lambda state: state.standing.ending)
    assert state.record.score > 0.8


async def test_a_second_copy_of_every_agent_does_no_harm(kafka, tmp_path):
    root = init(tmp_path, kafka.url, rounds=4)
    for name in AGENTS:
        shutil.copytree(root / name, root / f"{name}-copy")
    await run_to_end(root, [*AGENTS, *(f"{name}-copy" for name in AGENTS)])
    assert {count_in(root / name) for name in ("committer", "committer-copy", "client-1")} == {4}
    assert "PASS" in await cli_beside("audit", root / "operator")


async def test_committers_that_race_for_a_height_keep_one_ledger(kafka, tmp_path):
    root = init(tmp_path, kafka.url)
    committer, operator = AgentFolder(root / "committer"), AgentFolder(root / "operator")
    vectors = VectorFolder(committer.initial_model)
    orders = [
        operator.signer.sign(Amend(1, rounds, Deadlines()), round=0, sent_ms=0).raw
        for rounds in (7, 8)
    ]
    async with opened(kafka.url, federation_of(root)) as bus, contextlib.AsyncExitStack() as stack:
        copies = []
        for name in "ab":
            database = EmbeddedLedger(tmp_path / f"{name}.sqlite")
            copies.append(ReplicatedLedger(database, bus, committer.signer, tmp_path / name))
            await copies[-1].start()
            stack.push_async_callback(copies[-1].close)
            assert await copies[-1].submit(committer.genesis, vectors) == 0
        submissions = (copy.submit(o, vectors) for copy, o in zip(copies, orders, strict=True))
        outcomes = await asyncio.gather(*submissions, return_exceptions=True)
        winner = outcomes.index(1)
        assert isinstance(outcomes[1 - winner], RefusedError)
        assert [await anext(copy.decisions(1)) for copy in copies] == [orders[winner]] * 2


async def test_clients_are_enrolled_and_revoked_during_a_run(kafka, tmp_path):
    root = init(tmp_path, kafka.url, rounds=1000)
    cli("request", tmp_path / "late", "--role", "client")
    async with running(root) as founders:
        await state_when(kafka, root, lambda state: state.standing.committed >= 5)
        enrol = ("enrol", root, tmp_path / "late" / "late.csr")
        assert "late would join" in await cli_beside(*enrol, code=2)
        assert "on the ledger.\nIt exposes late:" in await cli_beside(*enrol, "--alone")
        shutil.copytree(root / "late", tmp_path / "late", dirs_exist_ok=True)
        async with running(tmp_path, ["late"]) as newcomers:
            await state_when(kafka, root, lambda s: s.record and "late" in s.record.counted)
            assert "not an enrolled client" in await cli_beside("revoke", root, "nobody", code=2)
            assert "It exposes client-0:" in await cli_beside("revoke", root, "client-0", "--alone")
            with pytest.raises(RunError, match="has revoked client-0"):
                await founders.pop("client-0")
            rest = ("client-1", "client-2", "late")
            await state_when(kafka, root, lambda s: s.record and s.record.counted == rest)
            await cli_beside("amend", root, "--stop")
            await asyncio.gather(*founders.values(), *newcomers.values())
    assert count_in(tmp_path / "late") == count_in(root / "committer") > 5
    assert "PASS" in await cli_beside("audit", tmp_path / "late")


async def test_an_ended_run_goes_on_in_any_order_even_without_its_state(
    kafka, tmp_path, monkeypatch
):
    monkeypatch.setattr("dppfl.runtime.orders.RECORDING_WAIT_S", 0)
    root = init(tmp_path, kafka.url)
    await run_to_end(root)
    await run_to_end(root, ["client-0"])
    assert "PASS" in await cli_beside("audit", root / "member-0")

    assert "waits on the bus" in await cli_beside("amend", root, "--rounds", 3)
    shutil.rmtree(root / "committer" / "state")
    async with running(root, [name for name in AGENTS if name != "committer"]) as others:
        await asyncio.sleep(1)
        assert not any(task.done() for task in others.values())
        await run_to_end(root, ["committer"])
        await asyncio.gather(*others.values())
    assert count_in(root / "client-0") == 3
    assert "PASS: 3 models" in await cli_beside("audit", root / "member-0")


async def test_a_copy_of_the_log_grows_without_repeats_while_the_run_goes_on(kafka, tmp_path):
    root = init(tmp_path, kafka.url, rounds=6)
    run = asyncio.create_task(run_to_end(root))
    while not run.done():
        await asyncio.to_thread(up_to_date, root / "operator")
    await run
    assert "PASS: 6 models" in await cli_beside("audit", root / "operator")
    path = topic_path(AgentFolder(root / "operator").run.log, Topic.LEDGER)
    async with opened(kafka.url, federation_of(root)) as bus:
        entries = await values_in(bus, Topic.LEDGER)
    assert [record.value for record in read_records(path, Topic.LEDGER)] == entries


def test_a_run_on_kafka_leaves_a_folder_that_audits_alone(kafka, tmp_path):
    out = tmp_path / "run"
    result = dppfl.run(
        task_in(tmp_path), clients=4, rounds=2, bus=kafka.url, out=out, progress=False
    )
    assert set(result.weights["w"]) == {2}
    shutil.move(out, tmp_path / "handed-over")
    assert "PASS: 2 models" in cli("audit", tmp_path / "handed-over")


@pytest.mark.parametrize("broker_is_up", [True, False])
async def test_a_process_reports_its_health_and_stops_cleanly(kafka, tmp_path, broker_is_up):
    root, port = (
        init(tmp_path, kafka.url if broker_is_up else f"kafka://127.0.0.1:{free_port()}"),
        free_port(),
    )
    command = [sys.executable, "-m", "dppfl", "agent", root / "member-0"]
    with subprocess.Popen([*command, "--metrics", str(port)]) as agent:
        try:
            await until(lambda: get(port, "/health")[0] == (200 if broker_is_up else 503))
            assert f"dppfl_connected {broker_is_up:.1f}" in get(port, "/metrics")[1]
            second = subprocess.run(command, capture_output=True, text=True)
            assert second.returncode == 2
            assert "in use" in second.stderr
        finally:
            agent.send_signal(signal.SIGTERM)
    assert agent.returncode == 0


def test_processes_of_every_role_resume_after_sigkill(kafka):
    victims = {
        "client-0": "upload",
        "member-0": "train",
        "coordinator": "upload",
        "committer": "recover",
    }
    script = [
        {"fault": "crash", "agent": agent, "round": number, "phase": phase, "seconds": 0.1}
        for number, (agent, phase) in enumerate(victims.items(), 1)
    ]
    given = {"clients": 4, "timing": {"train": 0}, "deadlines": {"silence": 2}, "script": script}
    report = soak_processes(parse_scenario(given), bus=kafka.url, duration=1, seed=0)
    assert report.failures == []
    assert set(report.faults) == {f"{name.split('-')[0]}_killed" for name in victims}


def test_a_soak_refuses_faults_that_it_cannot_inject():
    scenario = parse_scenario({"faults": {"loss": 0.1}})
    with pytest.raises(InputError, match=r"faults\.loss"):
        soak_processes(scenario, bus="kafka://127.0.0.1:9092", duration=1, seed=0)


async def test_every_party_saves_the_best_model_even_after_a_restart_or_without_its_state(
    kafka, tmp_path
):
    root = init(tmp_path, kafka.url, "--set", "patience=14", rounds=40, source=SCORED_TASK)
    await run_to_end(root)
    shutil.rmtree(root / "client-1" / "state")
    for name in ("client-0", "client-1"):
        AgentFolder(root / name).run.model.unlink()
    await run_to_end(root, ["client-0", "client-1"])
    assert {count_in(root / name) for name in ("committer", *AGENTS[-3:])} == {9}
    assert "PASS: 23 models" in await cli_beside("audit", root / "client-1")
