"""The embedded ledger: the contract over SQLite, with its decisions in a hash chain."""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator
from pathlib import Path

from dppfl.protocol.contract import apply as contract
from dppfl.protocol.contract.chain import NO_HEAD, link
from dppfl.protocol.contract.state import State, written
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.secure_sum.vectors import VectorSource
from dppfl.schemas import formats
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.wire.envelope import pack
from dppfl.schemas.wire.reasons import RefusedError

_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (
    height INTEGER PRIMARY KEY, head BLOB NOT NULL, digest BLOB NOT NULL UNIQUE,
    decision BLOB NOT NULL
);
CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB NOT NULL);
PRAGMA user_version = {formats.LEDGER_FILE};
COMMIT;
"""


class EmbeddedLedger:
    """It runs in the committer's process, so summing again here would prove nothing to anyone.

    It therefore records digests alone, and leaves S = Z − R to the audit.
    """

    def __init__(self, path: Path, verifier: Verifier | None = None) -> None:
        self._path = path
        self._verifier = verifier or Verifier()
        self._grown = asyncio.Event()
        self._height, self._head = 0, NO_HEAD

    async def start(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._database = database = sqlite3.connect(self._path)
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
            [found] = database.execute("PRAGMA user_version").fetchone()
            if not found:
                database.executescript(_SCHEMA)
            elif found != formats.LEDGER_FILE:
                raise InputError(
                    f"{self._path} has ledger format {found}: upgrade dppfl to open it"
                )
            self._state = State.load(dict(database.execute("SELECT key, value FROM state")).get)
            last = "SELECT height + 1, head FROM entries ORDER BY height DESC LIMIT 1"
            self._height, self._head = database.execute(last).fetchone() or (0, NO_HEAD)
        except (sqlite3.Error, RefusedError) as error:
            raise RunError(f"cannot open the ledger {self._path}: {error}") from None

    async def close(self) -> None:
        self._database.close()

    async def submit(self, decision: bytes, vectors: VectorSource) -> int:
        return self.record(decision)

    def record(self, decision: bytes) -> int:
        digest, database = self._verifier.parse(decision).digest, self._database
        known = "SELECT height FROM entries WHERE digest = ? AND decision = ?"
        if row := database.execute(known, (digest, decision)).fetchone():
            return int(row[0])
        writes = contract.apply(self._state, decision, self._verifier)
        height, head = self._height, link(self._head, self._height, decision)
        try:
            with database:
                entry = (height, head, digest, decision)
                database.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", entry)
                values = [(key, pack(value)) for key, value in writes.items()]
                database.executemany("INSERT OR REPLACE INTO state VALUES (?, ?)", values)
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot write the ledger {self._path}: {error}") from None
        self._state, self._height, self._head = written(self._state, writes), height + 1, head
        self._verifier.reached = {head: self._state}
        self._verifier.forget_before(self._state.round.number - 1)
        self._grown.set()
        self._grown = asyncio.Event()
        return height

    async def height(self) -> int:
        return self._height

    async def decisions(self, start: int) -> AsyncGenerator[bytes, None]:
        height = start
        while True:
            while height >= self._height:
                await self._grown.wait()
            query = "SELECT decision FROM entries WHERE height = ?"
            yield self._database.execute(query, (height,)).fetchone()[0]
            height += 1
