"""The task behind `--csv FILE --label COLUMN`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import structlog
from msgspec.structs import replace
from numpy.typing import NDArray

from dppfl.learning.splits import iid_split
from dppfl.learning.table import model
from dppfl.learning.table.choices import refuse_idle_settings, refuse_other_schema
from dppfl.learning.table.infer import (
    has_codes_like_na,
    infer_schema,
    is_classification,
    refuse_misspelt_classes,
    row_counters,
)
from dppfl.learning.table.reading.cells import Cells, numbers
from dppfl.learning.table.reading.file import Table, read_table
from dppfl.learning.table.reading.text import MISSING, fold, quoted
from dppfl.learning.table.reading.totals import not_data, stray_rows, summary_rows
from dppfl.learning.table.schema import Classes, Rows, Schema
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.table import TableSettings
from dppfl.schemas.settings.task import TaskSettings
from dppfl.schemas.task import Context, Weights

MAX_SET_ASIDE_ROWS = 20_000  # Every client scores on them in every round.

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class TableTask:
    schema: Schema
    options: TableSettings
    seed: int
    client_rows: Mapping[int, Rows]
    validation: Rows | None
    holdout: Rows | None
    notes: Sequence[str] = ()

    def initial_weights(self) -> Weights:
        return model.initial_weights(self.schema, self.seed)

    def train(self, weights: Weights, context: Context, /) -> Weights:
        rows = self.client_rows[context.client]
        return model.train(self.schema, weights, rows, self.options, context)

    def evaluate(self, weights: Weights, /) -> float | None:
        return self._score(weights, self.validation)

    def holdout_score(self, weights: Weights, /) -> float | None:
        return self._score(weights, self.holdout)

    def samples(self, client: int, /) -> int:
        return len(self.client_rows[client])

    def score_name(self) -> str:
        return self.schema.score_name

    def settings(self) -> dict[str, str]:
        """The run's own settings name the files. These show a change in what the files hold."""
        parts: dict[str, Sequence[Rows | None]] = {
            "training rows": list(self.client_rows.values()),
            "validation rows": [self.validation],
            "holdout rows": [self.holdout if self.options.holdout else None],
        }
        return {name: _fingerprint(list(filter(None, rows))) for name, rows in parts.items()}

    def metadata(self) -> str:
        return self.schema.to_text()

    def describe(self) -> str:
        schema = self.schema
        subject = "A small neural network" if schema.hidden else "A linear model"
        kind = "a quantity, scored by R²"
        if isinstance(schema.label, Classes):
            kind = f"classes {quoted(schema.label.values, limit=5)}"
        rows = [f"{len(self.validation):,} validation rows"] if self.validation else []
        if self.client_rows:
            rows.insert(0, f"{sum(map(len, self.client_rows.values())):,} training rows")
        summary = (
            f"{subject} for {schema.label.name!r} ({kind}) from {len(schema.quantities)} numeric "
            f"and {len(schema.categories)} categorical columns"
        )
        return "; ".join([summary, *rows, *self.notes])

    def _score(self, weights: Weights, rows: Rows | None) -> float | None:
        return None if rows is None else model.score(self.schema, weights, rows)


def load_table_task(
    settings: TaskSettings, *, clients: int, seed: int, client: int | None, metadata: str | None
) -> TableTask:
    """Without `client`, `csv` is split for a trial. With it, `csv` is that client's own."""
    schema = Schema.from_text(metadata, "This federation") if metadata else None
    if client is not None and schema is None:
        raise InputError("This federation was not set up for a table, so `csv` cannot be used.")
    if client is not None and settings.csv is None:
        raise InputError("This client has no table. Set `csv` to its own file.")
    options = schema.reading(settings.table) if schema else settings.table
    label = _label(settings.label, schema)
    if client is None:
        refuse_idle_settings(settings.table, has_csv=settings.csv is not None)
    features = schema.features if schema else []
    common = options if client is None or schema is None else _for_common_file(options, schema)
    files = [
        (settings.csv, "", options),
        (options.validation, "validation_", common),
        (options.holdout if client is None else None, "holdout_", options),
    ]
    tables = [
        None if path is None else read_table(how.file(path, prefix), how, label, features)
        for path, prefix, how in files
    ]
    for table in filter(None, tables):
        table.require([label, *features], "the federation's schema")

    source = tables[1] or tables[0]
    classes: Sequence[object] | None  # Those known so far. None for a quantity.
    if schema:
        classes = schema.classes
    elif source:
        classes = options.classes if is_classification(source, label, options) else None
    else:
        raise InputError(
            "`label` needs a table: `csv` for a trial, or table.validation for a deployment."
        )
    labelled = [table and _labelled(table, label, classes, ask=not schema) for table in tables]
    notes = [line for table in labelled if table for line in table.losses()]
    training, validation, holdout = labelled

    random = np.random.default_rng(seed)
    if client is None and training and not validation:
        share = options.validation_fraction
        if share * len(training) > MAX_SET_ASIDE_ROWS:
            notes.append(f"validation_fraction is held to about {MAX_SET_ASIDE_ROWS:,} rows")
        aside = _set_aside(training, label, classes, share, random)
        training, validation = training.take(~aside), training.take(aside)
        holdout = holdout or validation  # A trial's clients are this module, and only ask a score.
    if schema is None:
        assert source is not None and validation is not None
        if classes is not None:
            refuse_misspelt_classes(source, label, options)
        counters = row_counters(source)
        schema, left_out = infer_schema(
            validation, label, options, classification=classes is not None, counters=counters
        )
    else:
        refuse_other_schema(settings.table, schema, list(filter(None, tables)), validation)
        # No refusal: a run cannot forget the setting, and may go on with a file without the column.
        absent = [name for name in options.ignore if not any(t and name in t for t in tables)]
        left_out = dict.fromkeys(absent, "in table.ignore, but in no file")
    notes += _left_out_notes(left_out, schema, options, training or validation)

    client_rows = {}
    if training is not None and client is not None:
        client_rows[client] = schema.encode(training)
        for doubt in schema.doubts(client_rows[client]):
            log.warning(f"{training.file.path}: {doubt}")
    elif training is not None:
        client_rows = _shared_out(training, schema, clients, random)
    scored = schema.encode(validation) if validation else None
    return TableTask(
        schema=schema,
        options=options,
        seed=seed,
        client_rows=client_rows,
        validation=scored,
        holdout=scored if holdout is validation else schema.encode(holdout) if holdout else None,
        notes=notes,
    )


def _for_common_file(own: TableSettings, schema: Schema) -> TableSettings:
    """A site's settings describe its own file. The founder's file gets them only if it must."""
    plain = replace(own, encoding="utf-8", separator=None, decimal=None, day_first=None)
    if plain == own or own.validation is None:
        return own
    name = schema.label.name
    try:
        table = read_table(own.file(own.validation, "validation_"), plain, name, schema.features)
        schema.encode(_labelled(table, name, schema.classes, ask=False))
    except InputError:
        return own
    return plain


def _label(named: str | None, schema: Schema | None) -> str:
    if schema is None:
        if not named or not named.strip():
            raise InputError("A table needs `label` (--label COLUMN): the column to predict.")
        return named
    if named is not None and fold(named) != fold(schema.label.name):
        raise InputError(f"`label` is {named!r}, but the federation's is {schema.label.name!r}.")
    return schema.label.name


def _labelled(table: Table, label: str, classes: Sequence[object] | None, *, ask: bool) -> Table:
    """The rows that have a label. With `ask`, the classes are still open."""
    reason = "no label"
    if classes is None:
        present = ~np.isnan(numbers(table, label))
    else:
        cells = Cells.of(table, label, real=classes)
        present = cells.codes >= 0
        if words := Cells.of(table.take(~present), label, real=MISSING).texts:
            reason += f": {quoted(words, limit=3)} means missing unless table.classes lists it"
        if "NA" in words and ask and not classes and has_codes_like_na(cells):
            raise table.bad_cell(
                label,
                int((table[label].str.strip() == "NA").argmax()),
                "can be a class or mean missing. List all the classes in table.classes, or add "
                "it to table.missing.",
            )
    if not present.any():
        raise InputError(f"{table.file.path} has no row with a value for the label {label!r}.")
    strays = stray_rows(table, label) if ask and classes == () else {}
    for position, what in sorted((strays | summary_rows(table)).items()):
        if present[position]:
            raise not_data(table, position, what)
    return table if present.all() else table.without(~present, reason)


def _set_aside(
    table: Table,
    label: str,
    classes: Sequence[object] | None,
    share: float,
    random: np.random.Generator,
) -> NDArray[np.bool_]:
    """Choose validation rows: the same share of each class, and at least one."""
    strata = np.zeros(len(table), np.intp)
    if classes is not None:
        cells = Cells.of(table, label, real=classes)
        keys = cells.category_keys(case_sensitive=table.settings.case_sensitive)
        strata = np.unique(keys, return_inverse=True)[1][cells.codes]
    share = min(share, MAX_SET_ASIDE_ROWS / len(table))
    sizes = np.bincount(strata)
    order = np.lexsort((random.random(len(table)), strata))
    rank = np.empty(len(table), np.intp)
    rank[order] = np.arange(len(table)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.asarray(rank < np.maximum(1, (share * sizes).round())[strata])


def _shared_out(
    table: Table, schema: Schema, clients: int, random: np.random.Generator
) -> dict[int, Rows]:
    if len(table) < clients:
        raise InputError(
            f"{table.file.path} has {len(table)} rows to train on, too few for {clients} clients."
        )
    rows = schema.encode(table)
    return {index: rows[part] for index, part in enumerate(iid_split(len(rows), clients, random))}


def _left_out_notes(
    reasons: Mapping[str, str], schema: Schema, settings: TableSettings, table: Table | None
) -> list[str]:
    """The columns that the model does not read, but for those that the user chose."""
    if table is not None:
        known = set(map(fold, [schema.label.name, *schema.features, *settings.ignore, *reasons]))
        others = [name for name in table.names if fold(name) not in known]
        unnamed = [
            f"column {at + 1}" for at in range(table.header.width) if not table.header.cells[at]
        ]
        reasons = (
            dict.fromkeys(others, "not in the schema")
            | dict.fromkeys(unnamed, "no name")
            | {**reasons}
        )
    return [
        f"left out {quoted([name for name in reasons if reasons[name] == reason])} ({reason})"
        for reason in sorted(set(reasons.values()))
    ]


def _fingerprint(parts: Sequence[Rows]) -> str:
    digest = hashlib.sha256()
    for rows in parts:
        for array in (rows.quantities, rows.slots, rows.targets):
            digest.update(np.nan_to_num(array, nan=np.inf).tobytes())  # NaN has many spellings.
    return f"{sum(map(len, parts)):,} rows with the digest {digest.hexdigest()[:16]}"
