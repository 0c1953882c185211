"""Settings that choose and shape the task."""

from msgspec import Struct


class TaskSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    task: str | None = None  # FILE.py:NAME
    data: str | None = None
    download: bool = False
    csv: str | None = None
    label: str | None = None
