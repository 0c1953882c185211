"""The table of rounds, as CSV and as JSON."""

import csv
import io
from collections.abc import Callable
from operator import attrgetter

import msgspec

from dppfl.audit.report_rounds import RoundRow, RunHistory
from dppfl.audit.rounds import PHASES
from dppfl.audit.verdict import Verdict
from dppfl.schemas.topics import LOGGED_TOPICS

TABLE_FORMAT = "dppfl report"
TABLE_VERSION = 1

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
    **{f"seconds_{phase}": _part("seconds", phase) for phase in PHASES},
    "bytes": attrgetter("total_bytes"),
    **{f"bytes_{topic}": _part("bytes", topic) for topic in LOGGED_TOPICS},
    **_plain("model", "model_check"),
    "counted_clients": lambda row: " | ".join(row.counted),
    "dropped_clients": lambda row: " | ".join(f"{n} ({why})" for n, why in row.dropped.items()),
}


def as_csv(history: RunHistory) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    writer.writerows([column(row) for column in _COLUMNS.values()] for row in history.rows)
    return text.getvalue()


def as_json(history: RunHistory, verdict: Verdict) -> str:
    table = {
        "format": TABLE_FORMAT,
        "version": TABLE_VERSION,
        "federation": verdict.chain and verdict.chain.state.charter.federation.hex(),
        "audit": verdict.outcome,
        "ending": verdict.chain and verdict.chain.state.standing.ending,
        "rounds": history.rows,
    }
    return msgspec.json.encode(table).decode() + "\n"
