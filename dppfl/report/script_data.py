"""What the page's script draws the grid from, and the views of one round and of one client."""

from collections.abc import Iterator, Sequence
from typing import Any

from dppfl.audit.audited_round import MODEL_CHECKS
from dppfl.report import round_words
from dppfl.report.rounds import RoundRow
from dppfl.report.words import Measure, duration, plural, size, some_of
from dppfl.schemas.wire.reasons import DropReason
from dppfl.schemas.wire.rules import Rules

# The kinds of cell in the grid. Each is also the name of a colour in the style sheet.
KINDS = {
    "uncommitted": "round not committed",
    "counted": "counted",
    "regrouped": "counted after regrouping",
    "waiting": "sat out for another",
    "excluded": "left out",
    "dropped": "dropped out",
    "declined": "declined",
    "refused": "rejected",
}

# Each reason's kind and meaning.
REASONS = {
    DropReason.ORPHANED: ("waiting", "A mate broke its group, and it got no other."),
    DropReason.COHORT_INCOMPLETE: (
        "waiting",
        "Its cohort lacked others, and could not be counted without them.",
    ),
    DropReason.UNCHECKED: ("waiting", "The committee did not answer for its group's proofs."),
    DropReason.BENCHED: ("excluded", "It had cheated or kept breaking groups, and rests a while."),
    DropReason.OUTLIER: ("excluded", "Its update was far longer than the median, or out of range."),
    DropReason.LONE_CHANGE: ("excluded", "It changed a part of the model that too few others did."),
    DropReason.NO_CHANGE: ("excluded", "It left a part of the model as it was, and so hid nobody."),
    DropReason.REVOKED: ("excluded", "The operator revoked it."),
    DropReason.ABSENT: ("dropped", "It was silent, and announced no update."),
    DropReason.TOO_SLOW: ("dropped", "It was alive, but missed the phase's deadline."),
    DropReason.LEFT_BEFORE_GROUPING: ("dropped", "It announced an update, then fell silent."),
    DropReason.LEFT_BEFORE_UPLOAD: ("dropped", "It was grouped, then fell silent."),
    DropReason.LEFT_BEFORE_REGROUPING: ("dropped", "Its group broke, and it had fallen silent."),
    DropReason.LEFT_BEFORE_PROOF: ("dropped", "It uploaded, then fell silent during the proofs."),
    DropReason.NO_PROOF: ("dropped", "It was alive, but sent no proof of its update's length."),
    DropReason.NO_ROUND_KEY: ("dropped", "Its group's masks were wrong, and it sent no round key."),
    DropReason.TASK_ERROR: ("declined", "Its training raised an error. Its own log says which."),
    DropReason.WRONG_TENSORS: ("declined", "Its update had other names, shapes or types."),
    DropReason.NOT_FINITE: ("declined", "Its update held NaN or infinity."),
    DropReason.OUT_OF_RANGE: ("declined", "Its update was outside the allowed range."),
    DropReason.BUDGET_SPENT: ("declined", "Another update would have passed its privacy budget."),
    DropReason.BAD_ENVELOPE: ("refused", "A member could not open its seeds."),
    DropReason.BAD_COMMITMENT: ("refused", "Its seeds did not match its commitment."),
    DropReason.TOO_MANY_ANNOUNCEMENTS: ("refused", "It announced too often in one round."),
    DropReason.BAD_UPLOAD: ("refused", "Its upload did not match its signed header."),
    DropReason.BAD_PROOF: ("refused", "It is named as a cheat: its proof of length does not hold."),
    DropReason.WRONG_MASK: ("refused", "It is named as a cheat: its upload is not what it proved."),
    DropReason.UNCONFIRMED_FAILURE: (
        "refused",
        "Its proof or mask failed on one member's word, which names nobody.",
    ),
    DropReason.COHORT_REJECTED: ("refused", "Its cohort's sum hurt the hold-out score."),
}

_WAITS_SHOWN = 20

# What a cell of the grid can say.
_ABSENT_FROM_ROSTER = "not enrolled yet, or revoked"
_OUTCOMES = (_ABSENT_FROM_ROSTER, "uncommitted", "counted", "regrouped", *REASONS)
_LETTERS = {outcome: chr(ord("A") + index) for index, outcome in enumerate(_OUTCOMES)}


def script_data(
    rows: Sequence[RoundRow], names: list[str], measure: Measure, rules: Rules
) -> dict[str, Any]:
    places = {name: place for place, name in enumerate(names)}
    return {
        "names": names,
        "outcomes": [_described(outcome) for outcome in _OUTCOMES],
        "rounds": [
            {
                "number": row.round,
                "facts": [*_facts(row, measure), *_safeguards(row, rules)],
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
        yield f"Skipped: {row.cause}. The model stayed as it was."
    elif row.failure:
        why = round_words.FAILURES[row.failure]
        yield f"Its seal failed: {why}. The model stayed as it was, and proofs were on from then."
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


def _safeguards(row: RoundRow, rules: Rules) -> Iterator[str]:
    if width := row.bytes_a_parameter:
        yield f"Uploads took {width} bytes a parameter, in the {row.field_bits}-bit field."
    if row.proof_check:
        yield f"Its proofs of length were {round_words.PROOF_CHECKS[row.proof_check]}."
    for line in (*round_words.cheats(row), *round_words.lengths(row, rules)):
        yield f"{line[0].upper()}{line[1:]}."
    # These may begin with a name, which keeps its case.
    yield from (f"{line}." for line in round_words.sat_out(row, rules, _WAITS_SHOWN))
    for split in row.splits[:_WAITS_SHOWN]:
        yield f"Its seal split a cohort: {some_of(split.rest)} went into one of their own."
