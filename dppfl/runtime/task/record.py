"""The settings that a task was last started with, so that a change does not go unnoticed."""

import inspect
import json
import numbers
from typing import Annotated, TypeGuard

import msgspec

from dppfl.learning.user_task import blame
from dppfl.schemas import formats
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import HasSettings, Task, offers
from dppfl.schemas.wire.primitives import Frozen
from dppfl.storage.files import write_atomically
from dppfl.storage.private_folder import PrivateFolder

# Each value is kept as JSON text, in which NaN equals itself.
Values = dict[str, str]
_UNSET = "null"


class _Stored(Frozen, frozen=True):
    format: Annotated[int, msgspec.Meta(ge=1, le=formats.TASK_RECORD)]
    settings: Values


def settings_of(task: Task) -> Values:
    """What the task declares, or else the numbers that it keeps from its constructor."""
    given: dict[str, object]
    if offers(task, HasSettings) and callable(task.settings):
        with blame("the task's settings() failed"):
            given = dict(task.settings())
    else:
        arguments = inspect.signature(type(task).__init__).parameters
        held = {name: inspect.getattr_static(task, name, None) for name in arguments}
        given = {name: value for name, value in held.items() if _is_number(value)}
    return {str(name): _as_text(value) for name, value in given.items()}


def _is_number(value: object) -> TypeGuard[numbers.Real]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _as_text(value: object) -> str:
    if _is_number(value):
        return repr(float(value)).removesuffix(".0")
    return json.dumps(value, default=str, ensure_ascii=False)


class TaskRecord:
    def __init__(self, private: PrivateFolder, settings: Values) -> None:
        self._path, self._now = private.task_record, settings
        try:
            self._before = msgspec.json.decode(self._path.read_bytes(), type=_Stored).settings
        except FileNotFoundError:
            self._before = settings
        except msgspec.DecodeError as error:
            raise InputError(
                f"{self._path} is damaged ({error}). If the task is unchanged, delete that file"
            ) from None

    def changes(self) -> list[str]:
        before, now = self._before, self._now
        return [
            f"`{name}` was {before.get(name, _UNSET):.80} and is {now.get(name, _UNSET):.80}"
            for name in sorted(before.keys() | now.keys())
            if before.get(name, _UNSET) != now.get(name, _UNSET)
        ]

    def save(self) -> None:
        write_atomically(
            self._path, msgspec.json.encode(_Stored(formats.TASK_RECORD, self._now)), 0o600
        )
