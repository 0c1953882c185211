"""Refuse the [table] settings that do not fit the files or the schema."""

from collections.abc import Collection, Sequence

from dppfl.learning.table.infer import MIN_PUBLISHED_ROWS
from dppfl.learning.table.reading.cells import Cells
from dppfl.learning.table.reading.file import Table
from dppfl.learning.table.reading.text import category_key, fold, quoted
from dppfl.learning.table.schema import Date, Schema
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.table import ROW_SETTINGS, TableSettings


def refuse_idle_settings(settings: TableSettings, *, has_csv: bool) -> None:
    """Not for a deployed client, which holds the founder's settings, used or not."""
    if settings.classes and settings.kind == "regression":
        raise InputError('table.classes cannot go with table.kind = "regression". Remove one.')
    if both := _folded(settings.classes) & _folded(settings.missing):
        raise InputError(f"{quoted(both)} is in both table.classes and table.missing.")
    files = {"": has_csv, "validation_": settings.validation, "holdout_": settings.holdout}
    for prefix, given in files.items():
        for name in (prefix + name for name in ROW_SETTINGS):
            if not given and getattr(settings, name) is not None:
                other = f" For the validation file, set table.validation_{name}."
                raise InputError(
                    f"table.{name} is for the file `{prefix[:-1] or 'csv'}`, and none is given."
                    + ("" if prefix else other)
                )


def refuse_other_schema(
    settings: TableSettings, schema: Schema, tables: Sequence[Table], validation: Table | None
) -> None:
    """Trained weights keep their schema, so a setting that shapes it can only agree with it."""

    def keys(values: Collection[object]) -> set[str]:
        return {category_key(str(value), case_sensitive=schema.case_sensitive) for value in values}

    classes = schema.classes or ()
    fixed: dict[str, object] = {
        "kind": "classification" if classes else "regression",
        "model": "mlp" if schema.hidden else "linear",
        "case_sensitive": schema.case_sensitive,
    }
    if settings.model != "linear":
        fixed["hidden"] = schema.hidden
    for name, value in fixed.items():
        if getattr(settings, name) not in (getattr(TableSettings(), name), value):
            raise _fixed(name, f"has {name} = {str(value).lower()}")
    if settings.classes and keys(settings.classes) != keys(classes):
        raise _fixed("classes", f"has the classes {quoted(classes)}" if classes else "has none")

    kinds = {fold(c.name): "dates" if isinstance(c, Date) else "numeric" for c in schema.quantities}
    kinds |= {fold(c.name): "categorical" for c in schema.categories}
    kinds[fold(schema.label.name)] = "the label"
    for setting in ("numeric", "categorical", "ignore"):
        for name in getattr(settings, setting):
            kind = kinds.get(fold(name))
            if kind not in (None, setting):
                raise _fixed(setting, f"reads {name!r} as {kind}")
            # Only the validation rows show why the schema lacks a column.
            if kind is None and validation is not None and setting != "ignore":
                if not any(name in table for table in tables):
                    validation.require([name], f"table.{setting}")
                if not _too_sparse(validation, name):
                    raise _fixed(setting, f"leaves out {name!r}")


def _too_sparse(table: Table, name: str) -> bool:
    return (
        name in table and Cells.of(table, name, quantity=True).counts().sum() < MIN_PUBLISHED_ROWS
    )


def _folded(values: Collection[object]) -> set[str]:
    return {fold(str(value)) for value in values}


def _fixed(setting: str, fact: str) -> InputError:
    return InputError(
        f"table.{setting} cannot apply: the model's schema was fixed when its training began, "
        f"and {fact}. Make the setting agree with that, or train a new model."
    )
