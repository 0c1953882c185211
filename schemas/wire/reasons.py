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
    BAD_UPLOAD = "bad_upload"
    BENCHED = "benched"
    REVOKED = "revoked"
    # No fault of the client's.
    ORPHANED = "orphaned"
    COHORT_INCOMPLETE = "cohort_incomplete"
    COHORT_REJECTED = "cohort_rejected"


BREAKS_GROUP = frozenset(
    {DropReason.LEFT_BEFORE_UPLOAD, DropReason.TOO_SLOW, DropReason.BAD_UPLOAD}
)


class SkipReason(Reason):
    TOO_FEW_CLIENTS = "too_few_clients"
    TOO_FEW_MEMBERS = "too_few_members"
    EVERY_CLIENT_FAILED = "every_client_failed"
    BUDGET_SPENT = "budget_spent"


class HaltReason(Reason):
    HOLDERS_DISAGREE = "holders_disagree"
    NONZERO_CHECK = "nonzero_check"


class Ending(Reason):
    """Why no further round opens."""

    FINISHED = "finished"
    STOPPED_EARLY = "stopped_early"
    BUDGET_SPENT = "budget_spent"
    TOO_MANY_SKIPS = "too_many_skips"
    EVERY_CLIENT_FAILED = "every_client_failed"

    @property
    def failed(self) -> bool:
        return self in (Ending.TOO_MANY_SKIPS, Ending.EVERY_CLIENT_FAILED)
