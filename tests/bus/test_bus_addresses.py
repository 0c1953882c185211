"""Wrong addresses and settings, which need no broker to be refused."""

import pytest
from brokers import free_port, new_federation, opened

from dppfl.bus.address import parse_address
from dppfl.bus.connect import make_bus
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.bus import BusSettings


@pytest.mark.parametrize(
    ("url", "normal"),
    [
        ("kafka://localhost", "kafka://localhost:9092"),
        (" KAFKA://127.0.0.1:1, [::1]:2/ ", "kafka://127.0.0.1:1,[::1]:2"),
        ("mqtts://Broker.example", "mqtts://broker.example:8883"),
    ],
)
def test_addresses_are_read(url, normal):
    assert str(parse_address(url, BusSettings())) == normal


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("localhost:9092", "must start with one of kafka://"),
        ("kafka://", "the host is missing"),
        ("kafka://localhost:99999", "out of range"),
        ("kafka://localhost:nine", "localhost:nine"),
        ("kafka://localhost:9092/topic", "not a host and a port"),
        ("mqtt://localhost:1,localhost:2", "MQTT takes one"),
        ("kafka://broker.example:9092", "without TLS to broker.example:9092"),
        ("kafka://127.0.0.1,192.0.2.1", "without TLS to 192.0.2.1:9092"),
        ("mqtt://localhost.example", "without TLS"),
    ],
)
def test_wrong_addresses_are_named(url, complaint):
    with pytest.raises(InputError, match=complaint):
        parse_address(url, BusSettings())


def test_a_password_in_the_address_is_not_repeated():
    with pytest.raises(InputError, match="password_file") as refusal:
        parse_address("kafkas://me:hunter2@broker.example", BusSettings())
    assert "hunter2" not in str(refusal.value)


def test_plain_connections_can_be_asked_for():
    assert not parse_address("kafka://broker.example", BusSettings(allow_plain=True)).uses_tls


@pytest.mark.parametrize(
    ("url", "settings", "complaint"),
    [
        ("kafkas://localhost", {"ca_file": "absent.pem"}, "absent.pem"),
        ("kafka://localhost", {"ca_file": "ca.pem"}, "use kafkas://"),
        ("mqtts://localhost", {"key_file": "key.pem"}, "must be set together"),
        ("mqtts://localhost", {"username": "me", "password_file": "absent"}, "password in absent"),
    ],
)
def test_wrong_settings_are_named(url, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        make_bus(url, new_federation(), BusSettings(**settings))


@pytest.mark.parametrize("scheme", ["kafka", "mqtt"])
async def test_an_address_where_nothing_listens_is_named(scheme):
    url = f"{scheme}://127.0.0.1:{free_port()}"
    with pytest.raises(InputError, match=f"gave up on {url}.*refused"):
        async with opened(url, new_federation(), BusSettings(wait_s=1)):
            pass
