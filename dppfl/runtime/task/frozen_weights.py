"""Gives every party the founder's frozen weights, bit for bit.

Each party builds them itself, and processors round differently as they draw random layers.
"""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dppfl.learning.user_task import blame
from dppfl.protocol.contract.values import Charter
from dppfl.protocol.model import frozen_digest
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import TakesFrozenWeights, Task, offers
from dppfl.storage.model_file import load_weights
from dppfl.storage.private_folder import FROZEN_WEIGHTS

Tensors = Mapping[str, NDArray[Any]]

MOST_BYTES_TO_COPY = 16 * 1024 * 1024  # Past this, a copy for each party costs too much.
_ROUNDING = 1e-2  # Of a tensor's length. One step of bfloat16 is under this.


def copy_if_small(founders: Path, target: Path) -> None:
    if founders.is_file() and founders.stat().st_size <= MOST_BYTES_TO_COPY:
        shutil.copyfile(founders, target)


def settle_frozen_weights(
    task: Task, own: Tensors, charter: Charter, files: Sequence[Path]
) -> Tensors:
    """The frozen weights that the task trains with from now on. The founder's may be in `files`."""
    if frozen_digest(own) == charter.frozen:
        return own
    problem = "the task's frozen weights differ from those that the run began with"
    founders = _founders(charter, files)
    if founders is None:
        raise InputError(
            f"{problem}. If the task draws them at random, it needs the same seed, and processors"
            f" of different kinds still round differently: copy the operator's {FROZEN_WEIGHTS}"
            f" to {files[0]}, or have the task load its frozen layers from a file"
        )
    for name in sorted(own.keys() | founders.keys()):
        if name not in own or name not in founders or not _is_near(own[name], founders[name]):
            raise InputError(
                f"{problem}, at tensor {name!r}. If they are drawn at random, they need the same"
                " seed, and the run's seed does not reach a model that was made before the run"
            )
    if not offers(task, TakesFrozenWeights):
        raise InputError(
            f"{problem}, by no more than another processor's rounding. Give the task a"
            " use_frozen_weights(weights) method, or have it load them from a file"
        )
    with blame("the task's use_frozen_weights() failed"):
        task.use_frozen_weights(founders)
    return founders


def _founders(charter: Charter, files: Sequence[Path]) -> Tensors | None:
    trained = {tensor.name for tensor in charter.tensors}
    for path in filter(Path.is_file, files):
        found = {name: each for name, each in load_weights(path).items() if name not in trained}
        if frozen_digest(found) == charter.frozen:
            return found
    return None


def _is_near(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    differs = ours != theirs  # The rest may hold infinities, as attention masks do.
    gap = np.linalg.norm(np.subtract(ours[differs], theirs[differs], dtype=np.float64))
    return bool(gap <= _ROUNDING * np.linalg.norm(theirs[np.isfinite(theirs)].astype(np.float64)))
