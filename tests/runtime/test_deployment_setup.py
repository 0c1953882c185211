"""Founding a deployment, signing requests, and folders that an agent must refuse."""

import shutil
import tomllib
from datetime import UTC, datetime

import pytest
from deployments import AGENTS, cli, init, run_agent, task_in

import dppfl
from dppfl.agents.jobs.vector_jobs import Unmask
from dppfl.identity.agent_folder import AgentFolder, authority_in, write_certificate
from dppfl.protocol.contract.chain import Chain
from dppfl.runtime.deployed.acls import topics_written_by
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.fabric_file import read_fabric_settings
from dppfl.schemas.wire.primitives import Role
from dppfl.schemas.wire.reasons import HaltReason
from dppfl.schemas.wire.topics import Topic

BUS = "kafka://127.0.0.1:9092"  # Nothing here connects to it.


def settings_of(folder):
    return tomllib.loads((folder / "agent.toml").read_text())


def test_each_party_gets_its_own_key_and_no_other(tmp_path):
    root = init(tmp_path, BUS)
    assert {path.name for path in root.iterdir()} == {*AGENTS, "operator"}
    holders = [p for p in root.rglob("*") if p.is_file() and b"PRIVATE KEY" in p.read_bytes()]
    assert sorted(holders) == sorted(folder / "key.pem" for folder in root.iterdir())
    assert len({path.read_bytes() for path in holders}) == len(holders)
    for path in holders:
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert "task" in settings_of(root / "client-0")
    assert "task" not in settings_of(root / "member-0")


@pytest.mark.parametrize(
    ("options", "price"),
    [
        (["--clients", 4], "every round needs all 4"),
        (["--clients", 9], "at least 3 (crowd = 3)"),
        (["--clients", 4, "--set", "crowd=1"], "can reveal a client's update"),
    ],
)
def test_the_founder_is_told_the_price_of_the_crowd(tmp_path, options, price):
    assert price in cli("init", tmp_path / "f", "--bus", BUS, "--task", task_in(tmp_path), *options)


def test_only_clients_and_members_may_write_proofs():
    writers = {role for role in Role if Topic.PROOF in topics_written_by(role)}
    assert writers == {Role.CLIENT, Role.MEMBER}


def test_a_client_gets_only_its_own_row_of_willingness(tmp_path):
    (tmp_path / "c.toml").write_text("[willingness]\nclient-0 = {client-2 = 2}\n")
    root = init(tmp_path, BUS, "--config", tmp_path / "c.toml")
    assert settings_of(root / "client-0")["willingness"] == {"client-2": 2}
    assert "willingness" not in settings_of(root / "client-1")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--bus", "kafka://broker.example:9092"], "without TLS to broker.example:9092"),
        (["--bus", "mqtt://localhost"], "--bus must name Kafka"),
        (["--mqtt", "kafka://localhost"], "--mqtt must name an MQTT broker"),
        (["--mqtt-clients", 1], "needs --mqtt"),
        (["--clients", 2], "clients"),
        (["--set", "threshold=4"], "threshold"),
        (["--set", "dropout=0.1"], "`dropout` is a setting of `dppfl run`"),
        (["--set", "csv=all.csv"], "each site's own"),
        (["--bus", "kafkas://localhost", "--set", "broker.ca_file=absent.pem"], "absent.pem"),
    ],
)
def test_wrong_settings_are_named_and_leave_no_folders(tmp_path, options, complaint):
    assert complaint in init(tmp_path, BUS, *options, code=2)
    assert not list((tmp_path / "fed").glob("*"))


def test_a_federation_is_never_overwritten(tmp_path):
    key = init(tmp_path, BUS) / "operator" / "key.pem"
    before = key.read_bytes()
    assert "not an empty folder" in init(tmp_path, BUS, code=2)
    assert key.read_bytes() == before


def test_parties_that_send_requests_keep_their_keys(tmp_path):
    names = ["alder", "birch", "cedar"]
    for name in names:
        cli("request", tmp_path / "own" / name, "--role", "member")
    root = init(tmp_path, BUS, "--requests", tmp_path / "own")
    for name in names:
        assert not (root / name / "key.pem").exists()
        shutil.copytree(root / name, tmp_path / "own" / name, dirs_exist_ok=True)
        assert AgentFolder(tmp_path / "own" / name).signer.name == name
    assert Chain.begin(AgentFolder(root / "operator").genesis).state.charter.members == (*names,)


def test_wrong_requests_are_named(tmp_path):
    assert "cannot be a party's name" in cli(
        "request", tmp_path / "a", "--role", "client", "--name", "../x", code=2
    )
    assert "--host" in cli("request", tmp_path / "a", "--role", "broker", code=2)
    (tmp_path / "junk.csr").write_text("not a request")
    assert "junk.csr" in init(tmp_path, BUS, "--requests", tmp_path / "junk.csr", code=2)
    cli("request", tmp_path / "b", "--role", "committer")
    request = tmp_path / "b" / "b.csr"
    assert "2 requests for the role committer" in init(
        tmp_path, BUS, "--requests", request, "--requests", request, code=2
    )
    root = init(tmp_path, BUS)
    assert "only clients can join" in cli("enrol", root / "operator", request, code=2)
    issue = ("issue", root / "operator", request, "--role", "bridge", "--out", tmp_path / "out")
    assert "asks for the role committer" in cli(*issue, code=2)
    assert "not the operator's" in cli("revoke", root / "client-0", "client-1", code=2)


async def test_an_expired_certificate_is_named_and_can_be_renewed(tmp_path):
    root = init(tmp_path, BUS)
    folder, authority = AgentFolder(root / "client-0"), authority_in(AgentFolder(root / "operator"))
    key, long_ago = folder.read_key().public_key(), datetime(2020, 1, 1, tzinfo=UTC)
    write_certificate(
        folder.certificate_file, authority.issue("client-0", Role.CLIENT, key, long_ago, 1)
    )
    with pytest.raises(InputError, match=r"client-0/certificate\.pem expired on 2020-01-02"):
        await run_agent(folder.root)

    cli("request", folder.root, "--role", "client")
    cli("issue", root, folder.root / "client-0.csr", "--role", "client", "--out", tmp_path / "new")
    shutil.copy(tmp_path / "new" / "certificate.pem", folder.root)
    assert folder.signer.key.public_key() == key


@pytest.mark.parametrize(
    ("file", "complaint"),
    [
        ("certificate.pem", "certificate.pem.*did not issue it"),
        ("key.pem", "key.pem is not the key of"),
        ("run/genesis", "are of different federations"),
    ],
)
async def test_a_file_of_another_federation_is_named(tmp_path, file, complaint):
    (tmp_path / "other").mkdir()
    ours, theirs = init(tmp_path, BUS) / "member-0", init(tmp_path / "other", BUS) / "member-0"
    shutil.copy(theirs / file, ours / file)
    with pytest.raises(InputError, match=complaint):
        await run_agent(ours)


async def test_unsafe_folders_and_settings_are_refused(tmp_path):
    root = init(tmp_path, BUS)
    with pytest.raises(InputError, match="name one such as"):
        await run_agent(root)
    with pytest.raises(InputError, match=r"\[fabric\] table go together"):
        await run_agent(root / "member-0", ledger="fabric")
    (tmp_path / "other.py").write_text((tmp_path / "task.py").read_text().replace("70_", "7_"))
    with pytest.raises(InputError, match="differs from the run's, at tensor 'w'"):
        await run_agent(root / "client-0", task=f"{tmp_path / 'other.py'}:Count")
    (root / "member-0" / "key.pem").chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        await run_agent(root / "member-0")


@pytest.mark.parametrize(
    ("proofs", "blamed"), [("always", "a member's mask sum"), ("never", "nobody is named")]
)
def test_a_halted_run_goes_on_once_its_seal_is_abandoned(tmp_path, monkeypatch, proofs, blamed):
    settings = {"task": task_in(tmp_path), "clients": 3, "rounds": 1, "out": tmp_path / "run"}
    settings["proofs"] = proofs
    with monkeypatch.context() as patch:
        patch.setattr(Unmask, "run", lambda *_: HaltReason.NONZERO_CHECK)
        with pytest.raises(RunError, match=f"halted in round 1: nonzero check.*{blamed}"):
            dppfl.run(progress=False, **settings)
    assert "Abandoning the seal of round 1" in cli("abandon", tmp_path / "run")
    assert "round 2 has no seal" in cli("abandon", tmp_path / "run", code=2)
    result = dppfl.run(progress=False, **settings)
    assert [each.committed for each in result.rounds] == [False, True]


PEER = '[Fabric]\nPeer = "peer:7051"\nTLS-CA = "ca.crt"\norganisation = "A"\nmsp = "msp"\n'


def test_a_fabric_file_lies_between_the_configuration_and_the_options(tmp_path):
    (tmp_path / "peer.toml").write_text(PEER + "timeout_s = 7")
    (tmp_path / "c.toml").write_text('[fabric]\nchannel = "ours"\npeer = "other:1"')
    files = ("--config", tmp_path / "c.toml", "--fabric", tmp_path / "peer.toml")
    root = init(tmp_path, BUS, *files, "--set", "fabric.timeout_s=5")
    assert settings_of(root / "client-2")["fabric"] == {
        "peer": "peer:7051",
        "tls_ca": str(tmp_path / "ca.crt"),
        "organisation": "A",
        "msp": str(tmp_path / "msp"),
        "channel": "ours",
        "timeout_s": 5,
    }
    assert read_fabric_settings(root / "client-2" / "agent.toml").channel == "ours"
    assert read_fabric_settings(tmp_path / "peer.toml").peer == "peer:7051"


def test_what_a_fabric_file_holds_beside_its_table_is_not_passed_over(tmp_path):
    (file := tmp_path / "peer.toml").write_text("members = 4\n" + PEER)
    assert "`members` is not" in init(tmp_path, BUS, "--fabric", file, code=2)
    assert "`members` is not" in cli("run", "--fabric", file, "--out", tmp_path / "run", code=2)
    assert (init(tmp_path, BUS, "--fabric", file, "--config", file) / "member-3").is_dir()
    file.write_text('channel = "ours"\n' + PEER)
    assert "move it below [fabric]" in cli("audit", tmp_path, "--fabric", file, code=2)
    file.write_text(PEER)
    assert "at most 3" in init(tmp_path, BUS, *["--fabric", file] * 4, code=2)
