"""Find the row of a CSV file that names the columns, or say why that is unclear."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice, pairwise
from statistics import median_high
from typing import TYPE_CHECKING, NamedTuple, Self

from dppfl.learning.table.reading.text import NO_VALUE, fold, is_word, parse_number, quoted, tidy
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.table import TableFile

if TYPE_CHECKING:
    from _csv import Reader

MAX_ROWS_ABOVE_HEADER = 100

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 100


def split(lines: Iterable[str], separator: str, *, strict: bool = False) -> "Reader":
    """The rows' cells, as pandas splits them."""
    csv.field_size_limit(2**31 - 1)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


@dataclass(frozen=True)
class Header:
    separator: str
    row: int  # From 1, as a spreadsheet numbers it.
    cells: list[str]
    below: list[list[str]]  # Some of the other rows, folded.
    numeric: set[int]  # The columns in which those rows have numbers or dates.

    @classmethod
    def at(cls, rows: list[list[str]], index: int, separator: str) -> Self:
        cells = [tidy(cell) for cell in rows[index]]
        own = [fold(cell) for cell in cells]
        folded = (list(map(fold, row)) for row in rows[index + 1 :][:_SAMPLE_ROWS])
        below = [row for row in folded if row != own and any(row)]
        votes: Counter[int] = Counter()
        for row in below:
            for place, cell in enumerate(row):
                votes[place] += -2 if is_word(cell) else cell not in NO_VALUE
        return cls(separator, index + 1, cells, below, set(+votes))

    @property
    def width(self) -> int:
        """Without the empty cells that trailing separators make."""
        return max(place for place, name in enumerate(self.cells, 1) if name)

    def has_names(self, row: Sequence[str]) -> bool:
        """Whether the row has words in most of the numeric columns, and so cannot be data."""
        words = sum(is_word(fold(row[place])) for place in self.numeric if place < len(row))
        return 2 * words > len(self.numeric)

    def fits(self, row: Sequence[str]) -> bool:
        return len(row) >= self.width and not self.has_names(row)

    def is_data(self, label: str) -> bool:
        """Whether the supposed names are values like those below them."""
        if self.has_names(self.cells):
            return False
        words = {place: word for place, word in enumerate(map(fold, self.cells)) if is_word(word)}
        again = [w for at, w in words.items() if any(row[at : at + 1] == [w] for row in self.below)]
        if fold(label) in again or 2 * len(again) >= len(words) > 0:
            return True
        # Numbers can be names: years, wavelengths, or those that pandas gives.
        values = [parse_number(fold(cell).replace(",", "."), ".") for cell in self.cells]
        numbers = [value for value in values if value is not None]
        steps = {second - first for first, second in pairwise(numbers)}
        in_order = not steps or min(steps) * max(steps) > 0
        for place in (place for place, word in words.items() if word == fold(label)):
            column = [row[place] for row in self.below if place < len(row)]
            if place in self.numeric or (in_order and 2 * len(set(column)) <= len(column)):
                return False  # The label is a word over numbers, or over classes that it is not.
        if steps == {1} and len(numbers) > 2 and (numbers[0] == 0 or numbers[0] >= 1900):
            return False
        return bool(numbers or self.numeric)


class _Rank(NamedTuple):
    """How well a row would do as the header. Titles and wrong separators fill few cells."""

    names_found: int
    is_long_enough: bool
    usual_size: int
    is_full: bool
    earliness: int


def find_header(
    file: TableFile, lines: list[str], separator: str | None, label: str, features: Sequence[str]
) -> Header:
    """The header is the row that holds the label's name, and those of the features if known."""
    wanted = set(map(fold, [label, *features]))
    reach = (file.header_row or MAX_ROWS_ABOVE_HEADER) + _SAMPLE_ROWS
    readings = {mark: list(islice(split(lines, mark), reach)) for mark in separator or _SEPARATORS}
    ranks = {mark: list(_ranks(rows, wanted, file.header_row)) for mark, rows in readings.items()}
    if not features:  # Then the table has several columns, whatever a lone title may say.
        ranks = {m: each for m, each in ranks.items() if each and each[0].usual_size > 1} or ranks
    separator = max(ranks, key=lambda mark: sorted(ranks[mark])[-1:])
    if not ranks[separator]:
        where = f" in row {file.header_row} ({file.setting('header_row')})"
        raise InputError(f"{file.path} is empty{where if file.header_row else ''}.")
    rows, best = readings[separator], max(ranks[separator])
    header, found = Header.at(rows, -best.earliness, separator), best.names_found
    if found and file.header_row:
        return header

    choose = f"set {file.setting('header_row')} = {header.row}"
    known = features and set(map(fold, features)) <= set(map(fold, header.cells))
    if not found or (not known and header.is_data(label)):
        top = max(rank._replace(names_found=0) for rank in ranks[separator])
        first = Header.at(rows, -top.earliness, separator)
        absent, names = features or [label], list(filter(None, first.cells))
        if first.row != header.row or not found:
            choose = f"set {file.setting('header_row')} or table.separator"
        if not file.header_row and first.is_data(label) and (first.numeric or found):
            raise InputError(
                f"{file.path}: the header is missing, so there is no column {quoted(absent)}. "
                f"The first row holds {quoted(names, 40)}. Add a row of column names above it. "
                f"If the file does have a header, {choose}."
            )
        message = no_such_columns(file, absent, names)
        raise InputError(f"{message} If row {first.row} is not read as it should be, {choose}.")
    if data_above := _data_above(header, rows, wanted):
        raise InputError(
            f"{file.path}: row {header.row} holds {quoted(wanted & set(map(fold, header.cells)))}, "
            f"but row {data_above} above it fits the table too: {quoted(rows[data_above - 1], 40)}."
            f" If the header is missing or out of place, put it first. If the rows above row "
            f"{header.row} are titles, {choose}."
        )
    for row in header.below[:1]:
        elsewhere = any(
            a in wanted and a != fold(b) for a, b in zip(row, header.cells, strict=False)
        )
        if len(wanted & set(row)) == found and (elsewhere or header.has_names(row)):
            raise InputError(
                f"{file.path}: row {header.row} and the row under it can both be the header. "
                f"Set {file.setting('header_row')} to the number of the right one."
            )
    return header


def no_such_columns(
    file: TableFile, absent: Sequence[str], present: Sequence[str], reason: str = ""
) -> str:
    close = get_close_matches(absent[0], present, n=1)
    return (
        f"{file.path} has no column {quoted(absent)}{reason}. Its columns are "
        f"{quoted(present, 100)}."
        + (f" The nearest to {absent[0]!r} is {close[0]!r}." if close else "")
    )


def _ranks(rows: list[list[str]], wanted: set[str], chosen: int | None) -> Iterator[_Rank]:
    sizes = [_size(row) for row in rows]
    usual, widest = median_high([size for size in sizes if size] or [0]), max(sizes, default=0)
    for index, (row, size) in enumerate(zip(rows, sizes, strict=True)):
        if size and (index + 1 == chosen if chosen else index <= MAX_ROWS_ABOVE_HEADER):
            found = len(wanted.intersection(map(fold, row))) if chosen or 2 * size >= usual else 0
            is_full = 2 * (size + (not row[0])) > widest  # An index column has no name.
            yield _Rank(found, len(row) >= usual, usual, is_full, -index)


def _data_above(header: Header, rows: list[list[str]], wanted: set[str]) -> int | None:
    """The number of the first row above the header that may be more than a title."""
    unsure = not header.has_names(header.cells)
    for number, row in enumerate(rows[: header.row - 1], 1):
        full = 2 * _size(row) > header.width
        if header.fits(row) and (full or (unsure and wanted.intersection(map(fold, row)))):
            return number
    return None


def _size(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())
