"""Notice rows that sum up the others. They are never dropped: the user is told."""

import re

import numpy as np
from numpy.typing import NDArray

from dppfl.learning.table_cells import Cells
from dppfl.learning.table_file import Table
from dppfl.learning.table_rows import MAX_FOOTER_ROWS
from dppfl.learning.table_text import fold, is_number, parse_number, unit_of
from dppfl.schemas.errors import InputError

_FOOT = 6  # In so many last rows, and in the first, one column's sum is evidence enough.
SUMS = "the sums of other rows"
FEWEST_TERMS = 4  # Fewer values may add up to the next by chance.
_AVERAGE = re.compile(r"\s*(average|avg|mean|total|overall)\b", re.IGNORECASE)


def summary_rows(table: Table) -> dict[int, str]:
    """The positions of the rows that are evidently made of the others, and what each holds."""
    size = len(table)
    if size < 3 or table.file.footer_rows == 0:
        return {}
    foot = list(range(max(2, size - _FOOT), size))
    averages = [row for row in foot if _is_called_average(table, row)]
    filled, sums, means = np.zeros((3, size), np.int32)
    for name in table.names:
        if table.places[fold(name)] not in table.header.numeric:
            continue
        if table[name].dtype.kind not in "iuf" and size > 2000 and not averages:
            # Text is slow to read, so only where an end of the column towers over a sample.
            sample = np.abs(np.nan_to_num(_values(table.take(np.r_[0, foot, 1:200]), name)))
            if sample.argmax() > len(foot):
                continue
        values = _values(table, name)
        present = np.isfinite(values)
        filled += present
        values = np.where(present, values, 0)
        sums[_running_totals(values)] += 1
        if np.abs(values).argmax() == 0 and size - 1 in _running_totals(values[::-1]):
            sums[0] += 1
        for row in averages:
            if present[row] and len(above := values[:row][present[:row]]):
                means[row] += abs(values[row] - above.mean()) < 0.02 * above.std()
    evident, ends = (sums > 1) & (2 * sums > filled), [0, *foot]
    evident[ends] = (sums[ends] > 0) & (3 * sums[ends] >= filled[ends])
    found = dict.fromkeys(np.flatnonzero(2 * means > filled).tolist(), "the means of other rows")
    return found | dict.fromkeys(np.flatnonzero(evident).tolist(), SUMS)


def note_rows(table: Table, label: str) -> dict[int, str]:
    """Where the label's column is the first, a note at the foot would become a class."""
    found = {}
    if table.places[fold(label)] == 0 and table.header.width > 1 and table.file.footer_rows != 0:
        for row in range(len(table) - 1, max(0, len(table) - MAX_FOOTER_ROWS), -1):
            first, *others = table.frame.iloc[row].fillna("").astype(str).str.strip()
            if (
                any(others)
                or is_number(first)
                or (table[label] == table[label].iloc[row]).sum() > 1
            ):
                break
            found[row] = "nothing but a label that no other row has"
    return found


def not_data(table: Table, position: int, what: str) -> InputError:
    row = table.frame.index[position]
    return InputError(
        f"{table.file.path}, row {row} holds {what}."
        f"{table.footer_advice(row) or ' Delete such rows.'} "
        f"If it is data, set {table.file.setting('footer_rows')} = 0."
    )


def _is_called_average(table: Table, row: int) -> bool:
    """A category of that name would be in other rows too."""
    return any(
        isinstance(cell, str) and _AVERAGE.match(cell) and (table.frame[at] == cell).sum() == 1
        for at, cell in enumerate(table.frame.iloc[row])
    )


def _running_totals(values: NDArray[np.float64]) -> list[int]:
    """Where a value is the sum of several above it, and is larger than each of them."""
    terms, sums = min(FEWEST_TERMS, len(values) - 1), values.cumsum()
    rows = np.flatnonzero(np.abs(sums[:-1] - values[1:]) < 1e-3 * np.abs(values[1:])) + 1
    if not len(rows):
        return []
    tallest, counts = np.maximum.accumulate(np.abs(values)), (values != 0).cumsum()
    return list(rows[(tallest[rows] > tallest[rows - 1]) & (counts[rows - 1] >= terms)])


def _values(table: Table, name: str) -> NDArray[np.float64]:
    """The column's numbers, with NaN for whatever else it holds."""
    if table[name].dtype.kind in "iuf":
        return table[name].to_numpy(np.float64)
    cells = Cells.of(table, name)
    unit = unit_of(cells.texts[0]) if cells.texts else ""
    bare = (fold(text).removesuffix(unit) for text in cells.texts)
    values = [parse_number(text, table.decimal or ".") for text in bare]
    return cells.spread(np.array(values, dtype=float), np.nan)
