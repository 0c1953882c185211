"""Vectors as flat files, ROUND/OWNER.DIGEST, each holding the bare bytes that its digests cover."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from dppfl.bus.disk import sync_folder, write_at
from dppfl.protocol.field import scratch
from dppfl.protocol.vectors import (
    Bytes,
    CorruptVectorError,
    MissingVectorError,
    VectorWriter,
    check_chunk,
)
from dppfl.schemas.limits import CHUNK_BYTES
from dppfl.schemas.primitives import VectorRef

_UNFINISHED = ".unfinished-"


class VectorFolder:
    """Safe to use from several threads. A chunk is hashed the first time that it is read."""

    def __init__(self, folder: Path, *, durable: bool = True) -> None:
        self.folder = folder
        self.durable = durable
        self._verified: dict[VectorRef, bytearray] = {}
        self._corrupt: set[VectorRef] = set()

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
        try:
            descriptor = os.open(self.path(ref), os.O_RDONLY)
        except FileNotFoundError:
            raise MissingVectorError(ref) from None
        try:
            # One byte more than is due shows a file that is too long.
            room = scratch("read", np.uint8, ref.chunk_size(index) + (index == ref.chunks - 1))
            data = room[: os.preadv(descriptor, [room.data], index * CHUNK_BYTES)]
        finally:
            os.close(descriptor)
        verified = self._verified.setdefault(ref, bytearray(ref.chunks))
        if not verified[index] or len(data) != ref.chunk_size(index):
            check_chunk(ref, index, data)
            verified[index] = True
        return data

    def create(self, round: int, owner: str, size: int) -> VectorWriter:
        return _FileWriter(self, round, owner, size)

    def mark_verified(self, ref: VectorRef) -> None:
        self._verified[ref] = bytearray([True]) * ref.chunks

    def mark_corrupt(self, ref: VectorRef) -> None:
        self._corrupt.add(ref)

    def forget_before(self, round: int) -> None:
        """Free the memory that is kept about older rounds' vectors."""
        for ref in [ref for ref in list(self._verified) if ref.round < round]:
            self._verified.pop(ref, None)
        self._corrupt = {ref for ref in self._corrupt if ref.round >= round}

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


class _FileWriter(VectorWriter):
    def __init__(self, store: VectorFolder, round: int, owner: str, size: int) -> None:
        super().__init__(round, owner, size)
        self._store = store
        store.round_folder(round).mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix=_UNFINISHED, dir=store.folder)
        os.fchmod(descriptor, 0o644)
        self._file, self._path = os.fdopen(descriptor, "wb", buffering=0), Path(name)

    def _keep(self, index: int, data: Bytes) -> None:
        write_at(self._file.fileno(), data.data, index * CHUNK_BYTES)

    def finish(self) -> VectorRef:
        ref = super().finish()
        path = self._store.path(ref)
        with self._file:
            if self._store.durable:
                os.fdatasync(self._file.fileno())
        path.parent.mkdir(exist_ok=True)
        self._path.replace(path)
        if self._store.durable:
            sync_folder(path.parent)
        return ref

    def discard(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)
