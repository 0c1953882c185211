"""Notice rows that fit the table but are not data. They are never dropped: the user is told."""

import re

import numpy as np
from numpy.typing import NDArray

from dppfl.learning.table.reading.cells import Cells
from dppfl.learning.table.reading.file import Table, is_parsed
from dppfl.learning.table.reading.text import fold, is_word, parse_number, unit_of
from dppfl.schemas.errors import InputError

SUMS = "the sums of other rows"

_FOOT = 6  # In so many last rows, and in the first, one column's sum is evidence enough.
_FEWEST_TERMS = 8  # Over all columns. Fewer values may add up to the next by chance.
_SUMMARY = re.compile(r"\s*(average|avg|mean|sum|(grand |sub)?totals?|overall)\b", re.IGNORECASE)


def summary_rows(table: Table) -> dict[int, str]:
    """The positions of the rows that are evidently made of the others, and what each holds."""
    size = len(table)
    if size < 3 or table.file.footer_rows == 0:
        return {}
    foot = list(range(max(2, size - _FOOT), size))
    named = [row for row in foot if _is_called_a_summary(table, row)]
    filled, sums, terms, means = np.zeros((4, size), np.int64)
    for name in table.names:
        if table.places[fold(name)] not in table.header.numeric:
            continue
        if not is_parsed(table[name]) and size > 2000 and not named:
            # Text is slow to read, so only where an end of the column towers over a sample.
            sample = np.abs(np.nan_to_num(_values(table.take(np.r_[0, foot, 1:200]), name)))
            if sample.argmax() > len(foot):
                continue
        values = _values(table, name)
        present = np.isfinite(values)
        filled += present
        values = np.where(present, values, 0)
        totals = _running_totals(values)
        if np.abs(values).argmax() == 0 and size - 1 in (upward := _running_totals(values[::-1])):
            totals[0] = upward[size - 1]
        for row, count in totals.items():
            sums[row] += 1
            terms[row] += count
        for row in named:
            if present[row] and len(above := values[:row][present[:row]]):
                means[row] += abs(values[row] - above.mean()) < 0.02 * above.std()
    terms[named] = _FEWEST_TERMS
    evident, ends = (sums > 1) & (2 * sums > filled), [0, *foot]
    evident[ends] = (sums[ends] > 0) & (3 * sums[ends] >= filled[ends])
    evident &= terms >= _FEWEST_TERMS
    found = dict.fromkeys(np.flatnonzero(2 * means > filled).tolist(), "the means of other rows")
    return found | dict.fromkeys(np.flatnonzero(evident).tolist(), SUMS)


def stray_rows(table: Table, label: str) -> dict[int, str]:
    """Units, a note or another header would each add a class of one row."""
    if table.file.footer_rows == 0 or table.settings.repeated_header == "keep":
        return {}
    classes = Cells.of(table, label)
    rows = np.flatnonzero(classes.spread(classes.counts(), 0) == 1)
    for name in table.names:
        if len(rows) and fold(name) != fold(label):
            cells = Cells.of(table, name, quantity=True)
            is_value = np.array([not is_word(fold(text)) for text in cells.texts], dtype=bool)
            rows = rows[cells.spread(is_value | (cells.counts() > 1), 0)[rows] == 0]
    return dict.fromkeys(rows.tolist(), "a label that no other row has, and no value like theirs")


def not_data(table: Table, position: int, what: str) -> InputError:
    row = table.frame.index[position]
    return InputError(
        f"{table.file.path}, row {row} holds {what}."
        f"{table.row_advice(row) or ' Delete such rows.'} "
        f"If it is data, set {table.file.setting('footer_rows')} = 0."
    )


def _is_called_a_summary(table: Table, row: int) -> bool:
    """A category of that name would be in other rows too."""
    return any(
        isinstance(cell, str) and _SUMMARY.match(cell) and (table.frame[at] == cell).sum() == 1
        for at, cell in enumerate(table.frame.iloc[row])
    )


def _running_totals(values: NDArray[np.float64]) -> dict[int, int]:
    """Where a value is the sum of those above it and larger than each, and of how many.

    None of them counts unless it towers: among signed values, a new record is often their sum.
    """
    sums, sizes = values.cumsum(), np.abs(values)
    rows = np.flatnonzero(np.abs(sums[:-1] - values[1:]) < 1e-3 * sizes[1:]) + 1
    if not len(rows):
        return {}
    height, counts = np.maximum.accumulate(sizes), (values != 0).cumsum()
    return {
        row: counts[row - 1] if sizes[row] > 2 * height[row - 1] else 0
        for row in rows[height[rows] > height[rows - 1]].tolist()
    }


def _values(table: Table, name: str) -> NDArray[np.float64]:
    """The column's numbers, with NaN for whatever else it holds."""
    if is_parsed(table[name]):
        return table[name].to_numpy(np.float64)
    cells = Cells.of(table, name)
    unit = unit_of(cells.texts[0]) if cells.texts else ""
    bare = (fold(text).removesuffix(unit) for text in cells.texts)
    values = [parse_number(text, table.decimal or ".") for text in bare]
    return cells.spread(np.array(values, dtype=float), np.nan)
