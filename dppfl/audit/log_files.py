"""Reading a run's folder, which may be live, read-only, damaged or a stranger's."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

from dppfl.audit.replay.ledger_walk import kind_of
from dppfl.audit.verdict import Finding, Verdict
from dppfl.bus.disk import MAGIC, CutLogError, DamagedLogError, frame, read_records, topic_path
from dppfl.schemas import limits
from dppfl.schemas.errors import InputError
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import LOGGED_TOPICS, Topic
from dppfl.storage.run_folder import RunFolder
from dppfl.storage.vector_folder import VectorFolder

# What an entry names was stored before it. So with the ledger read first, a live log has no gaps.
LEDGER_FIRST = (Topic.LEDGER, *(topic for topic in LOGGED_TOPICS if topic is not Topic.LEDGER))
_DELETING_THREADS = 16
ROUND_NAME = re.compile(r"[0-9]{6,16}")
VECTOR_NAME = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]{0,63})\.([0-9a-f]{32})")
EARLIER_MODEL_NAME = re.compile(r"model-round-[0-9]{1,16}\.safetensors")  # Of an extended run.


def run_folder(root: Path) -> RunFolder:
    folder = RunFolder(root)
    if not root.exists():
        raise InputError(f"{root} does not exist")
    if not (folder.log.is_dir() or folder.genesis.is_file() or folder.ledger.is_file()):
        raise InputError(f"{root} is not a run's folder: it has no {folder.log.name}/ in it")
    return folder


def require_room(scratch: Path, *copied: Path) -> None:
    needed, free = 0, shutil.disk_usage(scratch).free
    for path in copied:
        with contextlib.suppress(FileNotFoundError):
            needed += path.stat().st_size
    if needed > free:
        raise InputError(
            f"{copied[0]} needs {needed / 1e9:,.1f} GB of temporary space, and {scratch.parent}"
            f" has {free / 1e9:,.1f} GB free. Set TMPDIR to a larger disk"
        )


def read_log(
    folder: RunFolder, verdict: Verdict, topics: Collection[Topic] = LEDGER_FIRST
) -> Iterator[tuple[Topic, bytes]]:
    """Each topic's records, up to any cut or damage, which goes into the verdict."""
    for topic in topics:
        path = topic_path(folder.log, topic)
        name = str(path.relative_to(folder.root))
        if not path.is_file():
            if topic is not Topic.PROOF:  # Only the genesis tells whether a run has one.
                verdict.lack_file(name)
            continue
        try:
            for record in read_records(path, topic):
                yield topic, record.value
        except CutLogError as cut:
            detail = f"it ends within a record, after byte {cut.position + len(MAGIC)}"
            verdict.lack(Finding("cut_file", detail, place=name))
        except DamagedLogError as damage:
            verdict.fail(_damage_finding(damage, name))


def _damage_finding(damage: DamagedLogError, name: str) -> Finding:
    """With the sender that the damaged record still claims, if it can be read at all."""
    start, problem = damage.position + len(MAGIC), str(damage).rpartition(": ")[2]
    place = f"{name} at byte {start}"
    with damage.path.open("rb") as file:
        file.seek(start)
        length = int.from_bytes(file.read(len(frame(b"")))[:4], "little")
        value = file.read(min(length, limits.MAX_EVENT_BYTES))
    try:
        event = parse(value)
    except RefusedError:
        return Finding("damaged_log", problem, place=place)
    return Finding("damaged_log", problem, event.round, kind_of(event), event.sender, place)


class StoredVectors(VectorFolder):
    def has(self, ref: VectorRef) -> bool:
        """A file that is cut short is missing in part, which is not the same as wrong."""
        path = self.path(ref)
        return path.is_file() and path.stat().st_size >= ref.size

    def rounds(self) -> list[int]:
        folders = self.folder.iterdir() if self.folder.is_dir() else ()
        return sorted({int(each.name) for each in folders if ROUND_NAME.fullmatch(each.name)})

    def all_files(self) -> Iterator[Path]:
        for round in self.rounds():
            yield from self.files(round)

    def files(self, round: int) -> list[Path]:
        folder = self.round_folder(round)
        found = folder.iterdir() if folder.is_dir() else ()
        return sorted(path for path in found if VECTOR_NAME.fullmatch(path.name) and path.is_file())


def delete_files(paths: Iterable[Path]) -> None:
    """Each deletion waits for the disk, so many at once are about ten times as fast."""
    remaining = iter(paths)
    with ThreadPoolExecutor(_DELETING_THREADS) as pool:
        while batch := list(itertools.islice(remaining, 64 * _DELETING_THREADS)):
            list(pool.map(Path.unlink, batch))


def matches_its_name(vector_file: Path, most_bytes: int) -> bool:
    if vector_file.stat().st_size > most_bytes:
        return False
    chunk_digests = blake3()
    with vector_file.open("rb") as file:
        while chunk := file.read(limits.CHUNK_BYTES):
            chunk_digests.update(blake3(chunk).digest())
    return vector_file.suffix == f".{chunk_digests.hexdigest()[:32]}"
