"""What the page's script draws the grid from, and the views of one round and of one client."""

from collections.abc import Iterator, Sequence
from typing import Any

from dppfl.audit.audited_round import MODEL_CHECKS
from dppfl.report.rounds import RoundRow
from dppfl.report.words import Measure, duration, plural, size, some_of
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

# What a cell of the grid can say.
_ABSENT_FROM_ROSTER = "not enrolled yet, or revoked"
_OUTCOMES = (_ABSENT_FROM_ROSTER, "uncommitted", "counted", "regrouped", *REASONS)
_LETTERS = {outcome: chr(ord("A") + index) for index, outcome in enumerate(_OUTCOMES)}


def script_data(rows: Sequence[RoundRow], names: list[str], measure: Measure) -> dict[str, Any]:
    places = {name: place for place, name in enumerate(names)}
    return {
        "names": names,
        "outcomes": [_described(outcome) for outcome in _OUTCOMES],
        "rounds": [
            {
                "number": row.round,
                "facts": list(_facts(row, measure)),
                "cells": _cells(row, names),
                "waves": [[[places[n] for n in group] for group in w] for w in row.groups],
                "model": row.model,
            }
            for row in rows
        ],
    }


def _described(outcome: str) -> dict[str, object]:
    if outcome in KINDS:
        return {"kind": outcome, "words": KINDS[outcome]}
    if not isinstance(outcome, DropReason):
        return {"words": outcome}
    return {
        "kind": REASONS[outcome][0],
        "words": outcome.words,
        "isReason": True,
        "leavesGroup": outcome is not DropReason.COHORT_REJECTED,
    }


def _cells(row: RoundRow, names: list[str]) -> str:
    cells = dict.fromkeys(names, _LETTERS[_ABSENT_FROM_ROSTER])
    if not row.committed:
        cells.update(dict.fromkeys(row.enrolled, _LETTERS["uncommitted"]))
    cells.update(dict.fromkeys(row.counted, _LETTERS["counted"]))
    cells.update(dict.fromkeys(row.regrouped.intersection(row.counted), _LETTERS["regrouped"]))
    cells.update((name, _LETTERS[reason]) for name, reason in row.dropped.items())
    return "".join(cells[name] for name in names)


def _facts(row: RoundRow, measure: Measure) -> Iterator[str]:
    score = measure.value
    if row.model_check:
        scores = (("validation", row.validation_score), ("test", row.test_score))
        known = ", ".join(f"{on} {score(value)}" for on, value in scores if value is not None)
        clients = f"{len(row.counted):,} of {plural(len(row.enrolled), 'client')}"
        yield f"Committed with {clients}." + (known and f" {measure.heading}: {known}.")
        yield f"Its model was {MODEL_CHECKS[row.model_check]}."
    elif row.skip_reason:
        yield f"Skipped: {row.skip_reason.words}. The model stayed as it was."
    else:
        yield "Sealed, then abandoned by the operator. The model stayed as it was."
    seconds, sent = duration(row.total_seconds), size(row.total_bytes)
    if row.missing_events:
        lacking = plural(row.missing_events, "event")
        yield f"It took {seconds} and at least {sent}. The log lacks {lacking} of this round."
    else:
        phases = ", ".join(f"{phase} {duration(each)}" for phase, each in row.seconds.items())
        yield f"It took {seconds} ({phases}) and {sent}."
    if row.capped:
        yield f"Weight capped at half the total: {some_of(row.capped)}."
    if row.lost_members:
        yield f"Members whose mask sums the commit lacks: {', '.join(row.lost_members)}."
    if row.recovered_sums:
        yield f"A stand-in holder published {plural(row.recovered_sums, 'mask sum')}."
    if row.unconfirmed_sums:
        yield f"Unconfirmed, with one signer only: {plural(row.unconfirmed_sums, 'mask sum')}."
    if row.cohorts:
        yield f"The old model's hold-out {measure.words} was {score(row.holdout_score)}."
    for verdict in ("rejected", "accepted"):
        told = [
            f"{each.cohort} ({score(each.score_alone)} alone"
            + (")" if each.score_joined is None else f", {score(each.score_joined)} joined)")
            for each in row.cohorts
            if each.verdict == verdict
        ]
        if told:
            yield f"Cohorts {verdict}: {some_of(told)}."
