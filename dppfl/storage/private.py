"""Files that only their owner may read."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dppfl.bus.disk import sync_folder, write_at
from dppfl.schemas.errors import InputError

_SECTOR = 512


def make_private_folder(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep other processes out of a folder. The lock goes with the process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{folder} is in use: another dppfl is running in it") from None
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Or a task's forked workers would keep it.
        os.close(descriptor)


class MemoryFile:
    """A member's round key and seal, in one sector that is overwritten where it lies.

    A disk writes a sector whole or not at all. Renaming a new file into place would be as safe,
    but would leave the old key behind in free blocks.
    """

    def __init__(self, folder: Path) -> None:
        self._path = make_private_folder(folder) / "round-key"
        if not self._path.exists():
            self._path.touch(0o600)
            sync_folder(folder)

    def read(self) -> bytes:
        sector = self._path.read_bytes()
        return sector[2 : 2 + int.from_bytes(sector[:2])]

    def write(self, memory: bytes) -> None:
        sector = (len(memory).to_bytes(2) + memory).ljust(_SECTOR, b"\0")
        assert len(sector) == _SECTOR
        with self._path.open("r+b", buffering=0) as file:
            write_at(file.fileno(), memoryview(sector), 0)
            os.fsync(file.fileno())
