"""The file that `--fabric` names. It is read as any other settings file is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.agent import AgentSettings
from dppfl.schemas.settings.fabric import FabricSettings
from dppfl.schemas.settings.reading import convert_settings, errors_in, read_toml
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.wire.rules import Rules

_OF_A_SETTINGS_FILE = {
    *Settings.__struct_fields__,
    *Rules.__struct_fields__,
    *AgentSettings.__struct_fields__,
    *("run_format", "agent_format"),
}


class _FabricFile(Struct):
    fabric: FabricSettings


def read_fabric_settings(path: Path) -> FabricSettings:
    """For a command that needs only a peer, so a run's or an agent's settings file serves too."""
    return peer_of(read_fabric_table(path, config=path), path)


def read_fabric_table(path: Path, config: Path | None) -> dict[str, Any]:
    """Other settings may stand in the file only if it is the command's `config` as well."""
    alone = config is None or config.resolve() != path.resolve()
    written = read_toml(path)
    if not isinstance(written.get("fabric"), dict):
        raise InputError(f"{path} has no [fabric] table")
    for key in sorted(written.keys() - ({"fabric"} if alone else _OF_A_SETTINGS_FILE)):
        remedy = "move it to the configuration file, or remove it"
        if key in FabricSettings.__struct_fields__:
            remedy = "move it below [fabric]"
        raise InputError(f"{path}: only the [fabric] table is read, so `{key}` is not; {remedy}")
    return {"fabric": written["fabric"]}


def peer_of(given: Mapping[str, Any], path: Path) -> FabricSettings:
    with errors_in(path):
        return convert_settings({"fabric": given["fabric"]}, _FabricFile).fabric
