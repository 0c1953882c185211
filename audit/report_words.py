"""How the report's page words reasons, scores and quantities."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from rich.filesize import decimal

from dppfl.schemas.errors import InputError
from dppfl.schemas.reasons import DropReason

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
    name: str
    note: str
    in_percent: bool

    @classmethod
    def of(cls, metadata: str, scores: Iterable[float]) -> "Measure":
        """Only a table's schema says what a score measures. Others are taken for accuracies."""
        if metadata.startswith("{"):  # Spares other runs the import of pandas.
            from dppfl.learning.table_schema import Classes, Schema

            try:
                label = Schema.from_text(metadata, "The run").label
            except InputError:  # A task's own metadata may be any text.
                pass
            else:
                note = f"The model predicts the column “{label.name}”."
                is_classes = isinstance(label, Classes)
                return cls("Accuracy" if is_classes else "R²", note, in_percent=is_classes)
        if all(0 <= score <= 1 for score in scores):
            note = "Or the task's own metric, such as R² for a regression."
            return cls("Accuracy", note, in_percent=True)
        return cls("Score", "The task's own metric. Higher is better.", in_percent=False)

    def value(self, score: float | None) -> str:
        if score is None:
            return "–"
        return f"{score:.2%}" if self.in_percent else f"{score:.4g}"

    def tick(self, score: float) -> str:
        return f"{100 * score:g}%" if self.in_percent else f"{score:g}"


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
