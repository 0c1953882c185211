"""The bus's topics: one for each phase of a round, and three beside them."""

from enum import StrEnum


class Topic(StrEnum):
    OPEN = "open"
    READY = "ready"
    ESCROW = "escrow"
    GROUP = "group"
    UPLOAD = "upload"
    SEAL = "seal"
    RECOVER = "recover"
    COMMIT = "commit"

    LEDGER = "ledger"  # The ledger's entries, in order: always a single partition.
    OPERATOR = "operator"  # The operator's decisions, on their way to the committer.
    HEARTBEAT = "heartbeat"  # Signs of life. May be lost, and is no part of the log.


LOGGED_TOPICS = tuple(topic for topic in Topic if topic is not Topic.HEARTBEAT)
