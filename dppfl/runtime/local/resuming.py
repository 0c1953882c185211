"""Which settings may differ when a run in one process goes on."""

import math

from msgspec.structs import replace

from dppfl.runtime.local.folder import OF_ONE_CALL
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.reading import flattened
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.wire.rules import Rules
from dppfl.storage.run_folder import RunFolder

_FREE_TO_CHANGE = (
    *OF_ONE_CALL,
    *("dropout", "member_dropout", "deadlines"),
    *("download", "broker", "fabric"),
)
_CHANGE_BY_EXTENDING = (
    *("rounds", "willingness"),
    *("task", "data", "csv", "label", "table", "mnist"),
)


def require_same_run(folder: RunFolder, founded: Rules, old: Settings, new: Settings) -> None:
    """`founded` are the rules on the run's ledger."""
    before, after = (flattened(_spelt_out(each, founded)) for each in (old, new))
    if new.fabric and not old.fabric:
        raise InputError(f"{folder.root} holds a run on the embedded ledger; name a new folder")
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) == after.get(key) or key in _FREE_TO_CHANGE:
            continue
        if key in _CHANGE_BY_EXTENDING and new.extend:
            continue
        if key == "outlier_ratio" and founded.announces_lengths:
            continue
        if key == "proofs" and founded.may_prove and after[key] == "always":
            continue
        name, was = _first_change(key, before.get(key), after.get(key))
        raise InputError(
            f"{folder.root} holds a run with another `{name}` ({was!r:.80});"
            f" {_way_out(key, founded)}name a new folder for a new run"
        )


def _spelt_out(settings: Settings, founded: Rules) -> Settings:
    """A rule that the settings leave open is as the founding settled it, or off."""
    given = settings.rules
    rules = replace(
        given,
        crowd=given.crowd or founded.crowd or 1,
        outlier_ratio=given.outlier_ratio or founded.outlier_ratio or math.inf,
        proofs=given.proofs or founded.proofs or "never",
        min_clients=given.min_clients or founded.quorum(settings.clients),
    )
    return replace(settings, rules=rules.as_founded(settings.clients))


def _way_out(key: str, founded: Rules) -> str:
    if key in _CHANGE_BY_EXTENDING:
        return "add --extend to go on with it, or "
    if key == "outlier_ratio":
        return "its clients announce no lengths, so "
    if key == "proofs":
        return "a run can only turn them on, so " if founded.may_prove else "it cannot prove, so "
    return ""


def _first_change(name: str, old: object, new: object) -> tuple[str, object]:
    """The whole name of a setting that differs, such as `server.momentum`, and its old value."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return name, old
    key = min(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return _first_change(f"{name}.{key}", old.get(key), new.get(key))
