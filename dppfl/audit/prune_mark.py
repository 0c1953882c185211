"""The note that `dppfl prune` leaves, so that later audits can tell pruned from lost."""

from typing import Annotated

import msgspec

from dppfl.schemas import formats
from dppfl.schemas.errors import InputError
from dppfl.schemas.wire.primitives import Count, Frozen
from dppfl.storage.files import write_atomically
from dppfl.storage.run_folder import RunFolder

_MOST_BYTES = 1024


class _Mark(Frozen, frozen=True):
    format: Annotated[int, msgspec.Meta(ge=1, le=formats.PRUNE_MARK)]
    through_round: Count


def pruned_through(folder: RunFolder) -> int:
    """The last round whose vectors were pruned, or −1."""
    path = folder.prune_mark
    if not path.is_file():
        return -1
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.read(_MOST_BYTES), type=_Mark).through_round
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a pruning mark of format 1: {error}") from None


def mark_pruned(folder: RunFolder, through_round: int) -> None:
    write_atomically(
        folder.prune_mark, msgspec.json.encode(_Mark(formats.PRUNE_MARK, through_round)) + b"\n"
    )
