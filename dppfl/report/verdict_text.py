"""A verdict and a round's timeline, as text and as JSON."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import msgspec

from dppfl.audit.audited_round import MODEL_CHECKS, AuditedRound
from dppfl.audit.verdict import Faults, Outcome, RoundSet, Verdict
from dppfl.protocol.contract.state import State
from dppfl.report import round_words
from dppfl.report.crowds import cohorts_in
from dppfl.report.summary import RoundSummary, all_clients
from dppfl.report.words import plural
from dppfl.schemas import formats
from dppfl.schemas.wire.reasons import DropReason

MOST_LINES_A_SECTION = 20


def refusals(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{times:,} {reason.replace('_', ' ')}" for reason, times in reasons.items())


def without_epsilon(state: State) -> str:
    """What must stand beside the highest ε, if it does not cover every client."""
    without = len(all_clients(state)) - len(state.standing.privacy_spent)
    return f"{plural(without, 'client')} reported no ε" if without else ""


def headline(verdict: Verdict) -> str:
    if verdict.failure:
        return f"FAIL: {verdict.failure}"
    if verdict.outcome is Outcome.PASS:
        return f"PASS: {models_checked(verdict)}."
    if verdict.missing:
        why = "nothing wrong was found, but something is missing"
    elif verdict.is_going:
        why = "the run has not ended, and nothing wrong was found so far"
    elif verdict.unfinished:
        why = "the log does not reach the run's end, and nothing wrong was found in it"
    else:
        why = "the signatures and decisions hold"
    return f"INCOMPLETE: {why}; {models_checked(verdict)}."


def models_checked(verdict: Verdict) -> str:
    if not verdict.reads_vectors:
        return "no vector was read, so no model was recomputed"
    if not (verdict.chain and verdict.chain.state.standing.committed):
        return "the log has no committed round, so no model was recomputed"
    done = len(verdict.recomputed)
    said = [f"{plural(done, 'model')} recomputed bit for bit" if done else "no model recomputed"]
    if pruned := verdict.digests_only:
        said.append(f"{pruned.briefly()} pruned, and not recomputed")
    if lacking := verdict.lacking_vectors:
        said.append(f"{lacking.briefly()} not recomputed, for lack of a vector")
    if others := other_rounds_unchecked(verdict):
        said.append(f"the proofs or the failed seal of {others.briefly()} not rechecked")
    return "; ".join(said)


def other_rounds_unchecked(verdict: Verdict) -> RoundSet:
    """Those that lack a check, beside the ones whose models were not recomputed."""
    unchecked = {*verdict.unchecked_proofs.numbers(), *verdict.unchecked_failures.numbers()}
    told = {*verdict.digests_only.numbers(), *verdict.lacking_vectors.numbers()}
    return RoundSet.of(sorted(unchecked - told))


def unproved_faults(verdict: Verdict) -> Faults:
    """Misbehaviour that no rechecked proof shows."""
    faults: Faults = {}
    for party, own in verdict.misbehaviour.items():
        for fault, rounds in own.items():
            proved = verdict.proved_cheats.get(party, {}).get(fault, RoundSet())
            if others := sorted({*rounds.numbers()} - {*proved.numbers()}):
                faults.setdefault(party, {})[fault] = RoundSet.of(others)
    return faults


def basis_of(fault: str) -> str:
    """What a fault rests on, if no rechecked proof shows it."""
    if fault in round_words.CHEATS:
        return "on the word of coordinator and committer"
    return "on the coordinator's word" if fault in set(DropReason) else "by its own signature"


def failed_seal_lines(verdict: Verdict) -> Iterator[str]:
    rechecked = verdict.rechecked_failures.numbers()
    for number in verdict.failed_seals.numbers():
        basis = "as the audit confirms" if number in rechecked else "as the committer says"
        yield f"round {number}: its sum failed, {basis}, and proofs were on from then"


def where_it_stands(verdict: Verdict) -> str | None:
    """For a log that does not reach the run's end."""
    if verdict.stopped or verdict.ending:
        return None
    if verdict.chain is None:
        return "The ledger has no entry."
    if verdict.is_going:
        course = "cannot go on by itself" if verdict.chain.state.round.halt else "is still going"
        return f"The run {course}, as far as this log tells: {verdict.unfinished}."
    last = verdict.unfinished or "the run had ended, but the ledger goes on"
    return f"The log stops short of the run's end. At its last entry, {last}."


def model_role(verdict: Verdict) -> str:
    """What `standing.result` is to the run, as far as the audit can tell."""
    is_best = verdict.chain and verdict.chain.state.standing.result_is_best
    if verdict.failure:
        return "the best of those checked" if is_best else "the last one checked"
    if verdict.ending:
        return "the best model" if is_best else "the final model"
    return "the best so far" if is_best else "the latest so far"


def opening_lines(verdict: Verdict) -> Iterator[str]:
    yield headline(verdict)
    if verdict.stopped:
        yield f"The audit stopped there, having checked {verdict.closed_rounds}."
    elif stands := where_it_stands(verdict):
        yield stands


def verdict_lines(verdict: Verdict) -> Iterator[str]:
    yield from opening_lines(verdict)
    if chain := verdict.chain:
        standing, tally = chain.state.standing, verdict.events
        scope = " before the audit stopped" if verdict.stopped else ""
        planned = "" if verdict.stopped else f" of {standing.rounds}"
        rounds = [f"{standing.committed}{planned} committed{scope}"]
        rounds += [f"{verdict.skipped} skipped"] * bool(verdict.skipped)
        rounds += [f"the seal of {verdict.failed_seals} failed"] * bool(verdict.failed_seals)
        rounds += [f"ended: {verdict.ending.words}"] if verdict.ending else []
        model = standing.result
        role = f"round {model.round}, {model_role(verdict)}" if model.round else "the initial one"
        yield ""
        yield f"Federation  {chain.state.charter.federation.hex()}"
        yield f"Ledger      {chain.height:,} sound entries{scope}, head {chain.head.hex()[:16]}"
        yield f"Rounds      {'; '.join(rounds)}"
        yield f"Model       {model.digest.hex()} ({role})"
        yield f"Cohorts     {cohorts_in(chain.state)}"
        if proofs := verdict.rechecked_proofs:
            yield f"Proofs      rechecked against the uploads in {proofs.briefly()}"
        yield (
            f"Events      {tally.named:,} named by the ledger, {tally.unnamed:,} others,"
            f" {tally.duplicates:,} repeated, {tally.refused_count:,} refused;"
            f" {plural(verdict.unused_vectors, 'unused vector')}{scope}"
        )
    unlisted = verdict.missing_count - len(verdict.missing)
    yield from _section("Missing", map(str, verdict.missing), unlisted)
    yield from _section(
        "Cheats, shown by proofs that this audit rechecked, and left out of the sums",
        (
            f"{party}: {fault.replace('_', ' ')} in {rounds}"
            for party, faults in verdict.proved_cheats.items()
            for fault, rounds in faults.items()
        ),
    )
    yield from _section(
        "Tampering, which was left out of the sums",
        (
            f"{party}: {fault.replace('_', ' ')} in {rounds}, {basis_of(fault)}"
            for party, faults in unproved_faults(verdict).items()
            for fault, rounds in faults.items()
        ),
    )
    yield from _section(
        "Refused events, by the sender that they claim",
        (f"{sender}: {refusals(reasons)}" for sender, reasons in verdict.events.refused.items()),
    )
    cohort_rejected = (f"{name}: {rounds}" for name, rounds in verdict.cohort_rejected.items())
    yield from _section("Clients whose cohort's sum scored too badly to count", cohort_rejected)
    abandoned = [f"{verdict.abandoned}, by the operator"] * bool(verdict.abandoned)
    yield from _section("Abandoned seals", abandoned)
    yield from _section("Failed seals, which changed no model", failed_seal_lines(verdict))
    exposed = [", ".join(verdict.exposed)] * bool(verdict.exposed)  # One line, so none is cut.
    yield from _section("Clients whom an order with --alone exposed", exposed)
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
        "format": formats.VERDICT,
        "verdict": verdict.outcome,
        "summary": headline(verdict),
        "failure": verdict.failure and asdict(verdict.failure),
        "checked_through_round": len(verdict.closed_rounds),
        "unfinished": verdict.unfinished,
        "missing": [asdict(gap) for gap in verdict.missing],
        "missing_count": verdict.missing_count,
        "federation": chain and chain.state.charter.federation.hex(),
        "ledger_entries": chain.height if chain else 0,
        "ledger_head": chain and chain.head.hex(),
        "model_digest": standing and standing.result.digest.hex(),
        "model_round": standing and standing.result.round,
        "ending": verdict.ending,
        "rounds_committed": standing.committed if standing else 0,
        "rounds_recomputed": verdict.recomputed.numbers(),
        "rounds_on_digests_alone": verdict.digests_only.numbers(),
        "rounds_lacking_vectors": verdict.lacking_vectors.numbers(),
        "rounds_skipped": verdict.skipped.numbers(),
        "abandoned_seals": verdict.abandoned.numbers(),
        "unconfirmed_sums": [asdict(each) for each in verdict.unconfirmed_sums],
        "failed_seals": verdict.failed_seals.numbers(),
        "failed_seals_rechecked": verdict.rechecked_failures.numbers(),
        "proofs_rechecked": verdict.rechecked_proofs.numbers(),
        "proofs_unchecked": verdict.unchecked_proofs.numbers(),
        "misbehaviour": _faults_json(verdict.misbehaviour),
        "proved_cheats": _faults_json(verdict.proved_cheats),
        "exposed": verdict.exposed,
        "cohort_rejected": {
            name: rounds.numbers() for name, rounds in verdict.cohort_rejected.items()
        },
        "events": vars(verdict.events),
        "unused_vectors": verdict.unused_vectors,
        "checked": verdict.checked,
        "trusted": verdict.trusted,
        "unchecked": verdict.unchecked,
    }


def _faults_json(faults: Faults) -> dict[str, dict[str, list[int]]]:
    return {
        party: {fault: rounds.numbers() for fault, rounds in own.items()}
        for party, own in faults.items()
    }


def round_json(audited: AuditedRound) -> dict[str, Any]:
    record = audited.record
    return {
        "number": audited.number,
        "outcome": record.outcome if record else "open" if audited.number else "genesis",
        "model_check": audited.model_check,
        "proof_check": audited.proof_check,
        "failure": record and record.failure,
        "waits": msgspec.to_builtins(record.waits) if record else [],
        "missing_events": audited.missing_events,
        "counted": record.counted if record else (),
        "left_out": (record or audited.round).dropped,
        "groups_by_wave": (record or audited.round).waves,
        "phase_seconds": audited.phase_seconds,
        "timeline": [timed._asdict() for timed in audited.timeline],
    }


def round_lines(audited: AuditedRound) -> Iterator[str]:
    told = round_json(audited)
    yield f"Round {audited.number}: {told['outcome']}"
    if audited.model_check:
        yield f"  Its model was {MODEL_CHECKS[audited.model_check]}."
    if audited.record and audited.record.failure:
        yield f"  Its seal failed: {round_words.FAILURES[audited.record.failure]}."
    if audited.proof_check:
        yield f"  Its proofs were {round_words.PROOF_CHECKS[audited.proof_check]}."
    if audited.missing_events:
        yield f"  The timeline and phases lack {plural(audited.missing_events, 'missing event')}."
    width = max((len(timed.sender) for timed in audited.timeline), default=0)
    for sent_ms, sender, kind, wave, standing, detail in audited.timeline:
        mark = {"recorded": "*", "named": " ", "unnamed": "-"}[standing]
        # The first model is sent before its sender has read a clock.
        time = f"{(sent_ms - audited.began_ms) / 1e3:+9.3f} s" if sent_ms else " " * 11
        event = f"{kind}, wave {wave}" if wave else kind
        yield f"  {time} {mark} {sender:{width}}  {event:18}  {detail}".rstrip()
    yield "  (* a decision on the ledger; - an event that no decision names; senders' own clocks)"
    if seconds := audited.phase_seconds:
        yield "  Phases: " + ", ".join(f"{phase} {s:.3f} s" for phase, s in seconds.items())
    if told["counted"]:
        yield f"  Counted: {', '.join(told['counted'])}"
    for client, reason in told["left_out"].items():
        yield f"  Left out: {client} ({reason.words})"
    if audited.record:
        summary, rules = RoundSummary.of(audited.record, audited.state), audited.state.rules
        for line in (
            *round_words.sat_out(summary, rules, MOST_LINES_A_SECTION),
            *round_words.lengths(summary, rules),
        ):
            yield f"  {line}"


class ClientHistory:
    """In which rounds one client was counted, and why not in the others."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counted = RoundSet()
        self.not_counted: dict[str, RoundSet] = {}

    def note(self, audited: AuditedRound) -> None:
        if (record := audited.record) is None:
            return
        party = audited.state.roster.parties.get(self.name)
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

    def lines(self, verdict: Verdict) -> Iterator[str]:
        scope = "" if verdict.ending else f" (the audit checked {verdict.closed_rounds})"
        yield f"{self.name} was counted in {self.counted}{scope}"
        for reason, rounds in self.not_counted.items():
            yield f"  not in {rounds}: {reason.replace('_', ' ')}"
