"""What the chaincode stores and answers, as it, its clients and the audit all read it."""

from enum import IntEnum, StrEnum

from dppfl.schemas import formats
from dppfl.schemas.wire.primitives import Frozen

DECISION = "decision"  # The decision's key in transient data. A chunk's key is its digest, in hex.


class Status(IntEnum):
    """Why the chaincode failed a call."""

    BAD_CALL = 400
    NOT_A_WRITER = 403
    NOT_FOUND = 404
    REFUSED = 409  # By the contract. The message is a `Refusal`, then its detail.


class Kind(StrEnum):
    """A stored value's key is FEDERATION/KIND, and then what the comment says."""

    HEAD = "head"
    STATE = "state"  # /KEY: one of the contract's values.
    ENTRY = "entry"  # /HEIGHT
    HEIGHT = "height"  # /DIGEST of a decision.
    ROUND = "round"  # /NUMBER: a closed round, in JSON.
    RANGE = "range"  # /FIRST CHUNK: which vectors were last found to add up in that range.
    UPLOAD = "upload"  # /ROUND/CLIENT/CHUNK


def key_of(federation: bytes, kind: Kind, *parts: str | int) -> str:
    return "/".join((federation.hex(), kind, *map(str, parts)))


class Head(Frozen, frozen=True, kw_only=True):
    """Every decision reads and rewrites it, so of two that race, Fabric keeps only one."""

    format: int = formats.CHAINCODE_RECORDS
    height: int
    head: bytes


class Entry(Frozen, frozen=True):
    """A recorded decision. It is also the payload of the transaction's event."""

    height: int
    transaction_id: str
    decision: bytes


class Receipt(Frozen, frozen=True, tag="Receipt"):
    height: int
    is_new: bool  # False if it is recorded already, so that there is nothing to order.
