"""Dropping old rounds' vectors, once an audit has recomputed the models that rest on them."""

import contextlib
import errno
import shutil
import tempfile
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from dppfl.audit.audited_round import AuditedRound
from dppfl.audit.folder import FolderAudit
from dppfl.audit.log_files import StoredVectors, delete_files
from dppfl.audit.prune_mark import mark_pruned, pruned_through
from dppfl.audit.verdict import printable
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Pruning:
    """What a sound log can do without."""

    folder: RunFolder
    through_round: int  # −1 if nothing is old enough.
    files: list[Path]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def carry_out(self) -> None:
        if self.through_round < 0:
            return
        # The mark goes first, so that an interruption leaves nothing that looks lost.
        files = iter(self.files)
        while not self._mark():
            if (path := next(files, None)) is None:
                raise RunError(f"the disk is too full to mark {self.folder.root} as pruned")
            path.unlink()
        delete_files(files)
        for round_folder in {path.parent for path in self.files}:
            with contextlib.suppress(OSError):  # It still holds a model.
                round_folder.rmdir()

    def _mark(self) -> bool:
        try:
            mark_pruned(self.folder, self.through_round)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return False
            raise
        return True


def plan_pruning(audit: FolderAudit, keep: int, *, keep_models: bool) -> Pruning:
    """Audit the run, and list the vectors of all but its last `keep` committed rounds."""
    # Each committed round, with the vectors that must outlast it.
    latest: deque[tuple[int, list[VectorRef]]] = deque(maxlen=keep + 1)
    folder = audit.folder
    vectors, kept = StoredVectors(folder.vectors), set()

    def note(audited: AuditedRound) -> None:
        standing = audited.state.standing
        if audited.model_check or not audited.number:
            latest.append((audited.number, list(standing.kept)))
            if keep_models:
                kept.add(vectors.path(standing.model))

    verdict = replace(audit, on_round=note, in_memory=not _has_scratch_room(folder)).run()
    if not verdict.is_whole_so_far:
        problem = verdict.failure or verdict.missing[-1]
        raise RunError(
            f"nothing was pruned, since the audit does not pass: {printable(str(problem))}"
        )
    through, lasting = latest[0] if latest else (0, [])
    if through < max(1, pruned_through(folder)):
        return Pruning(folder, -1, [])
    kept.update(map(vectors.path, lasting))
    files = [
        path
        for round in vectors.rounds()
        # A link could lead out of the run's folder.
        if round <= through and not vectors.round_folder(round).is_symlink()
        for path in vectors.files(round)
        if path not in kept
    ]
    return Pruning(folder, through, files)


def _has_scratch_room(folder: RunFolder) -> bool:
    """A full disk is when pruning is needed most."""
    copied = [*folder.log.glob("*.log"), *folder.root.glob(f"{folder.ledger.name}*")]
    try:
        free = shutil.disk_usage(tempfile.gettempdir()).free
        return free > 2 * sum(path.stat().st_size for path in copied)
    except FileNotFoundError:  # No temporary folder takes a write.
        return False
