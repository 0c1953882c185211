"""What happened in each closed round, kept beside the bookmark so that a resumed run knows it."""

import time

import msgspec

from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import RoundRecord
from dppfl.schemas.wire.primitives import Frozen
from dppfl.storage.private_folder import PrivateFolder


class PastRound(Frozen, frozen=True):
    record: RoundRecord
    seconds: float


class History:
    def __init__(self, private: PrivateFolder) -> None:
        self._path = path = private.history
        self._began = time.perf_counter()
        self.rounds: list[PastRound] = []
        try:
            self.rounds = msgspec.json.Decoder(PastRound).decode_lines(path.read_bytes())
        except (FileNotFoundError, msgspec.DecodeError):
            # With no bookmark the ledger is read from its start, which tells every round again.
            private.bookmark.unlink(missing_ok=True)
            path.write_bytes(b"")

    def begin(self) -> None:
        self._began = time.perf_counter()

    def note(self, state: State) -> PastRound | None:
        """The round that has just closed, if it is news."""
        record = state.record
        if record is None or (self.rounds and self.rounds[-1].record.number >= record.number):
            return None
        past = PastRound(record, time.perf_counter() - self._began)
        self.begin()
        self.rounds.append(past)
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(past) + b"\n")
        return past
