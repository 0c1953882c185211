"""What RUN means to the commands that read one: a run's folder, an agent's folder or an archive."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from dppfl.audit.archive import unpacked
from dppfl.audit.log_files import LEDGER_FIRST, run_folder
from dppfl.bus.run_folder import RunFolder
from dppfl.runtime.mirror import up_to_date
from dppfl.schemas.errors import InputError
from dppfl.schemas.topics import Topic


@contextlib.contextmanager
def open_run(run: str, topics: Sequence[Topic] = LEDGER_FIRST) -> Iterator[RunFolder]:
    """An agent's folder first gets what is new in the given topics from its broker."""
    path = Path(run)
    try:
        if path.is_file():
            with unpacked(path) as folder:
                yield folder
        else:
            yield run_folder(up_to_date(path, topics))
    except BrokenPipeError:  # Output went to `head`, which click knows how to take.
        raise
    except OSError as error:
        raise InputError(str(error)) from None


def new_file(name: str) -> Path:
    """A path to write to, refused now if that could not work or would destroy something."""
    path = Path(name)
    if path.exists():
        raise InputError(f"{path} exists already; name a new file")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent} is not a folder")
    return path
