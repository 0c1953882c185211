"""The embedded bus: one append-only file for each topic, and heartbeats in memory."""

import asyncio
import os
import struct
import zlib
from collections.abc import AsyncGenerator, Collection, Iterator, Sequence
from pathlib import Path

from dppfl.schemas import formats
from dppfl.schemas.errors import InputError
from dppfl.schemas.limits import MAX_EVENT_BYTES
from dppfl.schemas.wire.topics import LOGGED_TOPICS, Partition, Positions, Record, Topic
from dppfl.storage.files import sync_path, write_at

MAGIC = b"dppfl log %d\n" % formats.LOG
_FRAME = struct.Struct("<III")  # The value's length, that length's checksum, the value's checksum.
_BATCH_BYTES = 2 * 1024 * 1024


class DamagedLogError(InputError):
    def __init__(self, path: Path, position: int, problem: str) -> None:
        super().__init__(f"{path} is damaged at byte {position + len(MAGIC)}: {problem}")
        self.path, self.position = path, position


class CutLogError(DamagedLogError):
    """The file ends within a record: a write was interrupted, or a copy is incomplete."""


def topic_path(folder: Path, topic: Topic) -> Path:
    return folder / f"{topic}.log"


def frame(value: bytes) -> bytes:
    length = len(value)
    return _FRAME.pack(length, zlib.crc32(length.to_bytes(4)), zlib.crc32(value)) + value


def read_records(path: Path, topic: Topic, position: int = 0) -> Iterator[Record]:
    """A topic file's records from a position on, one in memory at a time."""
    with path.open("rb") as file:
        magic = file.read(len(MAGIC))
        if magic != MAGIC:
            problem = CutLogError if MAGIC.startswith(magic) else DamagedLogError
            raise problem(path, -len(MAGIC), "it does not begin as a dppfl log of format 1")
        file.seek(len(MAGIC) + position)
        while header := file.read(_FRAME.size):
            if len(header) < _FRAME.size:
                raise CutLogError(path, position, "it ends within a record")
            length, length_checksum, checksum = _FRAME.unpack(header)
            if length_checksum != zlib.crc32(length.to_bytes(4)) or length > MAX_EVENT_BYTES:
                raise DamagedLogError(path, position, "a record's length is wrong")
            value = file.read(length)
            if len(value) < length:
                raise CutLogError(path, position, "it ends within a record")
            if zlib.crc32(value) != checksum:
                raise DamagedLogError(path, position, "a record fails its checksum")
            following = position + _FRAME.size + length
            yield Record((topic, 0), position, following, value)
            position = following


class _TopicFile:
    def __init__(self, path: Path, topic: Topic) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        self.end = 0
        try:
            for record in read_records(path, topic):
                self.end = record.next_position
        except CutLogError:  # Nobody was told that the torn record was stored.
            write_at(self.descriptor, memoryview(MAGIC), 0)
            os.ftruncate(self.descriptor, len(MAGIC) + self.end)

    def write_after_end(self, data: bytes) -> None:
        try:
            write_at(self.descriptor, memoryview(data), len(MAGIC) + self.end)
            os.fsync(self.descriptor)
        except OSError:  # Or a shorter write would leave the rest of this one behind it.
            os.ftruncate(self.descriptor, len(MAGIC) + self.end)
            raise


class _Reader:
    def __init__(self, topics: Collection[Topic]) -> None:
        self.topics = topics
        self.heartbeats: list[Record] = []
        self.wake = asyncio.Event()


class DiskBus:
    """Serves one process. Records reach readers only once they are on the disk."""

    connected = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Topic, _TopicFile] = {}
        self._readers: list[_Reader] = []
        self._unsynced: dict[Topic, list[bytes]] = {}
        self._publishers: list[asyncio.Future[None]] = []
        self._storing: asyncio.Task[None] | None = None
        self._heartbeats = 0

    async def start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for topic in LOGGED_TOPICS:
            self._files[topic] = _TopicFile(topic_path(self._folder, topic), topic)
        sync_path(self._folder)

    async def close(self) -> None:
        if self._storing:
            await self._storing
        files, self._files = self._files, {}
        for file in files.values():
            os.close(file.descriptor)

    async def publish(self, topic: Topic, key: str, values: Sequence[bytes]) -> None:
        if topic is Topic.HEARTBEAT:
            self._pass_on_heartbeats(values)
            return
        stored = asyncio.get_running_loop().create_future()
        self._unsynced.setdefault(topic, []).extend(map(frame, values))
        self._publishers.append(stored)
        if self._storing is None or self._storing.done():
            self._storing = asyncio.create_task(self._store())
        await stored

    async def _store(self) -> None:
        """All that is published while the disk is busy shares the next write and sync."""
        while self._publishers:
            batches = {self._files[t]: b"".join(frames) for t, frames in self._unsynced.items()}
            topics, publishers = set(self._unsynced), self._publishers
            self._unsynced, self._publishers = {}, []
            failure = None
            try:
                for file, data in batches.items():
                    await asyncio.to_thread(file.write_after_end, data)
                    file.end += len(data)
            except OSError as error:
                failure = error
            for stored in publishers:
                if not stored.done():
                    stored.set_exception(failure) if failure else stored.set_result(None)
            for reader in self._readers:
                if not topics.isdisjoint(reader.topics):
                    reader.wake.set()

    def _pass_on_heartbeats(self, values: Sequence[bytes]) -> None:
        for value in values:
            self._heartbeats += 1
            record = Record((Topic.HEARTBEAT, 0), self._heartbeats - 1, self._heartbeats, value)
            for reader in self._readers:
                if Topic.HEARTBEAT in reader.topics:
                    reader.heartbeats.append(record)
                    reader.wake.set()

    async def ends(self, topics: Collection[Topic]) -> dict[Partition, int]:
        return {
            (topic, 0): self._files[topic].end if topic in self._files else self._heartbeats
            for topic in topics
        }

    async def read(
        self, topics: Collection[Topic], start: Positions
    ) -> AsyncGenerator[list[Record], None]:
        reader = _Reader(topics)
        positions = {topic: start.get((topic, 0), 0) for topic in topics if topic in self._files}
        self._readers.append(reader)
        try:
            while True:
                reader.wake.clear()
                batch, reader.heartbeats = reader.heartbeats, []
                for topic, position in positions.items():
                    if records := self._read_some(topic, position):
                        positions[topic] = records[-1].next_position
                        batch += records
                if batch:
                    yield batch
                    await asyncio.sleep(0)
                else:
                    await reader.wake.wait()
        finally:
            self._readers.remove(reader)

    def _read_some(self, topic: Topic, position: int) -> list[Record]:
        file = self._files[topic]
        records: list[Record] = []
        if position < file.end:
            for record in read_records(file.path, topic, position):
                records.append(record)
                if record.next_position >= min(file.end, position + _BATCH_BYTES):
                    break
        return records
