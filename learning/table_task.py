"""The task behind `--csv FILE --label COLUMN`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import structlog
from numpy.typing import NDArray

from dppfl.learning import table_model
from dppfl.learning.splits import iid_split
from dppfl.learning.table_cells import Cells, category_key, numbers
from dppfl.learning.table_file import Table, fold, quoted, read_table
from dppfl.learning.table_infer import (
    infer_schema,
    is_classification,
    refuse_misspelt_classes,
    row_counters,
)
from dppfl.learning.table_schema import Classes, Rows, Schema
from dppfl.schemas.errors import InputError
from dppfl.schemas.table_settings import TableSettings
from dppfl.schemas.task import Context, Weights
from dppfl.schemas.task_settings import TaskSettings

MAX_SET_ASIDE_ROWS = 20_000  # Every client scores on them in every round.

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class TableTask:
    schema: Schema
    settings: TableSettings
    seed: int
    client_rows: Mapping[int, Rows]
    validation: Rows | None
    holdout: Rows | None
    notes: Sequence[str] = ()

    def initial_weights(self) -> Weights:
        return table_model.initial_weights(self.schema, self.seed)

    def train(self, weights: Weights, context: Context, /) -> Weights:
        rows = self.client_rows[context.client]
        return table_model.train(self.schema, weights, rows, self.settings, context)

    def evaluate(self, weights: Weights, /) -> float | None:
        return self._score(weights, self.validation)

    def holdout_score(self, weights: Weights, /) -> float | None:
        return self._score(weights, self.holdout)

    def samples(self, client: int, /) -> int:
        return len(self.client_rows[client])

    def metadata(self) -> str:
        return self.schema.to_text()

    def describe(self) -> str:
        schema = self.schema
        model = "A small neural network" if schema.hidden else "A linear model"
        kind = "a quantity, scored by R²"
        if isinstance(schema.label, Classes):
            kind = f"classes {quoted(schema.label.values, limit=5)}"
        rows = [f"{len(self.validation):,} validation rows"] if self.validation else []
        if self.client_rows:
            rows.insert(0, f"{sum(map(len, self.client_rows.values())):,} training rows")
        summary = (
            f"{model} for {schema.label.name!r} ({kind}) from {len(schema.quantities)} numeric "
            f"and {len(schema.categories)} categorical columns"
        )
        return "; ".join([summary, *rows, *self.notes])

    def _score(self, weights: Weights, rows: Rows | None) -> float | None:
        return None if rows is None else table_model.score(self.schema, weights, rows)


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
    expected = [label, *(schema.features if schema else ())]
    paths = (settings.csv, options.validation, options.holdout if client is None else None)
    tables = [
        None if path is None else read_table(path, options, expected=expected, label=label)
        for path in paths
    ]
    for table in filter(None, tables):
        table.require(expected, "the federation's schema")

    counters: set[str] = set()
    if schema:
        classification = isinstance(schema.label, Classes)
    elif source := tables[1] or tables[0]:
        counters = row_counters(source)
        if classification := is_classification(source, label, options):
            refuse_misspelt_classes(source, label, options)
    else:
        raise InputError(
            "`label` needs a table: `csv` for a trial, or table.validation for a deployment."
        )
    notes: list[str] = []
    training, validation, holdout = (
        None if table is None else _labelled(table, label, classification, notes)
        for table in tables
    )

    random = np.random.default_rng(seed)
    if client is None and training and not validation:
        aside = _set_aside(training, label, classification, options, random)
        training, validation = training.take(~aside), training.take(aside)
        holdout = holdout or validation  # A trial's clients are this module, and only ask a score.
    if schema is None:
        assert validation is not None
        schema, left_out = infer_schema(
            validation, label, options, classification=classification, counters=counters
        )
        notes += _left_out_notes(left_out)

    client_rows = {}
    if training is not None and client is not None:
        client_rows[client] = schema.encode(training)
        for doubt in schema.doubts(client_rows[client]):
            log.warning(f"{training.layout.path}: {doubt}")
    elif training is not None:
        client_rows = _shared_out(training, schema, clients, random)
    return TableTask(
        schema=schema,
        settings=options,
        seed=seed,
        client_rows=client_rows,
        validation=schema.encode(validation) if validation else None,
        holdout=schema.encode(holdout) if holdout else None,
        notes=notes,
    )


def _label(named: str | None, schema: Schema | None) -> str:
    if schema is None:
        if not named or not named.strip():
            raise InputError("A table needs `label` (--label COLUMN): the column to predict.")
        return named
    if named is not None and fold(named) != fold(schema.label.name):
        raise InputError(f"`label` is {named!r}, but the federation's is {schema.label.name!r}.")
    return schema.label.name


def _labelled(table: Table, label: str, classification: bool, notes: list[str]) -> Table:
    if classification:
        present = Cells.of(table, label).codes >= 0
    else:
        present = ~np.isnan(numbers(table, label))
    if not present.any():
        raise InputError(f"{table.layout.path} has no row with a value for the label {label!r}.")
    if present.all():
        return table
    notes.append(f"left out {(~present).sum():,} of {len(table):,} rows (no label)")
    return table.take(present)


def _set_aside(
    table: Table,
    label: str,
    classification: bool,
    settings: TableSettings,
    random: np.random.Generator,
) -> NDArray[np.bool_]:
    """Choose validation rows: the same share of each class, and at least one."""
    strata = np.zeros(len(table), np.intp)
    if classification:
        cells = Cells.of(table, label)
        keys = [category_key(text, case_sensitive=settings.case_sensitive) for text in cells.texts]
        strata = np.unique(keys, return_inverse=True)[1][cells.codes]
    share = min(settings.validation_fraction, MAX_SET_ASIDE_ROWS / len(table))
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
            f"{table.layout.path} has {len(table)} rows to train on, too few for {clients} clients."
        )
    rows = schema.encode(table)
    return {index: rows[part] for index, part in enumerate(iid_split(len(rows), clients, random))}


def _left_out_notes(reasons: Mapping[str, str]) -> list[str]:
    return [
        f"left out {quoted([name for name in reasons if reasons[name] == reason])} ({reason})"
        for reason in sorted(set(reasons.values()))
    ]
