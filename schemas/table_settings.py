"""The [table] section: how a CSV file is read, and the model that is trained on it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from dppfl.schemas.paths import PathSetting

_Count = Annotated[int, Meta(ge=1, le=1_000_000)]


class TableSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    # Rows that no client trains on. A trial that names no file sets rows of `csv` aside.
    validation: PathSetting | None = None
    holdout: PathSetting | None = None
    validation_fraction: Annotated[float, Meta(gt=0, le=0.5)] = 0.2

    # How this site's files are written. What is left unset is read off each file.
    encoding: str = "utf-8"
    separator: Annotated[str, Meta(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    missing: tuple[str | int | float, ...] = ()

    # The schema. A deployment fixes it at `dppfl init`, and sites take it from the ledger.
    kind: Literal["classification", "regression"] | None = None
    classes: tuple[str | int, ...] = ()
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    case_sensitive: bool = False
    model: Literal["mlp", "linear"] = "mlp"
    hidden: Annotated[int, Meta(ge=1, le=4096)] = 64

    # Local training. What is left unset follows from the number of a client's rows.
    epochs: _Count | None = None
    batch_size: _Count | None = None
    learning_rate: Annotated[float, Meta(gt=0, le=100)] = 0.1
    weight_decay: Annotated[float, Meta(ge=0, le=1)] | None = None
