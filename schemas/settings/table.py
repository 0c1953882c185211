"""The [table] section: how a CSV file is read, and the model that is trained on it."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from dppfl.schemas.settings.paths import PathSetting

ROW_SETTINGS = ("header_row", "subheader_rows", "footer_rows")

_Count = Annotated[int, Meta(ge=1, le=1_000_000)]
_CountOrZero = Annotated[int, Meta(ge=0, le=1_000_000)]


class TableFile(Struct, frozen=True):
    """A file, with the settings that are about it alone."""

    path: Path
    header_row: int | None = None
    subheader_rows: int | None = None
    footer_rows: int | None = None
    prefix: str = ""

    def setting(self, name: str) -> str:
        return f"table.{self.prefix}{name}"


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
    repeated_header: Literal["skip", "keep"] | None = None
    multiline_cells: bool = False

    # Each file has its own, since another file's would cost it rows.
    header_row: _Count | None = None
    subheader_rows: _CountOrZero | None = None
    footer_rows: _CountOrZero | None = None
    validation_header_row: _Count | None = None
    validation_subheader_rows: _CountOrZero | None = None
    validation_footer_rows: _CountOrZero | None = None
    holdout_header_row: _Count | None = None
    holdout_subheader_rows: _CountOrZero | None = None
    holdout_footer_rows: _CountOrZero | None = None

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

    def __post_init__(self) -> None:
        if self.separator in ('"', "\r", "\n", "\0"):
            raise ValueError(f"`separator` cannot be {self.separator!r}")

    def file(self, path: str | Path, prefix: str = "") -> TableFile:
        """`prefix` is "validation_" or "holdout_" for those files."""
        rows = {name: getattr(self, prefix + name) for name in ROW_SETTINGS}
        return TableFile(Path(path), **rows, prefix=prefix)
