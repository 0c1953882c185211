"""A verdict and a round's timeline, as text and as JSON."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from dppfl.audit.rounds import RoundReport
from dppfl.audit.verdict import Outcome, RoundSet, Verdict

VERDICT_FORMAT = 1
MOST_LINES_A_SECTION = 20


def printable(text: str) -> str:
    """A log's text must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def headline(verdict: Verdict) -> str:
    if verdict.failure:
        return f"FAIL: {verdict.failure}"
    proved = f"{counted(len(verdict.recomputed), 'model')} recomputed bit for bit"
    if rounds := verdict.digests_only:
        proved += f"; {rounds} rest{'s' * (len(rounds) == 1)} on digests alone"
    if verdict.outcome is Outcome.PASS:
        return f"PASS: {proved}."
    return f"INCOMPLETE: nothing is wrong as far as the log goes, with {proved}."


def missing_lines(verdict: Verdict) -> list[str]:
    unfinished = f"The end of the run: {verdict.unfinished}. It is going, stopped or cut short."
    return [unfinished] * bool(verdict.unfinished) + [str(gap) for gap in verdict.missing]


def verdict_lines(verdict: Verdict) -> Iterator[str]:
    yield headline(verdict)
    if chain := verdict.chain:
        standing, tally = chain.state.standing, verdict.events
        refused = sum(reasons.total() for reasons in tally.refused.values())
        rounds = [f"{standing.committed} of {standing.rounds} committed"]
        rounds += [f"{verdict.skipped} skipped"] * bool(verdict.skipped)
        rounds += [f"ended: {standing.ending.words}"] if standing.ending else []
        yield ""
        yield f"Federation  {chain.state.charter.federation.hex()}"
        yield f"Ledger      {chain.height:,} sound entries, head {chain.head.hex()[:16]}"
        yield f"Rounds      {'; '.join(rounds)}"
        yield f"Model       {standing.model.digest.hex()}"
        yield (
            f"Events      {tally.named:,} named by the ledger, {tally.unnamed:,} others,"
            f" {tally.duplicates:,} repeated, {refused:,} refused;"
            f" {counted(verdict.spare_vectors, 'unused vector')}"
        )
    if not verdict.failure:
        unlisted = verdict.missing_count - len(verdict.missing)
        yield from _section("Missing", missing_lines(verdict), unlisted)
    yield from _section(
        "Tampering, which was left out of the sums",
        (
            f"{party}: {fault.replace('_', ' ')} in {rounds}"
            for party, faults in verdict.misbehaviour.items()
            for fault, rounds in faults.items()
        ),
    )
    yield from _section(
        "Refused events, by the sender that they claim",
        (
            f"{sender}: " + ", ".join(f"{n:,} {r.replace('_', ' ')}" for r, n in reasons.items())
            for sender, reasons in verdict.events.refused.items()
        ),
    )
    gated_out = (f"{name}: {rounds}" for name, rounds in verdict.gated_out.items())
    yield from _section("Clients whose cohort's sum scored too badly to count", gated_out)
    abandoned = [f"{verdict.abandoned}, by the operator"] * bool(verdict.abandoned)
    yield from _section("Abandoned seals", abandoned)
    yield from _section("Unconfirmed mask sums", map(str, verdict.unconfirmed_sums))
    if not verdict.failure:
        yield from _section("Also checked", verdict.checked)
        yield from _section("Taken on trust", verdict.trusted)
        yield from _section("Not checked", verdict.unchecked)


def _section(title: str, lines: Iterable[str], unlisted: int = 0) -> Iterator[str]:
    if listed := list(lines):
        yield ""
        yield title
        yield from (f"  {line}" for line in listed[:MOST_LINES_A_SECTION])
        if more := len(listed[MOST_LINES_A_SECTION:]) + unlisted:
            yield f"  … and {more:,} more (see --json)"


def verdict_json(verdict: Verdict) -> dict[str, Any]:
    chain = verdict.chain
    standing = chain.state.standing if chain else None
    return {
        "format": VERDICT_FORMAT,
        "verdict": verdict.outcome,
        "summary": headline(verdict),
        "failure": verdict.failure and asdict(verdict.failure),
        "unfinished": verdict.unfinished,
        "missing": [asdict(gap) for gap in verdict.missing],
        "missing_count": verdict.missing_count,
        "federation": chain and chain.state.charter.federation.hex(),
        "ledger_entries": chain.height if chain else 0,
        "ledger_head": chain and chain.head.hex(),
        "model_digest": standing and standing.model.digest.hex(),
        "ending": standing and standing.ending,
        "rounds_committed": standing.committed if standing else 0,
        "rounds_recomputed": verdict.recomputed.numbers(),
        "rounds_on_digests_alone": verdict.digests_only.numbers(),
        "rounds_skipped": verdict.skipped.numbers(),
        "abandoned_seals": verdict.abandoned.numbers(),
        "unconfirmed_sums": [asdict(each) for each in verdict.unconfirmed_sums],
        "misbehaviour": {
            party: {fault: rounds.numbers() for fault, rounds in faults.items()}
            for party, faults in verdict.misbehaviour.items()
        },
        "cohort_rejected": {name: rounds.numbers() for name, rounds in verdict.gated_out.items()},
        "events": vars(verdict.events),
        "unused_vectors": verdict.spare_vectors,
        "checked": verdict.checked,
        "trusted": verdict.trusted,
        "unchecked": verdict.unchecked,
    }


def round_json(report: RoundReport) -> dict[str, Any]:
    record = report.record
    return {
        "number": report.number,
        "outcome": record.outcome if record else "open" if report.number else "genesis",
        "model_check": report.model_check,
        "counted": record.counted if record else (),
        "left_out": (record or report.round).dropped,
        "groups_by_wave": (record or report.round).waves,
        "phase_seconds": report.phase_seconds,
        "timeline": [moment._asdict() for moment in report.timeline],
    }


def round_lines(report: RoundReport) -> Iterator[str]:
    told = round_json(report)
    yield f"Round {report.number}: {told['outcome']}"
    width = max((len(moment.sender) for moment in report.timeline), default=0)
    for sent_ms, sender, kind, wave, standing, detail in report.timeline:
        mark = {"recorded": "*", "named": " ", "unnamed": "-"}[standing]
        # The first model is sent before its sender has read a clock.
        time = f"{(sent_ms - report.began_ms) / 1e3:+9.3f} s" if sent_ms else " " * 11
        event = f"{kind}, wave {wave}" if wave else kind
        yield f"  {time} {mark} {sender:{width}}  {event:18}  {detail}".rstrip()
    yield "  (* a decision on the ledger; - an event that no decision names; senders' own clocks)"
    if seconds := report.phase_seconds:
        yield "  Phases: " + ", ".join(f"{phase} {s:.3f} s" for phase, s in seconds.items())
    if told["counted"]:
        yield f"  Counted: {', '.join(told['counted'])}"
    for client, reason in told["left_out"].items():
        yield f"  Left out: {client} ({reason.words})"


class ClientHistory:
    """In which rounds one client was counted, and why not in the others."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counted = RoundSet()
        self.not_counted: dict[str, RoundSet] = {}

    def note(self, report: RoundReport) -> None:
        if (record := report.record) is None:
            return
        party = report.state.roster.parties.get(self.name)
        if self.name in record.counted:
            self.counted.add(record.number)
            return
        if self.name in record.dropped:
            reason: str = record.dropped[self.name]
        elif party is None or party.first_round > record.number:
            reason = "not_yet_enrolled"
        else:
            reason = "revoked" if party.revoked else f"round_{record.outcome}"
        self.not_counted.setdefault(reason, RoundSet()).add(record.number)

    def json(self) -> dict[str, Any]:
        others = {reason: rounds.numbers() for reason, rounds in self.not_counted.items()}
        return {"name": self.name, "counted": self.counted.numbers(), "not_counted": others}

    def lines(self) -> Iterator[str]:
        yield f"{self.name} was counted in {self.counted or 'no round'}"
        for reason, rounds in self.not_counted.items():
            yield f"  not in {rounds}: {reason.replace('_', ' ')}"
