"""Settings that choose and shape the task."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from dppfl.schemas.settings.paths import PathSetting
from dppfl.schemas.settings.table import TableSettings

# The upper bounds also refuse infinity, which TOML can spell.
Positive = Annotated[float, Meta(gt=0, le=1e6)]
Count = Annotated[int, Meta(ge=1, le=10**9)]
CountOrZero = Annotated[int, Meta(ge=0, le=10**9)]

USUAL_ALPHA = 0.5


class MnistSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The built-in task. What is left as None follows from the model and the data."""

    model: Literal["mlp", "cnn"] = "mlp"
    training: Literal["epochs", "gradient"] = "epochs"  # "gradient" is the paper's single step.
    epochs: Count | None = None
    steps: Count | None = None  # Batches a round, in place of whole epochs.
    batch_size: Count | None = None
    learning_rate: Positive | None = None
    schedule: Literal["constant", "cosine", "linear"] | None = None
    bfloat16: bool = False  # The CNN's arithmetic. Quicker only on hardware that has it.
    split: Literal["iid", "dirichlet"] = "iid"
    alpha: Positive = USUAL_ALPHA  # The smaller, the more a Dirichlet split's clients differ.
    validation: Count | None = None  # Training images set aside for all to score on.
    holdout: CountOrZero | None = None  # Training images set aside for the cohort gate.
    mirror: Annotated[str, Meta(pattern=r"\Ahttps?://")] = (
        "https://ossci-datasets.s3.amazonaws.com/mnist"
    )

    def __post_init__(self) -> None:
        if self.training == "gradient" and (self.epochs or self.steps or self.batch_size):
            raise ValueError(
                '`training = "gradient"` is one step on all of a client\'s images, '
                "so it takes no `epochs`, `steps` or `batch_size`"
            )
        if self.epochs and self.steps:
            raise ValueError("set `epochs` or `steps`, not both")
        if self.split == "iid" and self.alpha != USUAL_ALPHA:
            raise ValueError('`alpha` is for `split = "dirichlet"`')
        if self.bfloat16 and (self.model, self.training) != ("cnn", "epochs"):
            raise ValueError('`bfloat16` is for `model = "cnn"` with `training = "epochs"`')


class PrivacySettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """Each client's budget of record-level differential privacy."""

    epsilon: Annotated[float, Meta(gt=0, le=100)]
    delta: Annotated[float, Meta(gt=0, lt=1)]
    clip_norm: Positive = 1.0  # The bound on one record's gradient.


class TaskSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    task: PathSetting | None = None  # FILE.py:NAME
    data: PathSetting | None = None
    download: bool = False
    csv: PathSetting | None = None
    label: str | None = None
    table: TableSettings = field(default_factory=TableSettings)
    mnist: MnistSettings = field(default_factory=MnistSettings)
    privacy: PrivacySettings | None = None

    def changed(self, *names: str) -> list[str]:
        """Those of these settings that are not at their defaults."""
        defaults = TaskSettings()
        return [name for name in names if getattr(self, name) != getattr(defaults, name)]
