"""A soak scenario: a federation, how long things take in it, and what goes wrong."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, field

from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.reading import convert_settings, errors_in, with_rules_nested
from dppfl.schemas.settings.run import Probability, Settings
from dppfl.schemas.wire.events import Willingness
from dppfl.schemas.wire.phases import STAGE_KEYS
from dppfl.schemas.wire.primitives import Frozen, Name
from dppfl.schemas.wire.rules import FEWEST_CLIENTS, Deadlines, Rules, Seconds

# The simulator keeps a whole run's log in memory.
MOST_CLIENTS = 1_000
MOST_CLIENT_ROUNDS = 200_000
MOST_SCRIPTED = 10_000

if TYPE_CHECKING:
    StageKey = str
else:
    StageKey = Literal[STAGE_KEYS]
CheatKind = Literal[
    "no_announcement", "forged_reason", "no_change", "false_length", "false_peak", "false_step",
    "no_upload", "wrong_mask", "wrong_zero_coordinate", "too_long", "too_long_with_its_proof",
    "just_too_long", "far_too_long", "no_proof", "malformed_proof",
]  # fmt: skip
Duration = Annotated[float, Meta(ge=0, le=7 * 86400)]
Retried = Annotated[float, Meta(ge=0, le=0.9)]  # At 1, nothing would ever get through.


class Timing(Frozen, frozen=True, kw_only=True):
    """In seconds. Each time is log-normal, with the given median and 99th percentile."""

    delay: Duration = 0.02  # One hop, to the broker or from it.
    delay_p99: Duration | None = None  # Five times the median.
    train: Duration = 5.0
    train_p99: Duration | None = None  # Twice the median.
    vector: Duration = 0.05  # To compute one vector, and again to send it.

    def __post_init__(self) -> None:
        for name in ("delay", "train"):
            median, tail = getattr(self, name), getattr(self, f"{name}_p99")
            if tail is not None and not median <= tail <= 1000 * median:
                raise ValueError(f"{name}_p99 must be 1 to 1,000 times {name} ({median:g})")

    @property
    def slow_delay(self) -> float:
        return self.delay_p99 or 5 * self.delay

    @property
    def slow_train(self) -> float:
        return self.train_p99 or 2 * self.train


class Faults(Frozen, frozen=True, kw_only=True):
    # The chance for each message.
    loss: Retried = 0.0
    duplicates: Probability = 0.0
    forgery: Probability = 0.0  # That someone follows it with a forged, damaged or replayed one.
    unknown_outcome: Retried = 0.0  # That the ledger's answer is lost.
    # The chance for each agent in each round.
    crash: Probability = 0.0
    pause: Probability = 0.0
    partition: Probability = 0.0
    lying: Probability = 0.0
    task_failure: Probability = 0.0
    odd_update: Probability = 0.0  # That it is huge, is zero, or leaves a part as it was.
    # The chance in each round.
    ledger_outage: Probability = 0.0
    orders: Probability = 0.0  # That the operator gives an order of some kind.

    cheats: dict[Name, CheatKind] = {}  # Clients that cheat in every round.
    downtime: Seconds = 10.0  # The median length of a crash, pause, partition or outage.
    clock_skew: Duration = 0.0  # The most by which a wall clock is off, and by which it jumps.


class Scripted(Frozen, frozen=True, kw_only=True):
    fault: Literal["crash", "pause", "partition", "ledger_outage"]
    agent: Name | None = None
    round: Annotated[int, Meta(ge=1)]
    phase: StageKey = "open"
    after: Duration = 0.0  # Seconds into the phase.
    seconds: Seconds | None = None  # Unset: for the rest of the scenario.

    def __post_init__(self) -> None:
        if (self.agent is None) != (self.fault == "ledger_outage"):
            raise ValueError("every fault but ledger_outage needs an `agent`, and that takes none")


class Scenario(Frozen, frozen=True, kw_only=True):
    """Users write the fields of `rules` at the top level, as in a run's settings."""

    clients: Annotated[int, Meta(ge=FEWEST_CLIENTS, le=MOST_CLIENTS)] = 20
    rounds: Annotated[int, Meta(ge=1)] = 20  # Under faults, whether committed or not.
    rules: Rules = field(default_factory=Rules)
    deadlines: Deadlines = field(default_factory=Deadlines)
    willingness: dict[Name, Willingness] = {}
    dropout: Probability = 0.0
    member_dropout: Probability = 0.0
    ledger: Literal["embedded", "fabric"] = "embedded"
    bus_partitions: Annotated[int, Meta(ge=1, le=64)] = 3  # Of each topic.
    timing: Timing = field(default_factory=Timing)
    faults: Faults = field(default_factory=Faults)
    script: Annotated[tuple[Scripted, ...], Meta(max_length=MOST_SCRIPTED)] = ()

    def __post_init__(self) -> None:
        if self.clients * self.rounds > MOST_CLIENT_ROUNDS:
            raise ValueError(
                f"clients times rounds may be at most {MOST_CLIENT_ROUNDS:,}; use more seeds"
            )


# These are passed over, so that a run's own settings file serves as a scenario.
OF_A_RUN_ONLY = {*Settings.__struct_fields__, "aggregation"} - set(Scenario.__struct_fields__)


def parse_scenario(given: Mapping[str, Any]) -> Scenario:
    if not given:
        raise InputError("the scenario is empty; give at least one setting, such as `clients`")
    used = {k: v for k, v in with_rules_nested(given).items() if k not in OF_A_RUN_ONLY}
    if "fabric" in given:
        used.setdefault("ledger", "fabric")
    script = used.get("script", [])
    if not isinstance(script, list) or not all(isinstance(step, dict) for step in script):
        raise InputError("write each scripted fault under a [[script]] heading of its own")
    steps = [_parse_step(number, step) for number, step in enumerate(script, 1)]
    return convert_settings(used | {"script": steps}, Scenario)


def _parse_step(number: int, step: dict[str, Any]) -> Scripted:
    plain = {k.strip().lower(): v.lower() if isinstance(v, str) else v for k, v in step.items()}
    with errors_in(f"[[script]] number {number}"):
        if len(plain) < len(step):
            raise InputError("a key is set twice")
        return convert_settings(plain, Scripted)
