"""A run's settings."""

from typing import Annotated

from msgspec import Meta, field

from dppfl.schemas import limits
from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.settings.fabric import FabricSettings
from dppfl.schemas.settings.paths import PathSetting
from dppfl.schemas.settings.task import TaskSettings
from dppfl.schemas.wire.events import Willingness
from dppfl.schemas.wire.primitives import Name
from dppfl.schemas.wire.rules import FEWEST_CLIENTS, Deadlines, Rounds, Rules

Probability = Annotated[float, Meta(ge=0, le=1)]


class Settings(TaskSettings, kw_only=True, frozen=True):
    """Users write the fields of `rules` at the top level, beside these."""

    clients: Annotated[int, Meta(ge=FEWEST_CLIENTS, le=limits.MAX_CLIENTS)] = 20
    rounds: Rounds = 10
    rules: Rules = field(default_factory=Rules)
    deadlines: Deadlines = field(default_factory=Deadlines)
    willingness: dict[Name, Willingness] = {}
    initial_model: PathSetting | None = None
    dropout: Probability = 0.0
    member_dropout: Probability = 0.0

    out: PathSetting | None = None
    private: PathSetting | None = None  # Where the keys go. Unset: beside `out`.
    extend: bool = False
    bus: str | None = None
    broker: BusSettings = field(default_factory=BusSettings)
    fabric: FabricSettings | None = None
