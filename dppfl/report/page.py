"""The report's page: one file that needs no network."""

import base64
import hashlib
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2

from dppfl.audit.audited_round import MODEL_CHECKS
from dppfl.audit.verdict import RoundSet, Verdict
from dppfl.protocol.contract.state import State
from dppfl.report import charts, crowds, round_words, verdict_text
from dppfl.report.rounds import RunHistory, Spread
from dppfl.report.script_data import KINDS, REASONS, script_data
from dppfl.report.summary import RunSummary, all_clients
from dppfl.report.words import duration, medians, plural, size, some_of, table_schema
from dppfl.schemas.wire.phases import PHASES, PROVE
from dppfl.schemas.wire.primitives import Names
from dppfl.schemas.wire.reasons import DropReason
from dppfl.schemas.wire.topics import Topic

# Past either limit, the grid and the table of rounds show the latest. Charts and totals cover all.
MOST_ROUNDS_IN_DETAIL = 2_000
MOST_CELLS = 2_000_000
MOST_NAMED_ROWS = 40

_TRAFFIC = {
    Topic.UPLOAD: "uploads",
    Topic.PROOF: "proofs",
    Topic.RECOVER: "mask sums",
    Topic.COMMIT: "models",
    Topic.LEDGER: "ledger",
}
_OTHER_TRAFFIC = "other events"


class Figure(NamedTuple):
    name: str
    value: str
    note: str


def as_page(title: str, history: RunHistory, verdict: Verdict) -> str:
    package = files(__package__) / "templates"
    style, script = ((package / f"report.{end}").read_text("utf-8") for end in ("css", "js"))
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (package / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(
        basis=verdict_text.basis_of,
        duration=duration,
        medians=medians,
        plural=plural,
        refusals=verdict_text.refusals,
        size=size,
        some_of=some_of,
    )
    # Nothing is told of a run whose audit stopped before it had checked one round.
    chain = verdict.chain if history.rows or not verdict.stopped else None
    return templates.get_template("report.html").render(
        title=title,
        written=datetime.now(UTC),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        verdict=verdict,
        unproved_faults=verdict_text.unproved_faults(verdict),
        not_rechecked=verdict_text.other_rounds_unchecked(verdict),
        stands=verdict_text.where_it_stands(verdict),
        last_decision=history.last_decision,
        run=chain and _RunView(chain.state, history, verdict),
        kinds=KINDS,
        reasons=REASONS,
        model_checks=MODEL_CHECKS,
    )


class _RunView:
    """What the template shows of a run."""

    def __init__(self, state: State, history: RunHistory, verdict: Verdict) -> None:
        self._verdict = verdict
        self.state, self.rows, self.totals = state, history.rows, history.clients
        self.names = sorted(all_clients(state), key=lambda name: state.roster.parties[name].index)
        self.committed = [row for row in self.rows if row.committed]
        self.is_unmoved = bool(self.committed) and state.model_digest == history.initial_model
        self.detailed = self.rows[-min(MOST_ROUNDS_IN_DETAIL, MOST_CELLS // len(self.names)) :]
        self.summary = RunSummary.of(state, self.committed)
        self.measure, self.table_schema = self.summary.measure, table_schema(state.charter.metadata)
        # Empty if the rounds below are the whole run.
        self.scope = "" if verdict.ending or not self.rows else str(verdict.closed_rounds)
        self.lacking_events = RoundSet.of(row.round for row in self.rows if row.missing_events)
        self.recovered = RoundSet.of(row.round for row in self.rows if row.recovered_sums)
        self.seconds = {p.name: [row.seconds.get(p.name, 0.0) for row in self.rows] for p in PHASES}
        self.traffic = {n: [row.bytes[t] for row in self.rows] for t, n in _TRAFFIC.items()}
        self.traffic[_OTHER_TRAFFIC] = [
            row.total_bytes - sum(row.bytes[topic] for topic in _TRAFFIC) for row in self.rows
        ]
        self.proved = RoundSet.of(row.round for row in self.rows if row.proved)
        if not self.proved:
            del self.seconds[PROVE.name]
        if not any(self.traffic[_TRAFFIC[Topic.PROOF]]):
            del self.traffic[_TRAFFIC[Topic.PROOF]]
        self.promise, self.proofs = crowds.promise_of_the_crowd(state), round_words.proofs_in(state)
        self.why_it_stopped = (crowds.why_it_stopped(state) or "").replace("`", "")
        self.failed_seals = list(verdict_text.failed_seal_lines(verdict))
        self.long = [
            name for name in self.names if self.totals[name].long or self.totals[name].shortened
        ]

    def figures(self) -> Iterator[Figure]:
        standing, scope = self.state.standing, self.scope
        if self._verdict.stopped:
            yield Figure("Rounds checked", f"{len(self.rows):,}", "the audit stopped there")
        else:
            committed = f"{standing.committed:,} of {standing.rounds:,}"
            yield Figure("Rounds committed", committed, "in this log" if scope else "")
        if (result := self.summary.result) and result.headline_score is not None:
            on = "Validation" if result.test_score is None else "Test"
            score = self.measure.value(result.headline_score)
            note = f"round {result.round:,}, {verdict_text.model_role(self._verdict)}"
            yield Figure(f"{on} {self.measure.words}", score, note)
        if self.committed:
            counts = statistics.fmean(len(row.counted) for row in self.committed)
            enrolled = statistics.fmean(len(row.enrolled) for row in self.committed)
            share = f"{round(counts, 1):,g} of {round(enrolled, 1):,g}"
            yield Figure("Counted a round", share, scope)
        if standing.privacy_spent:  # In a run that is going, the open round has spent too.
            highest = f"{max(standing.privacy_spent.values())[0]:.3g}"
            when = scope if self._verdict.stopped else scope and "in this log"
            notes = (when, verdict_text.without_epsilon(self.state))
            yield Figure("Highest ε spent", highest, "; ".join(filter(None, notes)))
        if self.rows:
            yield Figure("Time", duration(sum(row.total_seconds for row in self.rows)), scope)
            sent = size(sum(row.total_bytes for row in self.rows))
            yield Figure("Sent, at least" if self.lacking_events else "Sent", sent, scope)

    def score_chart(self) -> charts.Chart | None:
        scores = {
            "validation": [row.validation_score for row in self.rows],
            "test": [row.test_score for row in self.rows],
        }
        known = (score for each in scores.values() for score in each if score is not None)
        return charts.lines(scores, self.measure.ticks(known))

    def time_chart(self) -> charts.Chart | None:
        return charts.bars(self.seconds, lambda seconds: f"{seconds:g} s")

    def traffic_chart(self) -> charts.Chart | None:
        return charts.bars(self.traffic, lambda sent: size(sent).replace(".0 ", " "))

    def reputation_chart(self) -> charts.Chart | None:
        if not self.state.standing.reputations:
            return None
        return _spread_chart([row.reputation for row in self.rows], "every client")

    def privacy_chart(self) -> charts.Chart | None:
        return _spread_chart([row.epsilon for row in self.rows], "each client that reported one")

    def reasons(self) -> list[tuple[DropReason, int, list[str]]]:
        """Each reason, how often it was given, and to whom, the most frequent first."""
        given: defaultdict[DropReason, Counter[str]] = defaultdict(Counter)
        for name in self.names:
            for reason, rounds in self.totals[name].dropped.items():
                given[reason][name] = len(rounds)
        found = [
            (reason, times.total(), [name for name, _ in times.most_common()])
            for reason, times in given.items()
        ]
        return sorted(found, key=lambda each: -each[1])

    def cohort_verdicts(self) -> Counter[tuple[int, str]]:
        return Counter((each.cohort, each.verdict) for row in self.rows for each in row.cohorts)

    def cohort_counts(self) -> list[tuple[int, Names, int]]:
        """Each of today's cohorts: its number, its clients, and the rounds that counted them."""
        return [
            (number, cohort, max(self.totals[name].counted for name in cohort))
            for number, cohort in enumerate(self.state.roster.cohorts, 1)
        ]

    def split_rounds(self) -> RoundSet:
        return RoundSet.of(row.round for row in self.rows if row.splits)

    def widths(self) -> dict[int, RoundSet]:
        """The rounds whose uploads took each number of bytes a parameter."""
        rounds: defaultdict[int, RoundSet] = defaultdict(RoundSet)
        for row in self.rows:
            if width := row.bytes_a_parameter:
                rounds[width].add(row.round)
        return dict(sorted(rounds.items()))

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
                seen.add("counted" if row.committed else "uncommitted")
            if row.regrouped.intersection(row.counted):
                seen.add("regrouped")
        return [kind for kind in KINDS if kind in seen]

    def script_data(self) -> dict[str, Any]:
        return script_data(self.detailed, self.names, self.measure, self.state.rules)


def _spread_chart(spreads: Sequence[Spread | None], if_alike: str) -> charts.Chart | None:
    series = {
        name: [getattr(spread, name) if spread else None for spread in spreads]
        for name in ("highest", "median", "lowest")
    }
    if series["highest"] == series["lowest"]:
        series = {if_alike: series["highest"]}
    return charts.lines(series, "{:g}".format)
