"""One portable file for a run: a plain tar of its folder, between a first and a last mark.

Masked vectors are noise and do not compress. So nothing is compressed, and an archive can never
unpack to more than its own size.
"""

import contextlib
import io
import os
import re
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dppfl.audit.log_files import (
    EARLIER_MODEL_NAME,
    LEDGER_FIRST,
    ROUND_NAME,
    VECTOR_NAME,
    StoredVectors,
    delete_files,
    require_room,
)
from dppfl.audit.source_ledgers import settled_copy
from dppfl.bus.disk import topic_path
from dppfl.schemas import formats, limits
from dppfl.schemas.errors import InputError
from dppfl.storage.files import move_into_place, unfinished_path
from dppfl.storage.run_folder import RunFolder

FORMAT = b"dppfl archive %d\n" % formats.ARCHIVE
_ROOT = RunFolder(Path("run"))
_FIRST, _LAST = "run/archive-format", "run/archive-end"
_NUMBERED = re.compile(
    f"{_ROOT.vectors}/{ROUND_NAME.pattern}/{VECTOR_NAME.pattern}"
    f"|{_ROOT.root}/{EARLIER_MODEL_NAME.pattern}"
)


def _plain_files(folder: RunFolder) -> list[Path]:
    """In an order that leaves the copy of a live run without gaps."""
    topics = [topic_path(folder.log, topic) for topic in LEDGER_FIRST]
    others = [folder.ledger, folder.settings, folder.genesis, folder.model, folder.prune_mark]
    return topics + others


_PLAIN_NAMES = {str(path) for path in _plain_files(_ROOT)}


def write_archive(folder: RunFolder, target: Path) -> int:
    """Returns how many files it holds. Only the format's own files go in, so no stray secret."""
    files = 0
    try:
        unfinished_path(target).unlink(missing_ok=True)
        with unfinished_path(target).open("xb") as archive:
            _add(archive, _FIRST, io.BytesIO(FORMAT), len(FORMAT))
            for path in _files_of(folder):
                is_ledger = path == folder.ledger
                with (
                    settled_copy(path) if is_ledger else contextlib.nullcontext(path) as source,
                    source.open("rb") as file,
                ):
                    name = str(_ROOT.root / path.relative_to(folder.root))
                    _add(archive, name, file, os.fstat(file.fileno()).st_size)
                files += 1
            _add(archive, _LAST, io.BytesIO(), 0)
            archive.write(bytes(2 * tarfile.BLOCKSIZE))
        move_into_place(target)
    except OSError as error:
        raise InputError(f"cannot export {folder.root} to {target}: {error}") from None
    finally:
        with contextlib.suppress(OSError):
            unfinished_path(target).unlink()
    return files


def _files_of(folder: RunFolder) -> Iterator[Path]:
    def candidates() -> Iterator[Path]:
        yield from filter(os.path.lexists, _plain_files(folder))
        yield from (p for p in folder.root.iterdir() if EARLIER_MODEL_NAME.fullmatch(p.name))
        yield from StoredVectors(folder.vectors).all_files()

    for path in candidates():
        # A link in a stranger's folder could pull one of the exporter's own files in.
        if not stat.S_ISREG(path.lstat().st_mode):
            raise InputError(f"{path} is a link or a special file, so it is not exported")
        yield path


def _add(archive: BinaryIO, name: str, source: BinaryIO, size: int) -> None:
    header = tarfile.TarInfo(name)
    header.size = size
    header.mode = 0o644
    # GNU's format takes sizes past 8 GiB in a single header.
    archive.write(header.tobuf(tarfile.GNU_FORMAT))
    if not _copy(source, archive, size):
        raise OSError(f"{name} shrank while it was read")
    archive.write(bytes(-size % tarfile.BLOCKSIZE))


def _copy(source: BinaryIO, target: BinaryIO, size: int) -> bool:
    while size and (data := source.read(min(size, limits.CHUNK_BYTES))):
        size -= target.write(data)
    return not size


@contextlib.contextmanager
def unpacked(archive: Path) -> Iterator[RunFolder]:
    """The archive's run, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="dppfl-archive-") as scratch:
        try:
            with archive.open("rb") as file:
                _unpack(file, Path(scratch))
        except OSError as error:
            raise InputError(f"cannot unpack {archive}: {error}") from None
        except _BadArchiveError as error:
            raise InputError(f"{archive} {error}") from None
        folder = RunFolder(scratch / _ROOT.root)
        yield folder
        delete_files(StoredVectors(folder.vectors).all_files())


class _BadArchiveError(Exception):
    pass


def _unpack(archive: BinaryIO, scratch: Path) -> None:
    """Member by member, since `tarfile` would keep every header and follow any extension."""
    if archive.read(tarfile.BLOCKSIZE).partition(b"\0")[0] != _FIRST.encode():
        raise _BadArchiveError(
            "is not an archive that `dppfl export` made. If it is a run's folder, packed or"
            " compressed in another way, unpack it first"
        )
    if (found := archive.read(tarfile.BLOCKSIZE).rstrip(b"\0")) != FORMAT:
        raise _BadArchiveError(f"is damaged or of a later format: it begins {found!r:.40}")
    require_room(scratch, Path(archive.name))
    (scratch / _ROOT.log).mkdir(parents=True)
    while (member := _next_member(archive)).name != _LAST:
        name = member.name
        is_known = name in _PLAIN_NAMES or _NUMBERED.fullmatch(name)
        if not is_known or member.type != tarfile.REGTYPE or member.size < 0:
            raise _BadArchiveError(f"holds {name!r:.140}, which is no file of a run")
        path = scratch / name
        if path.exists():
            raise _BadArchiveError(f"holds {name} twice")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            if not _copy(archive, file, member.size):
                raise _BadArchiveError(f"is cut short, within {name}")
        archive.read(-member.size % tarfile.BLOCKSIZE)


def _next_member(archive: BinaryIO) -> tarfile.TarInfo:
    member = _next_header(archive)
    if member.type != tarfile.GNUTYPE_LONGNAME:
        return member
    long_name = archive.read(tarfile.BLOCKSIZE).partition(b"\0")[0].decode(errors="replace")
    member = _next_header(archive)
    member.name = long_name
    return member


def _next_header(archive: BinaryIO) -> tarfile.TarInfo:
    position, block = archive.tell(), archive.read(tarfile.BLOCKSIZE)
    try:
        return tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    except tarfile.HeaderError:
        problem = "cut short" if len(block) < tarfile.BLOCKSIZE else "damaged"
        raise _BadArchiveError(f"is {problem} at byte {position:,}") from None
