"""The words for scores, quantities and lists, which all views of a run share."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.filesize import decimal

from dppfl.audit.verdict import printable
from dppfl.protocol.contract.values import Charter
from dppfl.schemas.errors import InputError
from dppfl.schemas.scores import ACCURACY, UNNAMED, score_value

if TYPE_CHECKING:
    from dppfl.learning.table.schema import Schema


@dataclass(frozen=True)
class Measure:
    """What a run's scores measure."""

    name: str

    @classmethod
    def of(cls, charter: Charter) -> "Measure":
        """Where the genesis has no name for the score, a table's schema still tells it."""
        name = charter.terms.score_name
        if name == UNNAMED and (schema := table_schema(charter.metadata)):
            name = schema.score_name
        return cls(name)

    @property
    def words(self) -> str:
        return printable(self.name)

    @property
    def heading(self) -> str:
        """A task's own name keeps its case, which may matter: mAP is not MAP."""
        return self.name.capitalize() if self.name in (ACCURACY, UNNAMED) else self.words

    def value(self, score: float | None) -> str:
        return "–" if score is None else score_value(self.name, score)

    def ticks(self, scores: Iterable[float]) -> Callable[[float], str]:
        if all(self.value(score).endswith("%") for score in scores):
            return lambda score: f"{100 * score:g}%"
        return "{:g}".format


@functools.lru_cache(maxsize=1)
def table_schema(metadata: str) -> "Schema | None":
    if not metadata.startswith("{"):  # Spares other runs the import of pandas.
        return None
    from dppfl.learning.table.schema import Schema

    try:
        return Schema.from_text(metadata, "The run")
    except InputError:  # A task's own metadata may be any text.
        return None


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    for unit, length, below in (("ms", 1e-3, 0.9995), ("s", 1, 999.5), ("min", 60, 3 * 3600)):
        if seconds < below:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds / 3600:,.1f} h"


def size(number: float) -> str:
    return decimal(round(number))


def megabytes(number: int) -> str:
    return f"{number / 1e6:,.1f} MB"


def medians(ratio: float) -> str:
    return f"{ratio:,.0f} medians" if ratio < 1e6 else f"{ratio:.1e} medians"


def some_names(names: Iterable[str], most: int = 6) -> str:
    """In an order that puts client-9 before client-10."""
    return some_of(sorted(names, key=lambda name: (len(name), name)), most)


def some_of(items: Collection[str], most: int = 20) -> str:
    more = len(items) - most
    return ", ".join(list(items)[:most]) + (f" and {more:,} more" if more > 0 else "")
