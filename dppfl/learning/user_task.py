"""Load a task from a user's own file, named as FILE.py:NAME."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from dppfl.learning.task_files import import_task_file, is_dppfls_own
from dppfl.schemas.errors import DppflError, InputError
from dppfl.schemas.task import Task

_REQUIRED_METHODS = ("initial_weights", "train")
_PLUMBING = ("contextlib", "functools", "importlib")


def load_user_task(reference: str, **offered: Any) -> Task:
    """NAME is a task, or a class or function that makes one from any of the `offered` values."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f"`task` must look like FILE.py:NAME, not {reference!r}")
    module = _import_file(Path(file))
    if not hasattr(module, name):
        tasks = [key for key, value in vars(module).items() if not _missing_methods(value)]
        hint = f"; it defines the task {', '.join(tasks)}" if tasks else ""
        raise InputError(f"{file} defines no {name!r}{hint}")

    task, arguments = getattr(module, name), {}
    if inspect.isclass(task) or (callable(task) and _missing_methods(task)):
        arguments = _arguments_for(task, reference, offered)
        with blame(f"{reference} failed to make a task"):
            task = task(**arguments)
    if missing := _missing_methods(task):
        raise InputError(
            f"{reference} is not a task: {type(task).__name__} has no {' or '.join(missing)} method"
        )
    if offered.get("data") is not None and "data" not in arguments:
        raise InputError(
            f"`data` is set, but {reference} would ignore it: make {name} a function or class "
            "that takes an argument named `data`"
        )
    return cast(Task, task)


def _missing_methods(candidate: object) -> list[str]:
    return [name for name in _REQUIRED_METHODS if not callable(getattr(candidate, name, None))]


def _arguments_for(
    factory: Callable[..., Any], reference: str, offered: dict[str, Any]
) -> dict[str, Any]:
    arguments = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        required = parameter.default is parameter.empty
        if name == "data" and required and offered.get(name) is None:
            raise InputError(f"{reference} needs `data`: set it, or pass --data")
        if name in offered and (required or offered[name] is not None):
            arguments[name] = offered[name]
        elif required:
            raise InputError(
                f"{reference} needs an argument {name!r}; dppfl can pass only {', '.join(offered)}"
            )
    return arguments


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"the task file {path} does not exist")
    with blame(f"the task file {path} failed to import"):
        return import_task_file(path)


@contextmanager
def blame(what: str) -> Iterator[None]:
    """Report a failure of the user's code as bad input, with the frames that are theirs."""
    try:
        yield
    except DppflError:
        raise
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames and _is_ours(frames.tb_frame.f_globals.get("__name__", "")):
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        raise InputError(f"{what}:\n{trace.rstrip()}") from error


def _is_ours(module: str) -> bool:
    return is_dppfls_own(module) or module.partition(".")[0] in _PLUMBING
