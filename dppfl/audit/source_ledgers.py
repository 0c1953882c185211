"""The ledgers that the ledger topic relays: the embedded one's SQLite file, and Fabric's blocks."""

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blake3 import blake3

from dppfl.audit.log_files import require_room
from dppfl.audit.replay.ledger_walk import Step, refusal_words
from dppfl.audit.verdict import FailedAuditError, Finding
from dppfl.protocol.contract.state import State
from dppfl.schemas import formats, limits
from dppfl.schemas.errors import InputError
from dppfl.schemas.wire.reasons import RefusedError

if TYPE_CHECKING:
    from dppfl.chaincode_adapter.fabric.blocks import FabricHistory

_WAL_HEADER_BYTES = 32
_COPY_ATTEMPTS = 20
_UNREADABLE = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)
_TABLES = {("table", "entries"), ("table", "state")}


@contextlib.contextmanager
def settled_copy(ledger: Path) -> Iterator[Path]:
    """The ledger as one file that nobody writes.

    SQLite would leave -wal and -shm files beside the original, even to read it. The file and its
    write-ahead log fit together unless that log began anew between the two copies.
    """
    log = ledger.with_name(f"{ledger.name}-wal")

    def log_header() -> bytes:
        with contextlib.suppress(FileNotFoundError):
            if log.is_file():
                with log.open("rb") as file:
                    return file.read(_WAL_HEADER_BYTES)
        return b""

    with tempfile.TemporaryDirectory(prefix="dppfl-ledger-") as scratch:
        copy = Path(scratch, ledger.name)
        require_room(Path(scratch), ledger, log)
        for _ in range(_COPY_ATTEMPTS):
            header = log_header()
            shutil.copyfile(ledger, copy)
            Path(scratch, log.name).unlink(missing_ok=True)
            if header:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(log, Path(scratch, log.name))
            if log_header() == header:
                break
        else:
            raise InputError(f"{ledger} changes too fast to be copied; try again")
        # Whoever reads the copy finds any damage.
        with contextlib.closing(sqlite3.connect(copy)) as db, contextlib.suppress(*_UNREADABLE):
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        yield copy


class SqliteSource:
    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._database, self.name = database, name
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 2 * limits.MAX_EVENT_BYTES)
        self._ask("PRAGMA trusted_schema = OFF")
        [(found,)] = self._ask("PRAGMA user_version")
        # A view could make a query run for ever.
        kinds = set(self._ask("SELECT type, name FROM sqlite_master WHERE type != 'index' LIMIT 3"))
        if found != formats.LEDGER_FILE or kinds != _TABLES:
            raise self._damaged(f"it is not a dppfl ledger of format {formats.LEDGER_FILE}")
        if (problems := self._ask("PRAGMA integrity_check(1)")) != [("ok",)]:
            raise self._damaged(f"SQLite finds it damaged: {problems[0][0]!r:.200}")
        [(self.height,)] = self._ask("SELECT count(*) FROM entries")

    def difference(self, step: Step) -> str | None:
        height, decision = step.entry.payload.height, step.decision
        if height >= self.height:  # An older copy: the replay reports that it is incomplete.
            return None
        rows = self._ask("SELECT head, digest, decision FROM entries WHERE height = ?", height)
        if rows != [(step.chain.head, decision.digest, decision.raw)]:
            return f"{self.name} holds {'another' if rows else 'no'} entry at this height"
        if height + 1 == self.height and self._state() != step.chain.state:
            return f"the state in {self.name} is not what its decisions give"
        return None

    def _state(self) -> State | None:
        rows = self._ask("SELECT key, value FROM state WHERE typeof(value) = 'blob' LIMIT 100")
        try:
            return State.load(dict(rows).get)
        except RefusedError as refusal:
            raise self._damaged(f"its state cannot be read: {refusal_words(refusal)}") from None

    def _ask(self, query: str, *values: int) -> list[Any]:
        try:
            return self._database.execute(query, values).fetchmany(100)
        except _UNREADABLE as error:
            raise self._damaged(f"SQLite cannot read it: {error!s:.200}") from None

    def _damaged(self, detail: str) -> FailedAuditError:
        return FailedAuditError(Finding("damaged_ledger", detail, place=self.name))


@dataclass(frozen=True)
class FabricSource:
    history: "FabricHistory"
    name = "Fabric"

    @property
    def height(self) -> int:
        return len(self.history.decisions)

    def difference(self, step: Step) -> str | None:
        height = step.entry.payload.height
        if height >= self.height:
            return f"it is in none of Fabric's {self.history.blocks} blocks"
        placed = self.history.decisions[height]
        if placed.digest != blake3(step.decision.raw).digest():
            return f"Fabric holds another decision at this height, in block {placed.block}"
        return None
