"""The settings in a deployed party's own folder. What all must share stands on the ledger."""

from typing import Literal

from msgspec import field

from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.settings.fabric import FabricSettings
from dppfl.schemas.settings.task import TaskSettings
from dppfl.schemas.wire.events import Willingness


class AgentSettings(TaskSettings, kw_only=True, frozen=True):
    bus: str
    broker: BusSettings = field(default_factory=BusSettings)
    mqtt: str | None = None  # The bridge's other side.
    mqtt_broker: BusSettings | None = None  # Unset: the same as `broker`.
    ledger: Literal["embedded", "fabric"] = "embedded"
    fabric: FabricSettings | None = None
    willingness: Willingness = {}
    metrics: str | int | None = None  # PORT or HOST:PORT

    def __post_init__(self) -> None:
        # Without this, a lost table would quietly put the committer's word in place of Fabric's.
        if (self.ledger == "fabric") != (self.fabric is not None):
            raise ValueError('ledger = "fabric" and a [fabric] table go together')
