"""Check that a file's rows fit its header.

pandas would pad a short row, and let a stray quote swallow the rows under it, without a word.
"""

import csv
import re
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppfl.learning.table.reading.header import Header, split
from dppfl.learning.table.reading.text import fold
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.table import TableFile, TableSettings

MAX_FOOTER_ROWS = 20  # Further from the end, a message does not suggest a footer.


class DataRows(NamedTuple):
    texts: list[str]
    numbers: NDArray[np.intp]
    end: int  # The number of the file's last row that is not empty.
    left_out: dict[str, int]  # How many other rows there are, by reason.


def data_rows(
    file: TableFile, settings: TableSettings, header: Header, lines: list[str]
) -> DataRows:
    rows, widths = _rows(file, settings, header, lines)
    empty, repeated = _empty_and_repeated(header, rows)
    if repeated and not (settings.repeated_header or header.has_names(header.cells)):
        if header.width > 1:
            raise InputError(
                f"{file.path}, row {repeated[0] + 1} is the same as the header in row "
                f'{header.row}, but could be data. Set table.repeated_header to "skip" or "keep". '
                "If both rows are data, the header is missing."
            )
        repeated = []
    if settings.repeated_header == "keep":
        repeated = []

    keep = np.arange(len(rows)) >= header.row
    keep[empty] = False
    end = int(np.flatnonzero(keep).max(initial=0)) + 1
    keep[repeated] = False
    under = slice(header.row, header.row + (file.subheader_rows or 0))
    subheader = int(keep[under].sum())
    keep[under] = False
    footer = file.footer_rows
    if footer is None:
        # Lone cells under the last empty row are notes: they cannot be rows of this table.
        gap = max((index for index in empty if index < end), default=end)
        are_notes = header.width > 1 and (widths[gap:end][keep[gap:end]] == 1).all()
        footer = end - gap if are_notes and end - gap <= MAX_FOOTER_ROWS else 0
    left_out = {
        "above the header": header.row - 1,
        "subheader": subheader,
        "empty": len(empty),
        "the header again": len(repeated),
        "footer": int(keep[max(0, end - footer) :].sum()),
    }
    keep[max(0, end - footer) :] = False
    if not keep.any():
        cuts = [file.setting(f"{part}_rows") for part in ("subheader", "footer") if left_out[part]]
        besides = f" besides {' and '.join(cuts)}" if cuts else ""
        raise InputError(f"{file.path} has a header, but no rows of data{besides}.")
    data = DataRows(list(compress(rows, keep.tolist())), np.flatnonzero(keep) + 1, end, left_out)
    _refuse_other_widths(file, header, data, widths[keep])
    return data


def row_advice(file: TableFile, header: Header, row: int, end: int) -> str:
    """The setting that would leave the row out, if it is at either end of the table."""
    if row == header.row + (file.subheader_rows or 0) + 1:
        setting = f"{file.setting('subheader_rows')} = {row - header.row}"
        return f" If the row is not data, as with units or more names, set {setting}."
    if end - row >= MAX_FOOTER_ROWS:
        return ""
    setting = f"{file.setting('footer_rows')} = {end - row + 1}"
    return f" If the rows from here on are totals or notes, set {setting}."


def _rows(
    file: TableFile, settings: TableSettings, header: Header, lines: list[str]
) -> tuple[list[str], NDArray[np.intp]]:
    """Each row's text, which may span lines, and its number of cells."""
    if header.separator != " " and not any('"' in line for line in lines):
        return lines, np.fromiter(map(str.count, lines, repeat(header.separator)), np.intp) + 1
    rows, widths, start = [], [], 0
    reader = split([*lines, "\n"], header.separator)  # Only an open quote takes in the last one.
    for cells in reader:
        if start == len(lines):
            break
        own, start = lines[start : reader.line_num], reader.line_num
        rows.append("".join(own))
        widths.append(len(cells))
        if start > len(lines):
            raise InputError(f"{file.path}, row {len(rows)}: a quote is never closed.")
        if len(own) > 1 and not settings.multiline_cells and _swallows_rows(header, own):
            raise InputError(
                f"{file.path}, row {len(rows)}: a quote is not closed on its line, and makes one "
                f"row of {len(own):,} lines. Close it or remove it. If one cell does span those "
                "lines, set table.multiline_cells = true."
            )
    return rows, np.array(widths)


def _swallows_rows(header: Header, lines: list[str]) -> bool:
    try:
        next(split(lines, header.separator, strict=True))
    except csv.Error:
        return True
    return sum(header.fits(line.replace('"', "").split(header.separator)) for line in lines) > 1


def _empty_and_repeated(header: Header, rows: list[str]) -> tuple[list[int], list[int]]:
    names = [fold(name) for name in header.cells[: header.width]]
    first_word = re.split(r'[ "]', next(filter(None, header.cells)))[0]
    # A look at its start spares nearly every row from being split.
    start = re.compile(
        rf'[\s"{re.escape(header.separator)}]*+(\x1a?$|{re.escape(first_word)})', re.I
    )
    empty, repeated = [], []
    for index in compress(range(len(rows)), map(start.match, rows)):
        if index >= header.row:
            cells = next(split([rows[index].rstrip("\x1a")], header.separator))
            # A table of one column has "" for a missing value.
            if not "".join(cells).strip() and not (header.width == 1 and '"' in rows[index]):
                empty.append(index)
            elif all(map(str.__eq__, map(fold, cells), names)) and len(cells) >= len(names):
                repeated.append(index)
    return empty, repeated


def _refuse_other_widths(
    file: TableFile, header: Header, rows: DataRows, widths: NDArray[np.intp]
) -> None:
    """Empty cells may trail a row, but only as many as trail the header or most other rows."""
    usual = max(header.width, int(np.bincount(widths).argmax()))
    wrong = ~np.isin(widths, (header.width, len(header.cells), usual))
    for index in np.flatnonzero(~wrong & (widths > header.width)).tolist():
        text, trail = rows.texts[index], header.separator * (widths[index] - header.width)
        if not text.rstrip("\r\n").endswith(trail):
            wrong[index] = (
                "".join(next(split([text], header.separator))[header.width :]).strip() != ""
            )
    if not wrong.any():
        return
    index = int(wrong.argmax())
    problem = (
        f"the header has {header.width} cells, and this row only {widths[index]}. "
        "A missing value needs an empty cell."
        if widths[index] < header.width
        else f"there are more cells than the header in row {header.row} has names. Name every "
        f"column, and put quotes around a value that holds {header.separator!r}."
    )
    row = rows.numbers[index]
    advice = row_advice(file, header, row, rows.end)
    raise InputError(f"{file.path}, row {row}: {problem}{advice}")
