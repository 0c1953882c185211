"""Every reason for which something is refused, left out or stopped."""

from enum import StrEnum


class Reason(StrEnum):
    @property
    def words(self) -> str:
        return self.replace("_", " ")


class Refusal(Reason):
    """Why an event or a decision changed nothing."""

    MALFORMED = "malformed"
    UNKNOWN_VERSION = "unknown_version"
    FOREIGN = "foreign"
    UNKNOWN_SENDER = "unknown_sender"
    REVOKED = "revoked"
    WRONG_ROLE = "wrong_role"
    WRONG_TOPIC = "wrong_topic"
    FORGED = "forged"
    DUPLICATE = "duplicate"
    STALE = "stale"
    EARLY = "early"
    FLOOD = "flood"
    WRONG_STEP = "wrong_step"
    BAD_CERTIFICATE = "bad_certificate"
    BAD_RULES = "bad_rules"
    BAD_STATEMENT = "bad_statement"
    BAD_VECTOR = "bad_vector"
    TOO_FEW_MEMBERS = "too_few_members"
    TOO_FEW_CLIENTS = "too_few_clients"
    WRONG_GROUPING = "wrong_grouping"
    WRONG_REPUTATION = "wrong_reputation"
    WRONG_MODEL = "wrong_model"
    WRONG_SUM = "wrong_sum"
    WRONG_FINDING = "wrong_finding"
    WOULD_EXPOSE = "would_expose"
    BROKEN_CHAIN = "broken_chain"


class RefusedError(Exception):
    def __init__(self, reason: Refusal, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else str(reason))
        self.reason, self.detail = reason, detail


def require(condition: object, reason: Refusal, detail: str = "") -> None:
    if not condition:
        raise RefusedError(reason, detail)


class DropReason(Reason):
    """Why a client was not counted in a round."""

    # Given by the client itself, when it sits the round out.
    TASK_ERROR = "task_error"
    WRONG_TENSORS = "wrong_tensors"
    NOT_FINITE = "not_finite"
    OUT_OF_RANGE = "out_of_range"
    BUDGET_SPENT = "budget_spent"
    # Found by a member.
    BAD_ENVELOPE = "bad_envelope"
    BAD_COMMITMENT = "bad_commitment"
    TOO_MANY_ANNOUNCEMENTS = "too_many_announcements"
    # Found by the coordinator.
    ABSENT = "absent"
    TOO_SLOW = "too_slow"
    LEFT_BEFORE_GROUPING = "left_before_grouping"
    LEFT_BEFORE_UPLOAD = "left_before_upload"
    LEFT_BEFORE_REGROUPING = "left_before_regrouping"
    LEFT_BEFORE_PROOF = "left_before_proof"
    BAD_UPLOAD = "bad_upload"
    REVOKED = "revoked"
    # Worked out from the announcements.
    BENCHED = "benched"
    OUTLIER = "outlier"
    LONE_CHANGE = "lone_change"
    NO_CHANGE = "no_change"
    # Worked out from the proofs.
    BAD_PROOF = "bad_proof"
    WRONG_MASK = "wrong_mask"
    UNCONFIRMED_FAILURE = "unconfirmed_failure"  # Either of those, on one holder's word alone.
    NO_PROOF = "no_proof"
    NO_ROUND_KEY = "no_round_key"
    # No fault of the client's.
    UNCHECKED = "unchecked"
    ORPHANED = "orphaned"
    COHORT_INCOMPLETE = "cohort_incomplete"
    COHORT_REJECTED = "cohort_rejected"


def _reasons(names: str) -> frozenset[DropReason]:
    return frozenset(map(DropReason, names.split()))


GIVEN_BY_A_CLIENT = _reasons("task_error wrong_tensors not_finite out_of_range budget_spent")
FOUND_BY_A_MEMBER = _reasons("bad_envelope bad_commitment too_many_announcements")
RULED_OUT = _reasons("benched outlier lone_change no_change cohort_incomplete")
CHEATED = _reasons("bad_proof wrong_mask")
SILENT = _reasons(
    "absent left_before_grouping left_before_upload left_before_regrouping left_before_proof"
)
BLAMELESS = _reasons("unchecked orphaned cohort_incomplete cohort_rejected")
BREAKS_GROUP = CHEATED | _reasons(
    "left_before_upload left_before_proof too_slow bad_upload unconfirmed_failure no_proof"
    " no_round_key"
)


class SkipReason(Reason):
    TOO_FEW_CLIENTS = "too_few_clients"
    TOO_FEW_MEMBERS = "too_few_members"
    EVERY_CLIENT_FAILED = "every_client_failed"
    BUDGET_SPENT = "budget_spent"
    HOLDERS_DISAGREE = "holders_disagree"
    FOR_NEWCOMERS = "for_newcomers"  # It waited for clients, and those enrolled since start later.


class HaltReason(Reason):
    HOLDERS_DISAGREE = "holders_disagree"
    NONZERO_CHECK = "nonzero_check"
    SUM_TOO_LONG = "sum_too_long"


class Ending(Reason):
    """Why no further round opens."""

    FINISHED = "finished"
    STOPPED_EARLY = "stopped_early"
    BUDGET_SPENT = "budget_spent"
    TOO_MANY_SKIPS = "too_many_skips"
    EVERY_CLIENT_FAILED = "every_client_failed"
    BLOCKED = "blocked"
    TOO_FEW_CLIENTS_LEFT = "too_few_clients_left"

    @property
    def failed(self) -> bool:
        return self not in (Ending.FINISHED, Ending.STOPPED_EARLY, Ending.BUDGET_SPENT)
