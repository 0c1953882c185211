"""What RUN means to the commands that read one: a run's folder, an agent's folder or an archive."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dppfl.audit.archive import unpacked
from dppfl.audit.log_files import LEDGER_FIRST, StoredVectors, run_folder
from dppfl.audit.trust import Trust, read_checkpoint
from dppfl.identity.agent_folder import AgentFolder
from dppfl.protocol.contract.chain import Chain
from dppfl.runtime.log_copy import up_to_date
from dppfl.schemas.errors import InputError
from dppfl.schemas.limits import MAX_EVENT_BYTES
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.agent_layout import is_agent_folder
from dppfl.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from dppfl.audit.folder import FolderAudit


@contextlib.contextmanager
def open_run(run: str, topics: Sequence[Topic] = LEDGER_FIRST) -> Iterator[RunFolder]:
    """An agent's folder first gets what is new in the given topics from its broker."""
    path = Path(run)
    try:
        if path.is_file():
            with unpacked(path) as folder:
                yield folder
        else:
            yield run_folder(_with_news(path, topics))
    except BrokenPipeError:  # Output went to `head`, which click knows how to take.
        raise
    except OSError as error:
        raise InputError(str(error)) from None


@contextlib.contextmanager
def open_audit(run: str) -> Iterator["FolderAudit"]:
    """An audit of RUN on every core, for the command to add its options to and run."""
    from dppfl.audit.folder import FolderAudit  # Here, so that `dppfl status` starts sooner.
    from dppfl.runtime.workers import Workers

    with (
        open_run(run) as folder,
        contextlib.closing(Workers(StoredVectors(folder.vectors))) as workers,
    ):
        yield FolderAudit(folder=folder, each=workers.each)


def _with_news(path: Path, topics: Sequence[Topic]) -> Path:
    try:
        return up_to_date(path, topics)
    except InputError as error:
        if is_agent_folder(path) and (copy := AgentFolder(path).run).log.is_dir():
            raise InputError(f"{error}. What was copied earlier is in {copy.root}") from None
        raise


def read_trust(run: Path, federation: str | None = None, checkpoint: str | None = None) -> Trust:
    """What the user knows from elsewhere than the log."""
    fingerprint = entry = None
    if federation is not None:
        # OpenSSL prints "sha256 Fingerprint=AB:CD:…".
        digits = re.sub(r"[:\s]", "", federation.rpartition("=")[2])
        if not re.fullmatch("[0-9A-Fa-f]{64}", digits):
            raise InputError("--federation takes the 64 hex digits of the CA's SHA-256 fingerprint")
        fingerprint = bytes.fromhex(digits)
    if checkpoint is not None:
        try:
            with Path(checkpoint).open("rb") as file:
                entry = read_checkpoint(file.read(MAX_EVENT_BYTES + 1))
        except OSError as error:
            raise InputError(f"cannot read the checkpoint: {error}") from None
    if is_agent_folder(run):  # A party got its genesis when it enrolled.
        own = Chain.begin(AgentFolder(run).genesis).state.charter.federation
        return Trust(fingerprint or own, entry, own_copy=True)
    return Trust(fingerprint, entry)


def new_file(name: str) -> Path:
    """A path to write to, refused now if that could not work or would destroy something."""
    path = Path(name)
    if path.exists():
        raise InputError(f"{path} exists already; name a new file")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent} is not a folder")
    return path
