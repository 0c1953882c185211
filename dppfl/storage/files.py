"""Writing files so that a crash leaves them whole, keeping them private, and locking folders."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dppfl.schemas.errors import InputError


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:  # A nearly full disk takes part of a write, and refuses only the next.
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def sync_path(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unfinished_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.unfinished")


def move_into_place(path: Path) -> None:
    """Let the file at `unfinished_path` take this one's place, whole or not at all."""
    sync_path(unfinished_path(path))
    unfinished_path(path).replace(path)
    sync_path(path.parent)


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    unfinished_path(path).unlink(missing_ok=True)  # A link left there could lead anywhere.
    unfinished_path(path).touch(mode, exist_ok=False)
    unfinished_path(path).write_bytes(data)
    move_into_place(path)


def make_private_folder(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def require_private(*paths: Path | str | None) -> None:
    for path in filter(None, paths):
        if os.access(path, os.F_OK) and Path(path).stat().st_mode & 0o077:
            raise InputError(f"{path} is secret, but others may read it: chmod 600 {path}")


@contextmanager
def exclusive(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Keep other processes out of a folder. The lock goes with the process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{folder} is in use: another dppfl is running in it") from None
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Or a task's forked workers would keep it.
        os.close(descriptor)
