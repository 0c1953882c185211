"""The report's page: one file that needs no network."""

import base64
import hashlib
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2

from dppfl.audit import report_charts as charts
from dppfl.audit.presenting import counted
from dppfl.audit.report_rounds import RoundRow, RunHistory, Spread
from dppfl.audit.report_words import KINDS, REASONS, Measure, duration, size, some_of
from dppfl.audit.rounds import PHASES
from dppfl.audit.verdict import Verdict
from dppfl.protocol.state import State
from dppfl.schemas.primitives import Role
from dppfl.schemas.reasons import DropReason
from dppfl.schemas.topics import Topic

# Past either limit, the grid and the table of rounds show the latest. Charts and totals cover all.
MOST_ROUNDS_IN_DETAIL = 2_000
MOST_CELLS = 2_000_000
MOST_NAMED_ROWS = 40

_TRAFFIC = {
    Topic.UPLOAD: "uploads",
    Topic.RECOVER: "mask sums",
    Topic.COMMIT: "models",
    Topic.LEDGER: "ledger",
}
_OTHER_TRAFFIC = "other events"

# What a cell of the grid can say.
_ABSENT_FROM_ROSTER = "not enrolled yet, or revoked"
_OUTCOMES = (_ABSENT_FROM_ROSTER, "uncommitted", "counted", "regrouped", *REASONS)
_LETTERS = {outcome: chr(ord("A") + index) for index, outcome in enumerate(_OUTCOMES)}


def as_page(title: str, history: RunHistory, verdict: Verdict) -> str:
    package = files("dppfl.audit")
    page, style, script = (
        (package / f"report.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    templates = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(counted=counted, duration=duration, size=size, some_of=some_of)
    return templates.from_string(page).render(
        title=title,
        written=datetime.now(UTC),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        verdict=verdict,
        run=verdict.chain and _RunView(verdict.chain.state, history),
        kinds=KINDS,
        reasons=REASONS,
    )


class _RunView:
    """What the template shows of a run."""

    def __init__(self, state: State, history: RunHistory) -> None:
        self.state, self.rows, self.totals = state, history.rows, history.clients
        parties = state.roster.parties
        self.names = [name for name, party in parties.items() if party.role is Role.CLIENT]
        self.names.sort(key=lambda name: parties[name].index)
        self.committed = [row for row in self.rows if row.outcome == "committed"]
        self.detailed = self.rows[-min(MOST_ROUNDS_IN_DETAIL, MOST_CELLS // len(self.names)) :]
        self._scores = {
            "validation": [row.validation_score for row in self.rows],
            "test": [row.test_score for row in self.rows],
        }
        known = (score for each in self._scores.values() for score in each if score is not None)
        self.measure = Measure.of(state.charter.metadata, known)
        self.seconds = {p: [row.seconds.get(p, 0.0) for row in self.rows] for p in PHASES}
        self.traffic = {n: [row.bytes[t] for row in self.rows] for t, n in _TRAFFIC.items()}
        self.traffic[_OTHER_TRAFFIC] = [
            row.total_bytes - sum(row.bytes[topic] for topic in _TRAFFIC) for row in self.rows
        ]

    def figures(self) -> Iterator[tuple[str, str]]:
        standing = self.state.standing
        yield "Rounds committed", f"{standing.committed:,} of {standing.rounds:,}"
        for last in self.committed[-1:]:
            if last.test_score is not None:
                yield f"{self.measure.name}, test", self.measure.value(last.test_score)
            elif last.validation_score is not None:
                yield f"{self.measure.name}, validation", self.measure.value(last.validation_score)
            mean = statistics.fmean(len(row.counted) for row in self.committed)
            yield "Counted a round", f"{round(mean, 1):,g} of {len(self.names):,}"
        if standing.privacy_spent:
            yield "Highest ε spent", f"{max(standing.privacy_spent.values())[0]:.3g}"
        if self.rows:
            yield "Time", duration(sum(row.total_seconds for row in self.rows))
            yield "Sent", size(sum(row.total_bytes for row in self.rows))

    def score_chart(self) -> charts.Chart | None:
        return charts.lines(self._scores, self.measure.tick)

    def time_chart(self) -> charts.Chart | None:
        return charts.bars(self.seconds, lambda seconds: f"{seconds:g} s")

    def traffic_chart(self) -> charts.Chart | None:
        return charts.bars(self.traffic, lambda sent: size(sent).replace(".0 ", " "))

    def reputation_chart(self) -> charts.Chart | None:
        if not self.state.standing.reputations:
            return None
        return _spread_chart([row.reputation for row in self.rows])

    def privacy_chart(self) -> charts.Chart | None:
        return _spread_chart([row.epsilon for row in self.rows])

    def reasons(self) -> list[tuple[DropReason, int, list[str]]]:
        """Each reason, how often it was given, and to whom, the most frequent first."""
        given = {
            reason: Counter({name: each.dropped[reason] for name, each in self.totals.items()})
            for reason in REASONS
        }
        found = [
            (reason, times.total(), self._most_often(times))
            for reason, times in given.items()
            if times.total()
        ]
        return sorted(found, key=lambda each: -each[1])

    def _most_often(self, times: Mapping[str, int]) -> list[str]:
        return sorted((name for name in self.names if times[name]), key=lambda name: -times[name])

    def cohort_verdicts(self) -> Counter[tuple[int, str]]:
        return Counter((each.cohort, each.verdict) for row in self.rows for each in row.cohorts)

    def grid_rounds(self) -> list[charts.Tick]:
        return charts.round_ticks(self.detailed[0].round, self.detailed[-1].round)

    def grid_names(self) -> list[charts.Tick]:
        clients = len(self.names)
        step = 1 if clients <= MOST_NAMED_ROWS else -(-clients // 10)
        return [(100 * (i + 0.5) / clients, self.names[i]) for i in range(0, clients, step)]

    def grid_kinds(self) -> list[str]:
        seen = {REASONS[reason][0] for row in self.detailed for reason in row.dropped.values()}
        for row in self.detailed:
            if len(row.dropped) < len(row.enrolled):
                seen.add("counted" if row.outcome == "committed" else "uncommitted")
            if row.regrouped.intersection(row.counted):
                seen.add("regrouped")
        return [kind for kind in KINDS if kind in seen]

    def script_data(self) -> dict[str, Any]:
        places = {name: place for place, name in enumerate(self.names)}
        return {
            "names": self.names,
            "outcomes": [_described(outcome) for outcome in _OUTCOMES],
            "rounds": [
                {
                    "number": row.round,
                    "facts": list(self._facts(row)),
                    "cells": self._cells(row),
                    "waves": [[[places[n] for n in group] for group in w] for w in row.groups],
                    "model": row.model,
                }
                for row in self.detailed
            ],
        }

    def _cells(self, row: RoundRow) -> str:
        cells = dict.fromkeys(self.names, _LETTERS[_ABSENT_FROM_ROSTER])
        if row.outcome != "committed":
            cells.update(dict.fromkeys(row.enrolled, _LETTERS["uncommitted"]))
        cells.update(dict.fromkeys(row.counted, _LETTERS["counted"]))
        cells.update(dict.fromkeys(row.regrouped.intersection(row.counted), _LETTERS["regrouped"]))
        cells.update((name, _LETTERS[reason]) for name, reason in row.dropped.items())
        return "".join(cells[name] for name in self.names)

    def _facts(self, row: RoundRow) -> Iterator[str]:
        score = self.measure.value
        if row.outcome == "committed":
            scores = (("validation", row.validation_score), ("test", row.test_score))
            known = ", ".join(f"{on} {score(value)}" for on, value in scores if value is not None)
            clients = f"{len(row.counted):,} of {counted(len(row.enrolled), 'client')}"
            yield f"Committed with {clients}." + (known and f" {self.measure.name}: {known}.")
        elif row.skip_reason:
            yield f"Skipped: {row.skip_reason.words}. The model stayed as it was."
        else:
            yield "Sealed, then abandoned by the operator. The model stayed as it was."
        phases = ", ".join(f"{phase} {duration(each)}" for phase, each in row.seconds.items())
        yield f"It took {duration(row.total_seconds)} ({phases}) and {size(row.total_bytes)}."
        if row.capped:
            yield f"Weight capped at half the total: {some_of(row.capped)}."
        if row.lost_members:
            yield f"Committee members that did not answer: {', '.join(row.lost_members)}."
        if row.recovered_sums:
            yield f"A stand-in holder published {counted(row.recovered_sums, 'mask sum')}."
        if row.unconfirmed_sums:
            yield f"Unconfirmed, with one signer only: {counted(row.unconfirmed_sums, 'mask sum')}."
        if row.cohorts:
            yield f"The old model's hold-out score was {score(row.holdout_score)}."
        for verdict in ("rejected", "accepted"):
            told = [
                f"{each.cohort} ({score(each.score_alone)} alone"
                + (")" if each.score_joined is None else f", {score(each.score_joined)} joined)")
                for each in row.cohorts
                if each.verdict == verdict
            ]
            if told:
                yield f"Cohorts {verdict}: {some_of(told)}."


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


def _spread_chart(spreads: Sequence[Spread | None]) -> charts.Chart | None:
    series = {
        name: [getattr(spread, name) if spread else None for spread in spreads]
        for name in ("highest", "median", "lowest")
    }
    if series["highest"] == series["lowest"]:
        series = {"every client": series["highest"]}
    return charts.lines(series, "{:g}".format)
