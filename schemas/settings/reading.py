"""From TOML files, options and keywords to settings.

Each source gives a table with absolute paths. `merged` ranks the tables, and `convert_settings`
checks the result against the settings of a run, an agent, a scenario or a peer.
"""

import contextlib
import difflib
import functools
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, TypeVar

import msgspec
from msgspec.inspect import DictType, LiteralType, Metadata, StructType, Type, UnionType, type_info

from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.agent import AgentSettings
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.wire.rules import Rules

MAX_SETTINGS_BYTES = 16 * 1024 * 1024

S = TypeVar("S")

_BACKSLASHES = "Write a Windows path with / or in 'single quotes'"
_TOML_SLIPS = {
    r"^\s*```": "Remove the code fence",
    "[\u00a0\u2009\u202f\u3000]": "That line has a no-break or other special space; retype it",
    "[“”„‘’]": "Use straight quotes",
    r'".*\\': _BACKSLASHES,
    r"^[^=]*:": "Write KEY = VALUE",
    r"=\s*-?\d+,\d": "Write numbers with a decimal point and no commas",
    r"=\s*(True|TRUE|False|FALSE|(?i:yes|no))\b": "Write true or false",
    r"=\s*(?!true|false)[A-Za-z./~]": "Put text in quotes",
}
# These have no false or 0, which is what people try first.
_HOW_TO_TURN_OFF = {
    "crowd": "1 turns the rule off",
    "outlier_ratio": "inf turns the rule off",
    "clip_ratio": "leave it out to shorten no update",
}


def read_toml(path: Path) -> dict[str, Any]:
    """A file's settings, with the paths in it taken from the file's own folder."""
    try:
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise InputError(f"{path} is larger than {MAX_SETTINGS_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        return with_absolute_paths(_with_plain_keys(tomllib.loads(text)), path.parent)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not TOML: {error}{_line_and_hint(text, error)}") from None
    except (OSError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"cannot read {path} as TOML in UTF-8: {error}") from None


def _line_and_hint(text: str, error: Exception) -> str:
    """The line itself is not shown, since it may hold a broker's password."""
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    return next((f". {hint}" for slip, hint in _TOML_SLIPS.items() if re.search(slip, line)), "")


def _with_plain_keys(table: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Let `Min-Clients` mean `min_clients`. Keys that are the user's own names stay as typed."""
    plain: dict[str, Any] = {}
    for key, value in table.items():
        name = re.sub(r"[- ]", "_", key.strip().lower())
        if name in plain:
            raise InputError(f"`{name}` is set twice")
        is_section = isinstance(value, dict) and depth == 0 and name != "willingness"
        plain[name] = _with_plain_keys(value, depth + 1) if is_section else value
    return plain


def with_absolute_paths(given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    settled = {k: dict(v) if isinstance(v, Mapping) else v for k, v in given.items()}
    for name in _path_settings():
        section, _, key = name.rpartition(".")
        table = settled.get(section) if section else settled
        if isinstance(table, dict) and key in table:
            table[key] = _absolute(name, table[key], folder)
    return settled


def _absolute(name: str, path: object, folder: Path) -> object:
    if isinstance(path, list | tuple):
        remedy = "Join the tables into one file" if name == "csv" else "Name one"
        raise InputError(f"`{name}` takes one path, not a list. {remedy}")
    if not isinstance(path, str | PurePath):
        return path
    if not str(path):
        raise InputError(f"`{name}` is empty; it must name a file or folder")
    if re.search(r"[\0-\x1f]", str(path)):  # Such as the \n of "C:\new".
        raise InputError(f"`{name}` holds a control character. {_BACKSLASHES}")
    return os.path.realpath(folder / os.path.expanduser(path))  # noqa: PTH111


@functools.cache
def _path_settings() -> list[str]:
    kinds = (*_kinds(Settings), *_kinds(AgentSettings))
    return sorted({name for name, kind in kinds if isinstance(kind, Metadata) and kind.extra})


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key within a section."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = {**result[key], **value} if both else value
    return result


def agreed(*layers: Mapping[str, Any], within: str = "") -> dict[str, Any]:
    """Joins layers of equal rank, such as a command's options, so that none may overrule."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            earlier = result.setdefault(key, value)
            if isinstance(earlier, Mapping) and isinstance(value, Mapping):
                result[key] = agreed(earlier, value, within=f"{within}{key}.")
            elif earlier is not value and earlier != value:
                raise InputError(f"`{within}{key}` is given two different values; give it once")
    return result


def parse_assignments(assignments: Iterable[str], option: str = "--set") -> dict[str, Any]:
    """`KEY=VALUE` or `SECTION.KEY=VALUE`. A value that is not TOML is taken as text."""
    layers = []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"{option} takes KEY=VALUE, not {assignment!r}")
        try:
            [value] = tomllib.loads(f"value = {text}").values()
        except ValueError:  # Also for further lines, which must not be lost.
            value = text
        for name in reversed(key.split(".")):
            value = {name: value}
        layers.append(_with_plain_keys(value))
    return agreed(*layers)


def from_options(
    assignments: Iterable[str], options: Mapping[str, Any], *, allow_plain: bool = False
) -> dict[str, Any]:
    """A command's `--set` assignments and named options, of which None means not given."""
    given = {name: value for name, value in options.items() if value is not None}
    plain = {"broker": {"allow_plain": True}} if allow_plain else {}
    layers = (parse_assignments(assignments), given, plain)
    return agreed(*(with_absolute_paths(layer, Path()) for layer in layers))


def with_rules_nested(given: Mapping[str, Any]) -> dict[str, Any]:
    if "rules" in given:
        raise InputError("unknown setting `rules`: write its keys at the top level")
    rules = {key: value for key, value in given.items() if key in Rules.__struct_fields__}
    return {key: value for key, value in given.items() if key not in rules} | {"rules": rules}


def parse_settings(given: Mapping[str, Any]) -> Settings:
    return convert_settings(with_rules_nested(given), Settings)


@contextlib.contextmanager
def errors_in(place: object) -> Iterator[None]:
    """Say in which file, or which part of one, a wrong setting stands."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def convert_settings(given: Mapping[str, Any], shape: type[S]) -> S:
    """Validate settings, and name the one that is wrong."""
    try:
        return msgspec.convert(
            msgspec.to_builtins(given, enc_hook=_plain_value), shape, strict=False
        )
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
    path = re.sub(r"^(`key` in )?`\$(\.rules)?\.?|`$|\[\.\.\.\]", "", place)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        close = difflib.get_close_matches(unknown[1], _known_keys(shape), n=1)
        hint = f"; did you mean `{close[0]}`?" if close else ""
        if path and close == [unknown[1]]:
            hint = f"; move it above the first [section], since it now falls under [{path}]"
        raise InputError(f"unknown setting `{path + '.' if path else ''}{unknown[1]}`{hint}")
    if choices := _known_keys(shape).get(path):
        problem += f"; choose one of {', '.join(choices)}"
    if path in _HOW_TO_TURN_OFF:
        problem += f"; {_HOW_TO_TURN_OFF[path]}"
    if problem.startswith("Expected `array`"):
        problem += '; write a list, as in ["a", "b"] or [-1]'
    raise InputError(f"setting `{path}`: {problem}" if path else problem)


def _plain_value(value: object) -> object:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # A NumPy number.
        return value.item()
    raise InputError(f"a {type(value).__name__} cannot be a setting's value")


def _known_keys(shape: Any) -> dict[str, tuple[str, ...]]:
    """Each setting's dotted name, with its choices if it has a fixed few."""
    known: dict[str, tuple[str, ...]] = {}
    for name, kind in _kinds(shape):
        known.setdefault(name, ())
        if isinstance(kind, LiteralType):
            known[name] = tuple(map(str, kind.values))
    return known


def _kinds(shape: Any) -> Iterator[tuple[str, Type]]:
    """Each setting's dotted name, with each type that it may have."""

    def walk(kind: Type, path: str) -> Iterator[tuple[str, Type]]:
        yield path, kind
        if isinstance(kind, UnionType):
            for option in kind.types:
                yield from walk(option, path)
        elif isinstance(kind, DictType):
            yield from walk(kind.value_type, path)
        elif isinstance(kind, StructType):
            prefix = "" if path in ("", "rules") else f"{path}."
            for each in kind.fields:
                yield from walk(each.type, prefix + each.name)

    return walk(type_info(shape), "")


def flattened(settings: Settings) -> dict[str, Any]:
    """The settings as users write them, so that `parse_settings` gives them back."""
    plain = msgspec.to_builtins(settings)
    return without_defaults(plain.pop("rules") | plain, {})


def without_defaults(table: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Also without None, which TOML cannot spell."""
    kept = ((key, value) for key, value in table.items() if value not in (None, defaults.get(key)))
    return {
        key: without_defaults(value, defaults.get(key) or {}) if isinstance(value, dict) else value
        for key, value in kept
    }
