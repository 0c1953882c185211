"""What a soak found, summed over its runs, as a table or as JSON."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import RoundRecord
from dppfl.protocol.secure_sum.field import COMPACT
from dppfl.schemas import formats
from dppfl.schemas.wire.phases import STAGE_KEYS, STAGES

_TIMED = (*STAGE_KEYS, "round")


@dataclass(frozen=True)
class Failure:
    seed: int
    invariant: str
    detail: str
    timeline: tuple[str, ...] = ()  # Its last lines.


@dataclass
class Report:
    seeds: int = 0
    failures: list[Failure] = field(default_factory=list)
    stalls: list[str] = field(default_factory=list)  # Rounds that ended only once faults stopped.
    totals: Counter[str] = field(default_factory=Counter)
    skips: Counter[str] = field(default_factory=Counter)
    drops: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    checks: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    # For each phase, how often it took each time. Three digits keep this small on any run.
    seconds: Counter[tuple[str, float]] = field(default_factory=Counter)

    def add(self, other: "Report") -> None:
        for each in fields(self):
            total = getattr(self, each.name)
            total += getattr(other, each.name)
            setattr(self, each.name, total)

    def count_round(
        self, record: RoundRecord, clients: Collection[str], online: Collection[str], quorum: int
    ) -> None:
        totals = self.totals
        totals[record.outcome] += 1
        totals["proved"] += record.proved
        totals["failed_seals"] += record.failure is not None
        totals["narrow"] += bool(record.fit and record.fit.field_bits == COMPACT.bits)
        totals["regroupings"] += max(0, len(record.waves) - 1)
        totals["recoveries"] += record.recovered_sums
        totals["unconfirmed_sums"] += record.unconfirmed_sums
        totals["enrolled"] += len(clients)
        totals["counted"] += len(record.counted)
        if len(online) >= quorum:
            totals["online"] += len(online)
            totals["online_counted"] += len(set(online).intersection(record.counted))
        self.drops.update(map(str, record.dropped.values()))
        if record.skip_reason:
            self.skips[str(record.skip_reason)] += 1

    def time_phase(self, phase: str, seconds: float) -> None:
        self.seconds[phase, float(f"{seconds:.3g}")] += 1

    def as_json(self) -> dict[str, Any]:
        totals = self.totals
        return {
            "format": formats.SOAK_REPORT,
            "passed": not self.failures,
            "seeds": self.seeds,
            "failures": [asdict(failure) for failure in self.failures],
            "rounds_committed": totals["committed"],
            "rounds_skipped": totals["skipped"],
            "rounds_abandoned": totals["abandoned"],
            "failed_seals": totals["failed_seals"],
            "rounds_with_proofs": totals["proved"],
            "rounds_in_the_narrow_field": totals["narrow"],
            "stalls": self.stalls,
            "share_counted": _share(totals["counted"], totals["enrolled"]),
            "share_of_online_counted": _share(totals["online_counted"], totals["online"]),
            "regroupings": totals["regroupings"],
            "recoveries": totals["recoveries"],
            "unconfirmed_sums": totals["unconfirmed_sums"],
            "phase_seconds": {phase: self._percentiles(phase) for phase in _TIMED},
            "skip_reasons": _largest_first(self.skips),
            "drop_reasons": _largest_first(self.drops),
            "faults": _largest_first(self.faults),
            "reordered_deliveries": totals["reordered"],
            "checks": _largest_first(self.checks),
            "refused_events": _largest_first(self.refused),
        }

    def as_table(self) -> Group:
        found = self.as_json()
        summary = {
            "Rounds committed": found["rounds_committed"],
            "Rounds skipped": found["rounds_skipped"],
            "Rounds abandoned": found["rounds_abandoned"],
            "Failed seals that turned proofs on": found["failed_seals"],
            "Rounds with proofs": found["rounds_with_proofs"],
            "Rounds fitted to the 31-bit field": found["rounds_in_the_narrow_field"],
            "Rounds stalled until faults stopped": len(self.stalls),
            "Clients counted, of all": found["share_counted"],
            "Clients counted, of those online": found["share_of_online_counted"],
            "Regroupings": found["regroupings"],
            "Recoveries (sums from a stand-in)": found["recoveries"],
            "Unconfirmed sums": found["unconfirmed_sums"],
        }
        timed = [
            (phase, *("-" if s is None else f"{s:,g}" for s in times.values()))
            for phase, times in found["phase_seconds"].items()
        ]
        tables = [
            _table(("Outcome", ""), ((name, _shown(value)) for name, value in summary.items())),
            _table(("Seconds per phase", "p50", "p99"), timed),
        ]
        for title, key in (
            ("Why rounds were skipped", "skip_reasons"),
            ("Why clients were left out", "drop_reasons"),
            ("Faults injected", "faults"),
        ):
            if counts := found[key]:
                rows = ((name.replace("_", " "), _shown(n)) for name, n in counts.items())
                tables.append(_table((title, ""), rows))
        return Group(*(part for table in tables for part in (table, Text())))

    def _percentiles(self, phase: str) -> dict[str, float | None]:
        times = sorted(
            Counter({s: n for (p, s), n in self.seconds.items() if p == phase}).elements()
        )
        return {
            f"p{rank}": times[math.ceil(rank * len(times) / 100) - 1] if times else None
            for rank in (50, 99)
        }


class RoundWatch:
    """Fills a report from the ledger's states, as they come."""

    def __init__(self, report: Report, state: State, seconds: float) -> None:
        self.offline: set[str] = set()  # The caller adds whoever is away in the current round.
        self._report, self._state = report, state
        self._round_began = self._phase_began = seconds

    def note(self, state: State, seconds: float) -> None:
        before, self._state = self._state, state
        closed, phase = state.round.number != before.round.number, STAGES[before.round.stage].key
        if before.standing.ending:  # No round is under way.
            self._round_began = self._phase_began = seconds
        elif closed or STAGES[state.round.stage].key != phase:
            self._report.time_phase(phase, seconds - self._phase_began)
            self._phase_began = seconds
        if closed and state.record:
            self._report.time_phase("round", seconds - self._round_began)
            online = set(before.clients) - self.offline
            self._report.count_round(state.record, before.clients, online, before.quorum)
            self._round_began, self.offline = seconds, set()


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _largest_first(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.1%}"


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(headings[0], min_width=36)
    for heading in headings[1:]:
        table.add_column(heading, justify="right", min_width=9)
    for row in rows:
        table.add_row(*map(Text, row))
    return table
