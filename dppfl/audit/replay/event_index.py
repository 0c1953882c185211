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
UNREADABLE_SENDER = "(unreadable)"
ENTRIES, ORDERS = -2, -1  # In place of a round, since they belong to none.
_NO_ROUND = {Topic.LEDGER: ENTRIES, Topic.OPERATOR: ORDERS}


class LogRecord(NamedTuple):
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
            CREATE TABLE records (round INTEGER, topic TEXT, number INTEGER, raw BLOB);
            CREATE INDEX by_round ON records (round);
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
        numbers: Counter[Topic] = Counter()
        for topic, raw in records:
            if topic is Topic.HEARTBEAT:
                continue
            numbers[topic] += 1
            try:
                round = _NO_ROUND[topic] if topic in _NO_ROUND else parse(raw).round
            except RefusedError as refusal:
                tally.refuse(UNREADABLE_SENDER, refusal.reason)
                self.last_refused[topic] = numbers[topic]
            else:
                self.last_round[topic] = max(self.last_round[topic], round)
                yield round, topic.value, numbers[topic], raw

    def of_round(self, number: int) -> Iterator[LogRecord]:
        """The records that claim one round, in each topic's own order."""
        return self._select("round = ? ORDER BY rowid", number)

    def after(self, round: int) -> Iterator[LogRecord]:
        return self._select("round > ?", round)

    def _select(self, condition: str, round: int) -> Iterator[LogRecord]:
        query = f"SELECT topic, number, raw FROM records WHERE {condition}"
        for topic, number, raw in self._database.execute(query, [round]):
            yield LogRecord(Topic(topic), number, raw)
