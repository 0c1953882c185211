"""What the page's script draws the grid from, and the views of one round and of one client."""

from collections.abc import Iterator, Sequence
from typing import Any

from dppfl.audit.round_report import MODEL_CHECKS
from dppfl.report.rounds import RoundRow
from dppfl.report.verdict_text import counted
from dppfl.report.words import KINDS, REASONS, Measure, duration, size, some_of
from dppfl.schemas.wire.reasons import DropReason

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
    if row.outcome != "committed":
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
        clients = f"{len(row.counted):,} of {counted(len(row.enrolled), 'client')}"
        yield f"Committed with {clients}." + (known and f" {measure.heading}: {known}.")
        yield f"Its model was {MODEL_CHECKS[row.model_check]}."
    elif row.skip_reason:
        yield f"Skipped: {row.skip_reason.words}. The model stayed as it was."
    else:
        yield "Sealed, then abandoned by the operator. The model stayed as it was."
    seconds, sent = duration(row.total_seconds), size(row.total_bytes)
    if row.missing_events:
        lacking = counted(row.missing_events, "event")
        yield f"It took {seconds} and at least {sent}. The log lacks {lacking} of this round."
    else:
        phases = ", ".join(f"{phase} {duration(each)}" for phase, each in row.seconds.items())
        yield f"It took {seconds} ({phases}) and {sent}."
    if row.capped:
        yield f"Weight capped at half the total: {some_of(row.capped)}."
    if row.lost_members:
        yield f"Members whose mask sums the commit lacks: {', '.join(row.lost_members)}."
    if row.recovered_sums:
        yield f"A stand-in holder published {counted(row.recovered_sums, 'mask sum')}."
    if row.unconfirmed_sums:
        yield f"Unconfirmed, with one signer only: {counted(row.unconfirmed_sums, 'mask sum')}."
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
