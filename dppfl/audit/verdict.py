"""What an audit concludes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from dppfl.protocol.contract.chain import Chain
from dppfl.schemas.wire.reasons import Ending

MOST_LISTED_GAPS = 100


class Outcome(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCOMPLETE = "incomplete"

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": 1, "incomplete": 3}[self]


@dataclass(frozen=True)
class Finding:
    """Something that is wrong or missing. `sender` is whose it is, not always who is to blame."""

    reason: str
    detail: str
    round: int | None = None
    event: str | None = None
    sender: str | None = None
    place: str | None = None

    def __str__(self) -> str:
        subject = " from ".join(filter(None, (self.event, self.sender)))
        where = (None if self.round is None else f"round {self.round}", subject, self.place)
        heading = ", ".join(filter(None, where))
        return f"{heading}: {self.detail}" if heading else self.detail


class FailedAuditError(Exception):
    """Ends a replay, which turns it into its verdict."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


@dataclass
class RoundSet:
    """Round numbers, added in order and kept as ranges."""

    ranges: list[list[int]] = field(default_factory=list)

    def add(self, number: int) -> None:
        if self.ranges and self.ranges[-1][1] >= number - 1:
            self.ranges[-1][1] = number
        else:
            self.ranges.append([number, number])

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "RoundSet":
        rounds = cls()
        for number in numbers:
            rounds.add(number)
        return rounds

    def numbers(self) -> list[int]:
        return [number for first, last in self.ranges for number in range(first, last + 1)]

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self.ranges)

    def __str__(self) -> str:
        return self.briefly(len(self.ranges))

    def briefly(self, most_ranges: int = 10) -> str:
        if not self.ranges:
            return "no round"
        shown, rest = self.ranges[:most_ranges], len(RoundSet(self.ranges[most_ranges:]))
        spans = (str(first) if first == last else f"{first}–{last}" for first, last in shown)
        more = f" and {rest:,} more" if rest else ""
        return f"round{'s' * (len(self) != 1)} {', '.join(spans)}{more}"


Faults = dict[str, dict[str, RoundSet]]  # By party and fault.


@dataclass
class Tally:
    """What became of the log's records."""

    named: int = 0  # The ledger's entries, and the events that its decisions name.
    unnamed: int = 0  # Authentic, but no decision rests on them: late, stale or merely advisory.
    duplicates: int = 0
    refused: dict[str, Counter[str]] = field(default_factory=dict)  # By claimed sender and reason.

    @property
    def refused_count(self) -> int:
        return sum(reasons.total() for reasons in self.refused.values())

    def refuse(self, sender: str, reason: str) -> None:
        self.refused.setdefault(sender, Counter())[reason] += 1


@dataclass
class Verdict:
    """It describes the rounds that were checked, and no others."""

    chain: Chain | None = None  # As far as it was checked. None without a sound genesis.
    checkpoint: bytes | None = None  # The committer's signed entry for the chain's head.
    failure: Finding | None = None
    stopped: bool = False  # The failure ended the replay, so later rounds were not looked at.
    reads_vectors: bool = True
    missing: list[Finding] = field(default_factory=list)
    missing_count: int = 0
    lacks_named: bool = False  # As opposed to a torn tail, or a file that is yet to be written.
    unfinished: str | None = None  # Where the run stands, if the ledger stops before its end.
    is_going: bool = False  # Unfinished, with no sign of a cut. It may have been interrupted.
    ledger_goes_on: bool = False  # Another copy of the ledger is longer than the log's.

    recomputed: RoundSet = field(default_factory=RoundSet)
    digests_only: RoundSet = field(default_factory=RoundSet)  # Pruned.
    lacking_vectors: RoundSet = field(default_factory=RoundSet)
    rechecked_proofs: RoundSet = field(default_factory=RoundSet)
    unchecked_proofs: RoundSet = field(default_factory=RoundSet)  # Uploads or evidence are gone.
    disputed_proofs: RoundSet = field(default_factory=RoundSet)  # Skipped: holders disagreed.
    # Seals that failed, whether the ledger then abandoned them or halted.
    rechecked_failures: RoundSet = field(default_factory=RoundSet)
    unchecked_failures: RoundSet = field(default_factory=RoundSet)
    skipped: RoundSet = field(default_factory=RoundSet)
    abandoned: RoundSet = field(default_factory=RoundSet)  # By the operator.
    failed_seals: RoundSet = field(default_factory=RoundSet)  # Abandoned by the ledger itself.
    unconfirmed_sums: list[Finding] = field(default_factory=list)
    misbehaviour: Faults = field(default_factory=dict)
    proved_cheats: Faults = field(default_factory=dict)  # Those of them that rechecked proofs show.
    cohort_rejected: dict[str, RoundSet] = field(default_factory=dict)  # By client.
    events: Tally = field(default_factory=Tally)
    unused_vectors: int = 0  # Stored, and named by no decision.

    checked: list[str] = field(default_factory=list)  # Beyond the replay itself.
    trusted: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        if self.failure:
            return Outcome.FAIL
        is_partial = self.missing or self.unfinished or not self.reads_vectors
        return Outcome.INCOMPLETE if is_partial else Outcome.PASS

    @property
    def closed_rounds(self) -> RoundSet:
        """Those that the audit followed to their end."""
        last = self.chain.state.round.number - 1 if self.chain else 0
        return RoundSet([[1, last]] if last else [])

    @property
    def ending(self) -> Ending | None:
        """An ended run can be extended, so only the ledger's last entry tells how it ended."""
        is_known = not (self.stopped or self.ledger_goes_on)
        return self.chain.state.standing.ending if self.chain and is_known else None

    @property
    def exposed(self) -> tuple[str, ...]:
        """All whom an order with `--alone` has singled out."""
        return self.chain.state.roster.exposed if self.chain else ()

    @property
    def is_whole_so_far(self) -> bool:
        """Whether all that the ledger names was there and sound, though the run may be going."""
        return self.reads_vectors and not (self.failure or self.lacks_named)

    def fail(self, finding: Finding) -> None:
        self.failure = self.failure or finding

    def blame(self, party: str, fault: str, round: int, *, proved: bool = False) -> None:
        for faults in (self.misbehaviour, self.proved_cheats) if proved else (self.misbehaviour,):
            faults.setdefault(party, {}).setdefault(fault, RoundSet()).add(round)

    def lack(self, finding: Finding) -> None:
        self.missing_count += 1
        if len(self.missing) < MOST_LISTED_GAPS:
            self.missing.append(finding)

    def lack_file(self, name: str) -> None:
        self.lack(Finding("missing_file", "the file is missing", place=name))

    def withdraw(self, reason: str) -> list[Finding]:
        """Takes back the gaps of one kind."""
        withdrawn = [gap for gap in self.missing if gap.reason == reason]
        self.missing = [gap for gap in self.missing if gap.reason != reason]
        self.missing_count -= len(withdrawn)
        return withdrawn


def printable(text: str) -> str:
    """A log's text must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
