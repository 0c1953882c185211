"""Vectors as flat files, ROUND/OWNER.DIGEST, each holding the bare bytes that its digests cover."""

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dppfl.protocol.secure_sum.field import scratch
from dppfl.protocol.secure_sum.vectors import (
    Bytes,
    CorruptVectorError,
    MissingVectorError,
    VectorWriter,
    check_chunk,
)
from dppfl.schemas.limits import CHUNK_BYTES
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.storage.files import sync_path, write_at

_UNFINISHED = ".unfinished-"


class VectorFolder:
    """Safe to use from several threads. A chunk is hashed the first time that it is read."""

    def __init__(self, folder: Path, *, durable: bool = True) -> None:
        self.folder = folder
        self.durable = durable
        self._verified: dict[VectorRef, tuple[Path, bytearray]] = {}
        self._corrupt: set[VectorRef] = set()
        self._spent: list[Path] = []

    def round_folder(self, round: int) -> Path:
        return self.folder / f"{round:06d}"

    def path(self, ref: VectorRef) -> Path:
        return self.round_folder(ref.round) / f"{ref.owner}.{ref.digest.hex()[:32]}"

    def has(self, ref: VectorRef) -> bool:
        """Whether a read would settle anything: the vector is here, or is known to be corrupt."""
        return ref in self._verified or ref in self._corrupt or self.path(ref).is_file()

    def read(self, ref: VectorRef, index: int) -> Bytes:
        if ref in self._corrupt:
            raise CorruptVectorError(ref)
        path, verified = self._verified.get(ref) or (self.path(ref), bytearray(ref.chunks))
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise MissingVectorError(ref) from None
        try:
            # One byte more than is due shows a file that is too long.
            room = scratch("read", np.uint8, ref.chunk_size(index) + (index == ref.chunks - 1))
            data = room[: os.preadv(descriptor, [room.data], index * CHUNK_BYTES)]
        finally:
            os.close(descriptor)
        _, verified = self._verified.setdefault(ref, (path, verified))
        if not verified[index] or len(data) != ref.chunk_size(index):
            check_chunk(ref, index, data)
            verified[index] = True
        return data

    def create(self, round: int, owner: str, size: int) -> VectorWriter:
        """A writer whose `finish` returns once the vector is on the disk."""
        return _FileWriter(self, round, owner, size, lambda path: self.sync([path]))

    def sync(self, paths: Sequence[Path]) -> None:
        if self.durable:
            for path in (*paths, *{path.parent for path in paths}):
                sync_path(path)

    def mark_verified(self, ref: VectorRef) -> None:
        self._verified[ref] = self.path(ref), bytearray([True]) * ref.chunks

    def mark_corrupt(self, ref: VectorRef) -> None:
        self._corrupt.add(ref)

    def forget_before(self, round: int) -> None:
        """Free the memory that is kept about older rounds' vectors."""
        self._spent.clear()
        for ref in [ref for ref in list(self._verified) if ref.round < round]:
            path, _ = self._verified.pop(ref)
            if self.durable:
                self._spent.append(path)
        self._corrupt = {ref for ref in self._corrupt if ref.round >= round}

    def release_cached_pages(self) -> None:
        """Drop one vector that will not be read again from the system's cache.

        A write that follows at once reuses its pages, which is far cheaper than touching new ones.
        """
        with (
            contextlib.suppress(IndexError, FileNotFoundError),
            self._spent.pop().open("rb", 0) as file,
        ):
            if sys.platform == "linux":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def delete_before(self, round: int, keep: tuple[VectorRef, ...]) -> None:
        kept = {self.path(ref) for ref in keep}
        for folder in self.folder.glob("[0-9]*"):
            if int(folder.name) >= round:
                continue
            if any(path.parent == folder for path in kept):
                for path in set(folder.iterdir()) - kept:
                    path.unlink(missing_ok=True)
            else:
                shutil.rmtree(folder, ignore_errors=True)

    def delete_unfinished(self) -> None:
        for path in self.folder.glob(f"{_UNFINISHED}*"):
            path.unlink()


class UnsyncedWrites:
    """A view of a folder whose writers do not wait for the disk. Its owner syncs `paths` later."""

    def __init__(self, folder: VectorFolder) -> None:
        self.has, self.read, self._folder = folder.has, folder.read, folder
        self.paths: list[Path] = []

    def create(self, round: int, owner: str, size: int) -> VectorWriter:
        return _FileWriter(self._folder, round, owner, size, self.paths.append)


class _FileWriter(VectorWriter):
    def __init__(
        self, store: VectorFolder, round: int, owner: str, size: int, done: Callable[[Path], None]
    ) -> None:
        super().__init__(round, owner, size)
        self._store, self._done = store, done
        if not (folder := store.round_folder(round)).is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            store.sync([folder])
        store.release_cached_pages()
        self._path = store.folder / f"{_UNFINISHED}{uuid.uuid4().hex}"
        self._file = self._path.open("xb", buffering=0)

    def _keep(self, index: int, data: Bytes) -> None:
        write_at(self._file.fileno(), data.data, index * CHUNK_BYTES)

    def finish(self) -> VectorRef:
        ref = super().finish()
        self._file.close()
        path = self._store.path(ref)
        path.parent.mkdir(exist_ok=True)
        self._done(self._path.replace(path))
        return ref

    def discard(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)
