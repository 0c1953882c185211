"""The table of rounds, as CSV and as JSON."""

import csv
import io
import re
from collections.abc import Callable
from operator import attrgetter

import msgspec

from dppfl.audit.verdict import Verdict
from dppfl.report.rounds import RoundRow, RunHistory
from dppfl.report.verdict_text import opening_lines
from dppfl.report.words import Measure
from dppfl.schemas import formats
from dppfl.schemas.wire.phases import PHASES
from dppfl.schemas.wire.topics import LOGGED_TOPICS

TABLE_FORMAT = "dppfl report"
_FIRST_KEYS = dict.fromkeys(("round", "outcome", "skip_reason", "began"))  # Of a round in JSON.

Column = Callable[[RoundRow], object]


def _plain(*names: str) -> dict[str, Column]:
    return {name: attrgetter(name) for name in names}


def _part(name: str, key: str) -> Column:
    return lambda row: getattr(row, name).get(key)


def _cohorts(verdict: str) -> Column:
    return lambda row: sum(c.verdict == verdict for c in row.cohorts) if row.cohorts else None


# A spreadsheet must take names for text. None can begin a formula (`NAME_PATTERN`), and none stands
# alone in a cell, where "007" would become a number and "MAR-1" a date.
_COLUMNS: dict[str, Column] = {
    **_plain("round", "outcome", "skip_reason"),
    "began": lambda row: row.began.isoformat(timespec="milliseconds"),
    **_plain("validation_score", "test_score"),
    "enrolled": lambda row: len(row.enrolled),
    "counted": lambda row: len(row.counted),
    "dropped": lambda row: len(row.dropped),
    "groups": lambda row: len(row.groups[0]) if row.groups else 0,
    "regrouped": lambda row: len(row.regrouped),
    **_plain("recovered_sums", "unconfirmed_sums"),
    "cohorts_accepted": _cohorts("accepted"),
    "cohorts_rejected": _cohorts("rejected"),
    "median_reputation": lambda row: row.reputation and row.reputation.median,
    "highest_epsilon": lambda row: row.epsilon and row.epsilon.highest,
    "seconds": attrgetter("total_seconds"),
    **{f"seconds_{phase.name}": _part("seconds", phase.name) for phase in PHASES},
    "bytes": attrgetter("total_bytes"),
    **{f"bytes_{topic}": _part("bytes", topic) for topic in LOGGED_TOPICS},
    **_plain("model", "model_check"),
    "counted_clients": lambda row: " | ".join(row.counted),
    "dropped_clients": lambda row: " | ".join(f"{n} ({why})" for n, why in row.dropped.items()),
    **_plain("missing_events", "failure", "field_bits", "proved", "proof_check"),
    "sat_out": lambda row: len(row.sat_out),
    "splits": lambda row: len(row.splits),
    "shortened": lambda row: len(row.shortened),
    "long_clients": lambda row: " | ".join(f"{n} ({ratio:.3g})" for n, ratio in row.long.items()),
}

# Where a spreadsheet would begin a formula. Some split a line at semicolons.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+@-])')


def _score_name(verdict: Verdict) -> str | None:
    return Measure.of(verdict.chain.state.charter).name if verdict.chain else None


def as_csv(history: RunHistory, verdict: Verdict) -> str:
    """Each row repeats the score's name and the verdict, since a CSV has no other place."""
    name = _FORMULA.sub(r"\1'", _score_name(verdict) or "")
    of_the_run = {"score_name": name, "audit": verdict.outcome}
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_COLUMNS, *of_the_run])
    for row in history.rows:
        writer.writerow([*(column(row) for column in _COLUMNS.values()), *of_the_run.values()])
    return text.getvalue()


def as_json(history: RunHistory, verdict: Verdict) -> str:
    state = verdict.chain.state if verdict.chain else None
    table = {
        "format": TABLE_FORMAT,
        "version": formats.REPORT_TABLE,
        "federation": state and state.charter.federation.hex(),
        "audit": verdict.outcome,
        "summary": " ".join(opening_lines(verdict)),
        "ending": verdict.ending,
        "score_name": _score_name(verdict),
        "model_round": state.standing.result.round if state and not verdict.failure else None,
        "crowd": state and state.partition.crowd,
        "cohorts": state.roster.cohorts if state else (),
        "exposed": verdict.exposed,
        "rounds": [_FIRST_KEYS | msgspec.structs.asdict(row) for row in history.rows],
    }
    return msgspec.json.encode(table).decode() + "\n"
