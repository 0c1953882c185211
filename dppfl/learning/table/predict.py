"""Apply a trained table model to new rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from dppfl.learning.table import model
from dppfl.learning.table.reading.file import Table, is_parsed, read_table
from dppfl.learning.table.reading.text import fold, is_number
from dppfl.learning.table.reading.totals import SUMS, not_data, summary_rows
from dppfl.learning.table.schema import Classes, Rows, Schema
from dppfl.schemas.errors import InputError
from dppfl.schemas.scores import score_value
from dppfl.schemas.settings.table import TableSettings
from dppfl.schemas.task import Weights
from dppfl.storage.agent_layout import AgentLayout, is_agent_folder
from dppfl.storage.model_file import METADATA_KEY
from dppfl.storage.run_folder import RunFolder

_FEWEST_ROWS_WITH_TOTALS = 5  # Among fewer, even a row called "Total" may be data.
_STARTS_FORMULA = frozenset("=+-@\t\r")


@dataclass(frozen=True)
class Predictions:
    table: Table
    columns: dict[str, NDArray[Any]]  # The new columns, by name.
    doubts: list[str]
    score: str | None  # If the rows came with their labels.


def load_model(path: Path) -> tuple[Schema, Weights]:
    """`path` is a model file, a run's folder, or the folder of a deployed agent."""
    run = AgentLayout(path).run if is_agent_folder(path) else RunFolder(path)
    file = run.model if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"{file} is missing. Name a finished run's folder, or its model file.")
    try:
        with safe_open(file, framework="numpy") as stored:
            schema = Schema.from_text((stored.metadata() or {}).get(METADATA_KEY, ""), str(file))
            weights = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} is not a model file: {error}") from None
    if {name: tensor.shape for name, tensor in weights.items()} != model.shapes(schema):
        raise InputError(f"The tensors in {file} do not fit its table schema.")
    return schema, weights


def predict_file(model_path: Path, rows_file: Path, settings: TableSettings) -> Predictions:
    schema, weights = load_model(model_path)
    label = schema.label
    table = read_table(
        settings.file(rows_file), schema.reading(settings), label.name, schema.features
    )
    rows = schema.encode(table, labelled=False)
    outputs = model.predict(schema, weights, rows).astype(np.float64)
    columns: dict[str, NDArray[Any]]
    if isinstance(label, Classes):
        columns = {"prediction": np.array(label.values, dtype=object)[outputs.argmax(axis=1)]}
        for value, probability in zip(label.values, outputs.T, strict=True):
            columns[f"probability_{value}"] = probability.round(6)
    else:
        digits = 5 - int(np.floor(np.log10(label.scale)))
        columns = {"prediction": (label.mean + label.scale * outputs[:, 0]).round(digits)}
    # The input may be an earlier output, and a table has no two columns of one name.
    while any(fold(name) in table.places for name in columns):
        columns = {f"new_{name}": values for name, values in columns.items()}

    doubts = schema.doubts(rows)
    for position, what in sorted(summary_rows(table).items()):
        if what == SUMS and len(table) >= _FEWEST_ROWS_WITH_TOTALS:
            raise not_data(table, position, what)
        row = table.frame.index[position]
        doubts.append(f"row {row} holds {what}, and has a prediction too.{table.row_advice(row)}")
    score = _score(schema, weights, rows, table) if label.name in table else None
    return Predictions(table, columns, doubts, score)


def _score(schema: Schema, weights: Weights, rows: Rows, table: Table) -> str | None:
    try:
        rows = schema.with_targets(rows, table)
    except InputError as error:  # New rows need no label that the model knows.
        return f"No {schema.score_name}: {error}"
    if not (known := rows[~np.isnan(rows.targets)]):
        return None
    name, value = schema.score_name, model.score(schema, weights, known)
    shown = "none, since the label never varies" if value is None else score_value(name, value)
    return f"{name.capitalize()} on the {len(known):,} rows that have a label: {shown}"


def write_csv(predictions: Predictions, output: TextIO) -> None:
    """Write the rows as they were written, with the same separator, and the new columns."""
    table, separator = predictions.table, predictions.table.header.separator
    width = table.header.width
    added = pd.DataFrame(predictions.columns)
    added.isetitem(0, _as_text(added.iloc[:, 0].to_numpy()))
    header = _as_text(np.array([*table.header.cells[:width], *added.columns], dtype=object))
    options: dict[str, Any] = {
        "sep": separator,
        "decimal": table.decimal or ("," if separator == ";" else "."),
        "header": False,
        "index": False,
        "lineterminator": "\r\n",  # With "\n", a lone "\r" in a cell would not be quoted.
    }
    pd.DataFrame([header]).to_csv(output, **options)
    risky = [place for place in range(width) if _may_hold_formulas(table.frame[place])]
    for chunk in table.as_written():
        for place in risky:
            chunk[place] = _as_text(chunk[place].to_numpy())
        pd.concat([chunk, added.loc[chunk.index]], axis=1).to_csv(output, **options)


def _may_hold_formulas(column: "pd.Series[Any]") -> bool:
    return not is_parsed(column) and any(cell[:1] in _STARTS_FORMULA for cell in column.unique())


def _as_text(cells: NDArray[Any]) -> NDArray[Any]:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    if cells.dtype != object:
        return cells
    return np.array(
        [
            f"'{cell}"
            if cell[:1] in _STARTS_FORMULA and len(cell) > 1 and not is_number(cell)
            else cell
            for cell in cells
        ],
        dtype=object,
    )
