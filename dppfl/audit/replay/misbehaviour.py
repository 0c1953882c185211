"""Names the parties that a round shows to have tampered. The protocol left their work out."""

from typing import Any

from dppfl.audit.audited_round import AuditedRound
from dppfl.audit.verdict import RoundSet, Verdict
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Upload
from dppfl.schemas.wire.reasons import CHEATED, FOUND_BY_A_MEMBER, DropReason, Refusal

# Reasons that a check found, as opposed to absence or the client's own report.
_FOUND_BY_A_CHECK = FOUND_BY_A_MEMBER | CHEATED | {DropReason.BAD_UPLOAD}
# Finding a forger costs a signature check for each party, and anyone can send forgeries.
FORGERIES_TRACED_A_ROUND = 8


class MisbehaviourFinder:
    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._traced = 0

    def examine_round(self, audited: AuditedRound) -> None:
        self._traced = 0
        for client, reason in (audited.record or audited.round).dropped.items():
            if reason in _FOUND_BY_A_CHECK:
                proved = reason in CHEATED and audited.proof_check == "recomputed"
                self._verdict.blame(client, reason, audited.number, proved=proved)
            elif reason is DropReason.COHORT_REJECTED:  # It accuses no one client.
                self._verdict.cohort_rejected.setdefault(client, RoundSet()).add(audited.number)

    def examine_unnamed(self, event: Event[Any], audited: AuditedRound) -> None:
        """An honest client uploads only a vector of this round, for its grouped announcement."""
        upload, entrant = event.payload, audited.round.entrants.get(event.sender)
        if not isinstance(upload, Upload):
            return
        if (upload.vector.round, upload.vector.owner) != (event.round, event.sender) or (
            entrant and entrant.announcement != upload.announcement
        ):
            self._verdict.blame(event.sender, "replayed_upload", audited.number)

    def examine_refused(self, event: Event[Any], reason: Refusal, audited: AuditedRound) -> None:
        """The claimed sender of a forgery is its victim. Only a signature can name a culprit."""
        if reason is Refusal.WRONG_ROLE:
            self._verdict.blame(event.sender, reason, audited.number)
        elif reason is Refusal.FORGED and self._traced < FORGERIES_TRACED_A_ROUND:
            self._traced += 1
            for name, party in audited.state.roster.parties.items():
                if event.is_signed_by(party.public_key):
                    self._verdict.blame(name, "forged_sender", audited.number)
                    return
