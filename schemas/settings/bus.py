"""How an agent reaches its broker. The address itself is a URL, given beside these."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from dppfl.schemas.settings.paths import PathSetting


class BusSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    ca_file: PathSetting | None = None  # Who vouches for the broker. Unset: the system.
    certificate_file: PathSetting | None = None  # With key_file, for mutual TLS.
    key_file: PathSetting | None = None

    username: str | None = None  # SASL on Kafka, a login on MQTT.
    password_file: PathSetting | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"

    allow_plain: bool = False  # Accept a connection without TLS to a host that is not loopback.
    wait_s: Annotated[float, Meta(gt=0)] | None = None  # For the broker, at start. Unset: for ever.

    # These apply when a Kafka topic is created.
    replicas: Annotated[int, Meta(ge=1, le=16)] | None = None  # Unset: one a broker, up to three.
    upload_partitions: Annotated[int, Meta(ge=1, le=64)] = 1
    flush: bool = True  # A topic with one replica reaches the disk before a write is confirmed.
