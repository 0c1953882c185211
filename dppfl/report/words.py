"""How the report's page words reasons, scores and quantities."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from rich.filesize import decimal

from dppfl.audit.verdict import printable
from dppfl.protocol.contract.state import Charter
from dppfl.schemas.errors import InputError
from dppfl.schemas.scores import ACCURACY, UNNAMED, score_value
from dppfl.schemas.wire.reasons import DropReason

# The kinds of cell in the grid. Each is also the name of a colour in the style sheet.
KINDS = {
    "uncommitted": "round not committed",
    "counted": "counted",
    "regrouped": "counted after regrouping",
    "excluded": "left out",
    "dropped": "dropped out",
    "declined": "sat out",
    "refused": "rejected",
}

# Each reason's kind and meaning.
REASONS = {
    DropReason.ORPHANED: ("excluded", "Its group broke, and it could not be regrouped."),
    DropReason.COHORT_INCOMPLETE: ("excluded", "Another client of its cohort was missing."),
    DropReason.BENCHED: ("excluded", "It had broken groups repeatedly, and rests a few rounds."),
    DropReason.REVOKED: ("excluded", "The operator revoked it."),
    DropReason.ABSENT: ("dropped", "It was silent, and announced no update."),
    DropReason.TOO_SLOW: ("dropped", "It was alive, but missed the phase's deadline."),
    DropReason.LEFT_BEFORE_GROUPING: ("dropped", "It announced an update, then fell silent."),
    DropReason.LEFT_BEFORE_UPLOAD: ("dropped", "It was grouped, then fell silent."),
    DropReason.LEFT_BEFORE_REGROUPING: ("dropped", "Its group broke, and it had fallen silent."),
    DropReason.TASK_ERROR: ("declined", "Its training raised an error. Its own log says which."),
    DropReason.WRONG_TENSORS: ("declined", "Its update had other names, shapes or types."),
    DropReason.NOT_FINITE: ("declined", "Its update held NaN or infinity."),
    DropReason.OUT_OF_RANGE: ("declined", "Its update was too large for the field."),
    DropReason.BUDGET_SPENT: ("declined", "Another update would have passed its privacy budget."),
    DropReason.BAD_ENVELOPE: ("refused", "A member could not open its seeds."),
    DropReason.BAD_COMMITMENT: ("refused", "Its seeds did not match its commitment."),
    DropReason.TOO_MANY_ANNOUNCEMENTS: ("refused", "It announced too often in one round."),
    DropReason.BAD_UPLOAD: ("refused", "Its upload did not match its signed header."),
    DropReason.COHORT_REJECTED: ("refused", "Its cohort's sum hurt the hold-out score."),
}


@dataclass(frozen=True)
class Measure:
    """What a run's scores measure."""

    name: str
    column: str | None  # Of a table, which the model predicts.

    @classmethod
    def of(cls, charter: Charter) -> "Measure":
        """Where the genesis has no name for the score, a table's schema still tells it."""
        name = charter.terms.score_name
        if not charter.metadata.startswith("{"):  # Spares other runs the import of pandas.
            return cls(name, None)
        from dppfl.learning.table.schema import Classes, Schema

        try:
            label = Schema.from_text(charter.metadata, "The run").label
        except InputError:  # A task's own metadata may be any text.
            return cls(name, None)
        if name == UNNAMED:
            name = ACCURACY if isinstance(label, Classes) else "R²"
        return cls(name, label.name)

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


def duration(seconds: float) -> str:
    for unit, length, below in (("ms", 1e-3, 0.9995), ("s", 1, 999.5), ("min", 60, 3 * 3600)):
        if seconds < below:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds / 3600:,.1f} h"


def size(number: float) -> str:
    return decimal(round(number))


def some_of(items: Collection[str], most: int = 20) -> str:
    more = len(items) - most
    return ", ".join(list(items)[:most]) + (f" and {more:,} more" if more > 0 else "")
