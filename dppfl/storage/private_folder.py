"""Where a node keeps what nobody else may read: OUT.private/FEDERATION, or an agent's state/."""

import os
from pathlib import Path

from dppfl.storage.files import make_private_folder, sync_path, write_at

FROZEN_WEIGHTS = "frozen.safetensors"
_SECTOR = 512


class PrivateFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.bookmark = root / "bookmark"  # Never synced: without it, the ledger is read again.
        self.task_record = root / "task-settings.json"
        # Of a run in one process.
        self.identities = root / "identities"
        self.claim = root / "serves"  # The run's folder that these keys serve.
        self.history = root / "rounds.jsonl"
        self.frozen_weights = root / FROZEN_WEIGHTS
        # Of a deployed agent.
        self.vectors = root / "vectors"
        self.ledger = root / "ledger.sqlite"
        self.proposals_bookmark = root / "proposals"

    def of_agent(self, name: str) -> Path:
        """A member's round key lies here, or what a client's task keeps."""
        return make_private_folder(self.root / name)


class MemoryFile:
    """A member's round key and seal, in one sector that is overwritten where it lies.

    A disk writes a sector whole or not at all. Renaming a new file into place would be as safe,
    but would leave the old key behind in free blocks.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "round-key"
        if not self._path.exists():
            self._path.touch(0o600)
            sync_path(folder)

    def read(self) -> bytes:
        sector = self._path.read_bytes()
        return sector[2 : 2 + int.from_bytes(sector[:2])]

    def write(self, memory: bytes) -> None:
        sector = (len(memory).to_bytes(2) + memory).ljust(_SECTOR, b"\0")
        assert len(sector) == _SECTOR
        with self._path.open("r+b", buffering=0) as file:
            write_at(file.fileno(), memoryview(sector), 0)
            os.fsync(file.fileno())
