"""TLS, client certificates, logins and ACLs, on real brokers."""

import asyncio
import subprocess

import pytest
from brokers import LAUNCHERS, Broker, bridged, opened, values_in
from deployments import cli, count_in, init, run_to_end
from msgspec.structs import replace

from dppfl.identity.agent_folder import AgentFolder
from dppfl.schemas.errors import InputError
from dppfl.schemas.wire.topics import Topic

pytestmark = pytest.mark.broker


def secure_federation(folder):
    return init(folder, "kafkas://127.0.0.1", "--mqtt", "mqtts://127.0.0.1", "--mqtt-clients", 1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return secure_federation(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return settings_of(secure_federation(tmp_path_factory.mktemp("theirs")) / "client-0")


@pytest.fixture(scope="module")
def federation(root):
    return AgentFolder(root / "operator").federation.hex()


@pytest.fixture(scope="module")
def guarded(root):
    """Both brokers as docs/deployment.md starts them."""
    folder, tls = root.parent, ("--tls", root / "broker", "--mutual")
    (folder / "acls.sh").write_text(cli("acls", root))
    (folder / "acl").write_text(cli("acls", root, "--mqtt"))
    with (
        Broker("kafka", folder, *tls, "--authorize") as kafka,
        Broker("mosquitto", folder, *tls, "--acls", folder / "acl") as mosquitto,
    ):
        subprocess.run(
            [LAUNCHERS / "kafka", folder / "kafka", "--acls", folder / "acls.sh"], check=True
        )
        for file in root.glob("*/agent.toml"):
            text = file.read_text().replace("kafkas://127.0.0.1", kafka.url)
            file.write_text(text.replace("mqtts://127.0.0.1", mosquitto.url))
        yield {"kafka": kafka.url, "mosquitto": mosquitto.url}


def settings_of(folder):
    return replace(AgentFolder(folder).settings().broker, wait_s=60)


async def assert_refused(url, federation, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        async with opened(url, federation, settings):
            pass


async def test_the_printed_acls_allow_a_run_and_no_more(root, guarded, federation):
    own = settings_of(root / "bridge")
    async with (
        opened(guarded["kafka"], federation, settings_of(root / "operator")),
        bridged(federation, *guarded.values(), own, own),
    ):
        await run_to_end(root)
        assert count_in(root / "client-2") == 2
        for url in guarded.values():
            async with opened(url, federation, settings_of(root / "client-0")) as client:
                with pytest.raises(InputError, match=r"write to the topic dppfl\.\w+\.ledger"):
                    await client.publish(Topic.LEDGER, "client-0", [b"forged"])


@pytest.mark.parametrize("program", ["kafka", "mosquitto"])
async def test_wrong_certificates_are_named(
    root, guarded, federation, stranger, program, monkeypatch
):
    monkeypatch.setattr("dppfl.bus.mqtt.wire.CONNECT_TIMEOUT_S", 1)
    url, own = guarded[program], settings_of(root / "client-0")
    distrusting = replace(own, ca_file=stranger.ca_file)
    await assert_refused(
        url, federation, distrusting, f"the broker at .* fails against {stranger.ca_file}"
    )
    await assert_refused(url.replace("127.0.0.1", "localhost"), federation, own, "mismatch")
    foreign = replace(stranger, ca_file=own.ca_file)
    await assert_refused(
        url, federation, foreign, f"refused the certificate {stranger.certificate_file}"
    )
    bare = replace(own, certificate_file=None, key_file=None)
    await assert_refused(url, federation, bare, "asks for a client certificate")


async def test_logins_work_and_wrong_ones_are_named(root, federation, tmp_path):
    for name, text in {"users": "site:right\n", "right": "right\r\n", "wrong": "wrong"}.items():
        (tmp_path / name).write_text(text)
    options = ("--tls", root / "broker", "--users", tmp_path / "users")
    login = replace(
        settings_of(root / "client-0"), username="site", password_file=str(tmp_path / "right")
    )
    wrong = replace(login, password_file=str(tmp_path / "wrong"))
    with (
        Broker("kafka", tmp_path, *options) as kafka,
        Broker("mosquitto", tmp_path, *options) as mosquitto,
    ):
        mechanisms = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
        for mechanism in mechanisms:
            async with opened(
                kafka.url, federation, replace(login, sasl_mechanism=mechanism)
            ) as bus:
                await bus.publish(Topic.READY, "site", [mechanism.encode()])
        async with (
            bridged(federation, kafka.url, mosquitto.url, login, login),
            opened(mosquitto.url, federation, login) as edge,
        ):
            assert await values_in(edge, Topic.READY) == [name.encode() for name in mechanisms]
        await asyncio.gather(
            *(
                assert_refused(b.url, federation, wrong, "refused .*site")
                for b in (kafka, mosquitto)
            )
        )
