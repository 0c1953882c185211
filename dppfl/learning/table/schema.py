"""The schema that all sites share, and how it turns a table into a model's inputs."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from dppfl.learning.table.reading.cells import Cells, days, numbers
from dppfl.learning.table.reading.file import Table
from dppfl.learning.table.reading.text import category_key, quoted
from dppfl.schemas import formats
from dppfl.schemas.errors import InputError
from dppfl.schemas.scores import ACCURACY
from dppfl.schemas.settings.table import TableSettings

FORMAT = "dppfl-table"
# An outlier or a slip of the decimal point counts as this many standard deviations at most.
MAX_DEVIATIONS = 10.0
FEWEST_SPARE = 8

_Scale = Annotated[float, Meta(gt=0)]


class Quantity(Struct, frozen=True, omit_defaults=True, tag="number", tag_field="kind"):
    name: str
    mean: float
    scale: _Scale
    unit: str = ""  # If the cells carry one, as in "59.9 kg". Any other unit is refused.

    def read(self, table: Table) -> NDArray[np.float64]:
        return (numbers(table, self.name, self.unit) - self.mean) / self.scale


class Date(Quantity, frozen=True, tag="date"):
    def read(self, table: Table) -> NDArray[np.float64]:
        return (days(table, self.name) - self.mean) / self.scale


class Category(Struct, frozen=True, tag="category", tag_field="kind"):
    """One input for "missing", one for each listed value, and spare ones for all the others.

    A hash picks the spare input. So sites learn their own rare values without publishing them.
    """

    name: str
    values: tuple[str, ...]
    spare: Annotated[int, Meta(ge=1, le=4096)]

    @property
    def width(self) -> int:
        return 1 + len(self.values) + self.spare

    def read(self, table: Table, *, case_sensitive: bool) -> NDArray[np.int32]:
        cells = Cells.of(table, self.name, real=self.values)
        listed = {value: slot for slot, value in enumerate(self.values, 1)}
        keys = cells.category_keys(case_sensitive=case_sensitive)
        first_spare = 1 + len(listed)
        slots = [listed.get(k) or first_spare + zlib.crc32(k.encode()) % self.spare for k in keys]
        return cells.spread(slots, 0).astype(np.int32)


class Classes(Struct, frozen=True, tag="classes", tag_field="kind"):
    name: str
    values: Annotated[tuple[str, ...], Meta(min_length=2)]

    def read(self, table: Table, *, case_sensitive: bool) -> NDArray[np.float64]:
        cells = Cells.of(table, self.name, real=self.values)
        known = {
            category_key(value, case_sensitive=case_sensitive): index
            for index, value in enumerate(self.values)
        }
        indices = [known.get(key) for key in cells.category_keys(case_sensitive=case_sensitive)]
        if None in indices:
            raise cells.error(
                indices.index(None),
                f"is not one of the classes {quoted(self.values)}. Correct it, add it to "
                "table.missing, or start a federation that lists it in table.classes.",
            )
        return cells.spread(indices, np.nan)


@dataclass(frozen=True)
class Rows:
    """Encoded rows. Categories stay as slots, since one-hot columns would fill the memory."""

    quantities: NDArray[np.float32]  # Standardised; NaN where missing.
    slots: NDArray[np.int32]  # For each categorical column, which of all their inputs is on.
    targets: NDArray[np.float32]  # A class's index or a standardised value; NaN where missing.

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "Rows":
        return Rows(self.quantities[rows], self.slots[rows], self.targets[rows])


class _Stamp(Struct):
    format: str
    version: int


class Schema(Struct, frozen=True, kw_only=True):
    """Public: it goes on the ledger and into the model file."""

    format: str = FORMAT
    version: int = formats.TABLE_MODEL
    label: Classes | Quantity
    quantities: tuple[Quantity | Date, ...]
    categories: tuple[Category, ...]
    missing: tuple[str, ...]
    case_sensitive: bool
    hidden: Annotated[int, Meta(ge=0, le=4096)]  # 0 for a linear model.

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_text(cls, text: str, source: str) -> Self:
        try:
            stamp = msgspec.json.decode(text, type=_Stamp)
        except msgspec.DecodeError:
            stamp = None
        if stamp is None or stamp.format != FORMAT:
            raise InputError(f"{source} was not set up for a table, so it has no table's schema.")
        if stamp.version != formats.TABLE_MODEL:
            raise InputError(
                f"{source} has a table schema of version {stamp.version}. "
                f"This dppfl reads version {formats.TABLE_MODEL}."
            )
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise InputError(f"{source} has a damaged table schema: {error}") from None

    @property
    def features(self) -> list[str]:
        return [c.name for c in self.quantities] + [c.name for c in self.categories]

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.label.values if isinstance(self.label, Classes) else None

    @property
    def inputs(self) -> int:
        """Each quantity has a second input, which says that it is missing."""
        return 2 * len(self.quantities) + sum(column.width for column in self.categories)

    @property
    def outputs(self) -> int:
        return len(self.label.values) if isinstance(self.label, Classes) else 1

    @property
    def score_name(self) -> str:
        return ACCURACY if isinstance(self.label, Classes) else "R²"

    def reading(self, local: TableSettings) -> TableSettings:
        """A site's way of reading files, with the federation's codes for missing values."""
        return msgspec.structs.replace(local, missing=(*self.missing, *local.missing))

    def category_starts(self) -> Iterator[tuple[Category, int]]:
        """Each categorical column, with the index of its first input."""
        start = 2 * len(self.quantities)
        for category in self.categories:
            yield category, start
            start += category.width

    def encode(self, table: Table, *, labelled: bool = True) -> Rows:
        table.require(self.features, "the model's schema")
        quantities = np.empty((len(self.quantities), len(table)), np.float32)
        for index, quantity in enumerate(self.quantities):
            quantities[index] = quantity.read(table).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        slots = np.empty((len(table), len(self.categories)), np.int32)
        for index, (category, start) in enumerate(self.category_starts()):
            slots[:, index] = start + category.read(table, case_sensitive=self.case_sensitive)
        unknown = np.full(len(table), np.nan, np.float32)
        rows = Rows(np.ascontiguousarray(quantities.T), slots, unknown)
        return self.with_targets(rows, table) if labelled else rows

    def with_targets(self, rows: Rows, table: Table) -> Rows:
        table.require([self.label.name], "the model's schema")
        if isinstance(self.label, Classes):
            targets = self.label.read(table, case_sensitive=self.case_sensitive)
        else:
            targets = self.label.read(table).clip(-1e6, 1e6)  # Keeps squares finite in float32.
        return Rows(rows.quantities, rows.slots, targets.astype(np.float32))

    def doubts(self, rows: Rows) -> list[str]:
        """Columns that are so unlike the validation rows that they may mean something else."""
        doubts = [
            f"most values of {quantity.name!r} are far from the usual {quantity.mean:g} "
            f"± {quantity.scale:g}. Check their unit."
            for quantity, values in zip(self.quantities, rows.quantities.T, strict=True)
            if 2 * (np.abs(values) >= 4).sum() > (~np.isnan(values)).sum() >= 5
        ]
        for index, (category, start) in enumerate(self.category_starts()):
            slots = rows.slots[:, index] - start
            closed = category.values and category.spare == FEWEST_SPARE
            if closed and 2 * (slots > len(category.values)).sum() > (slots > 0).sum():
                doubts.append(
                    f"most values of {category.name!r} are none of {quoted(category.values)}, "
                    "and count as other categories. Check their spelling."
                )
        return doubts
