"""Imports a user's task file under a name by which any other process can import it too.

Pickle sends a class to a worker as the name of its module. A file's own name will not do: it may be
taken, as `random` is, or belong to two files. So the module is a child of this one, named after the
file's whole path, and a worker that imports this module learns to find such children.
"""

import importlib
import importlib.util
import os
import pkgutil
import re
import site
import sys
import threading
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

__path__: list[str] = []  # Only a package can have children.
_PREFIX = f"{__name__}."

_task_folders: set[str] = set()
_importing = threading.RLock()  # One thread must not remove the module that another is running.


def is_dppfls_own(module: str) -> bool:
    return module.startswith("dppfl.") and not module.startswith(_PREFIX)


def import_task_file(path: Path) -> ModuleType:
    """Runs the file anew, since it may have been edited."""
    file = path.resolve()
    spelt = re.sub(rb"[^A-Za-z0-9]", lambda found: b"_%02x" % ord(found[0]), os.fsencode(file))
    name = _PREFIX + spelt.decode()
    with _importing:
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        _put_on_path(file, may_pass_libraries=True)
        return importlib.import_module(name)


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        spelt = name.removeprefix(_PREFIX).encode()
        file = os.fsdecode(re.sub(rb"_(..)", lambda found: bytes([int(found[1], 16)]), spelt))
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # A worker has imported too little to tell which libraries its parent has kept in front.
        _put_on_path(Path(self.path), may_pass_libraries=False)
        module.__package__ = ""  # As for a script, which has no relative imports.
        super().exec_module(module)


def _put_on_path(file: Path, *, may_pass_libraries: bool) -> None:
    """As for a script, the file's neighbours come first, but for two exceptions.

    The file must not stand in for a library of its own name. And a worker, which starts from this
    path alone, must find the modules that this process has imported already.
    """
    folder = str(file.parent)
    standard = str(Path(os.__file__).parent)
    known = (standard, f"{standard}/lib-dynload", site.getusersitepackages())
    libraries = [entry for entry in sys.path if entry in (*known, *site.getsitepackages())]
    if folder in libraries:
        return
    _forget_other_neighbours(folder)
    _task_folders.add(folder)

    beside = {each.name for each in pkgutil.iter_modules([folder])} & sys.modules.keys()
    in_use = {name for name in beside if not _is_from(folder, name)}
    stay_ahead = {
        next((entry for entry in libraries if PathFinder.find_spec(name, [entry])), None)
        for name in (file.stem, *in_use)
    }
    if not may_pass_libraries and folder in sys.path:
        stay_ahead.update(set(libraries) & set(sys.path[: sys.path.index(folder)]))
    rest = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    place = max((rest.index(entry) + 1 for entry in stay_ahead if entry), default=0)
    ahead = [entry for entry in rest[:place] if entry not in _task_folders]
    sys.path[:] = [*ahead, folder, *(entry for entry in rest if entry not in ahead)]
    if in_use & sys.stdlib_module_names and file.parent == Path.cwd():
        os.environ["PYTHONSAFEPATH"] = "1"  # Or a new worker would look here first as it starts.


def _forget_other_neighbours(folder: str) -> None:
    """Two tasks may each have a neighbour of one name, and each must get its own."""
    others, names = _task_folders - {folder}, list(sys.modules)
    theirs = {_top(name) for other in others for name in names if _is_from(other, name)}
    taken = {top for top in theirs - {"dppfl", "__main__"} if PathFinder.find_spec(top, [folder])}
    for name in names:
        if _top(name) in taken:
            del sys.modules[name]


def _is_from(folder: str, name: str) -> bool:
    # From its dict, since a lazy module answers other questions by importing more.
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return str(file).startswith((f"{folder}/{_top(name)}.", f"{folder}/{_top(name)}/"))


def _top(name: str) -> str:
    return name.partition(".")[0]


sys.meta_path.insert(0, _Finder())
