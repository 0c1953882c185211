"""The bus's topics: one for each phase of a round, and four beside them."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple


class Topic(StrEnum):
    OPEN = "open"
    READY = "ready"
    ESCROW = "escrow"
    GROUP = "group"
    UPLOAD = "upload"
    PROOF = "proof"
    SEAL = "seal"
    RECOVER = "recover"
    COMMIT = "commit"

    LEDGER = "ledger"  # The ledger's entries, in order: always a single partition.
    OPERATOR = "operator"  # The operator's decisions, on their way to the committer.
    HEARTBEAT = "heartbeat"  # Signs of life. May be lost, and is no part of the log.
    PROPOSAL = "proposal"  # On a broker: where copies of the committer agree on the next entry.


LOGGED_TOPICS = tuple(topic for topic in Topic if topic not in (Topic.HEARTBEAT, Topic.PROPOSAL))

Partition = tuple[Topic, int]
# Positions grow within a partition, though not always by one. Every partition starts at 0.
Positions = Mapping[Partition, int]
LEDGER_PARTITION: Partition = (Topic.LEDGER, 0)


class Record(NamedTuple):
    partition: Partition
    position: int
    next_position: int
    value: bytes
