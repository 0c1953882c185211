"""The log's records sorted by round, so that a replay needs no order and holds one round only."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dppfl.audit.verdict import Tally
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import Topic

Records = Iterable[tuple[Topic, bytes]]
NOBODY = "(unreadable)"
LEDGER_SHELF, ORDER_SHELF = -2, -1  # Entries and orders belong to no round.
_SHELVES = {Topic.LEDGER: LEDGER_SHELF, Topic.OPERATOR: ORDER_SHELF}


class Stored(NamedTuple):
    topic: Topic
    number: int  # Among the topic's records, from 1.
    raw: bytes

    @property
    def place(self) -> str:
        return f"record {self.number} of the {self.topic} topic"


class EventIndex:
    """SQLite keeps a few MiB in memory, and the rest in a temporary file that it unlinks."""

    def __init__(self, *, in_memory: bool = False) -> None:
        self._database = sqlite3.connect(":memory:" if in_memory else "")
        self._database.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE records (shelf INTEGER, topic TEXT, number INTEGER, raw BLOB);
            CREATE INDEX by_shelf ON records (shelf);
            """
        )
        # For each topic: the last round claimed, and the numbers of its last bad record and of
        # the last one that a closed round named. They tell a cut tail from a hole.
        self.last_round: Counter[Topic] = Counter()
        self.last_refused: Counter[Topic] = Counter()
        self.last_named: Counter[Topic] = Counter()

    def close(self) -> None:
        self._database.close()

    def fill(self, records: Records, tally: Tally) -> None:
        insert = "INSERT INTO records VALUES (?, ?, ?, ?)"
        self._database.executemany(insert, self._rows(records, tally))

    def _rows(self, records: Records, tally: Tally) -> Iterator[tuple[int, str, int, bytes]]:
        counts: Counter[Topic] = Counter()
        for topic, raw in records:
            if topic is Topic.HEARTBEAT:
                continue
            counts[topic] += 1
            try:
                shelf = _SHELVES[topic] if topic in _SHELVES else parse(raw).round
            except RefusedError as refusal:
                tally.refuse(NOBODY, refusal.reason)
                self.last_refused[topic] = counts[topic]
            else:
                self.last_round[topic] = max(self.last_round[topic], shelf)
                yield shelf, topic.value, counts[topic], raw

    def shelf(self, number: int) -> Iterator[Stored]:
        """The records that claim one round, in each topic's own order."""
        return self._select("shelf = ? ORDER BY rowid", number)

    def after(self, round: int) -> Iterator[Stored]:
        return self._select("shelf > ?", round)

    def _select(self, condition: str, shelf: int) -> Iterator[Stored]:
        query = f"SELECT topic, number, raw FROM records WHERE {condition}"
        for topic, number, raw in self._database.execute(query, [shelf]):
            yield Stored(Topic(topic), number, raw)
