"""A broker's URL, and the rule that keeps plain connections on this machine."""

import ipaddress
from typing import NamedTuple
from urllib.parse import urlsplit

from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.bus import BusSettings

_DEFAULT_PORTS = {"kafka": 9092, "kafkas": 9093, "mqtt": 1883, "mqtts": 8883}


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class Address(NamedTuple):
    scheme: str
    endpoints: tuple[Endpoint, ...]

    def __str__(self) -> str:
        return f"{self.scheme}://{','.join(map(str, self.endpoints))}"

    @property
    def is_kafka(self) -> bool:
        return self.scheme.startswith("kafka")

    @property
    def uses_tls(self) -> bool:
        return self.scheme.endswith("s")

    def refuse_plain(self, endpoint: Endpoint, settings: BusSettings) -> None:
        if not (self.uses_tls or endpoint.is_loopback or settings.allow_plain):
            raise InputError(
                f"refusing a connection without TLS to {endpoint}, which is not loopback: "
                f"use {self.scheme}s://, or ask for it with allow_plain (--allow-plain)"
            )


def parse_address(url: str, settings: BusSettings) -> Address:
    if "@" in url:
        raise InputError("a bus address holds no login: set username and password_file instead")
    scheme, _, hosts = url.strip().partition("://")
    scheme = scheme.lower()
    if scheme not in _DEFAULT_PORTS:
        choices = ", ".join(f"{known}://" for known in _DEFAULT_PORTS)
        raise InputError(f"bus address {url!r} must start with one of {choices}")
    try:
        endpoints = tuple(_endpoint(text, scheme) for text in hosts.rstrip("/").split(","))
    except ValueError as error:
        raise InputError(f"bus address {url!r} is not {scheme}://HOST:PORT: {error}") from None
    address = Address(scheme, endpoints)
    if len(endpoints) > 1 and not address.is_kafka:
        raise InputError(f"bus address {url!r} names several hosts, but MQTT takes one")
    for endpoint in endpoints:
        address.refuse_plain(endpoint, settings)
    return address


def _endpoint(text: str, scheme: str) -> Endpoint:
    parts = urlsplit(f"//{text.strip()}")
    if not parts.hostname:
        raise ValueError("the host is missing")
    if parts.path or parts.query or parts.fragment or parts.port == 0:
        raise ValueError(f"{text!r} is not a host and a port")
    parts.hostname.encode("idna")  # The resolver would fail on it later, less clearly.
    return Endpoint(parts.hostname, parts.port or _DEFAULT_PORTS[scheme])
