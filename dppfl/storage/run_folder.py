"""Where things lie in a run's folder. It holds no secret."""

import os
from dataclasses import dataclass
from pathlib import Path

from dppfl.bus.disk import sync_folder


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def settings(self) -> Path:
        return self.root / "run.toml"

    @property
    def genesis(self) -> Path:
        return self.root / "genesis"

    @property
    def log(self) -> Path:
        return self.root / "log"

    @property
    def vectors(self) -> Path:
        return self.log / "vectors"

    @property
    def ledger(self) -> Path:
        return self.root / "ledger.sqlite"

    @property
    def model(self) -> Path:
        return self.root / "model.safetensors"


def unfinished_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.unfinished")


def move_into_place(path: Path) -> None:
    """Let the file at `unfinished_path` take this one's place, whole or not at all."""
    with unfinished_path(path).open("rb") as file:
        os.fsync(file.fileno())
    unfinished_path(path).replace(path)
    sync_folder(path.parent)


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    unfinished_path(path).unlink(missing_ok=True)  # A link left there could lead anywhere.
    unfinished_path(path).touch(mode, exist_ok=False)
    unfinished_path(path).write_bytes(data)
    move_into_place(path)
