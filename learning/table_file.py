"""Find the table in a CSV file, as spreadsheets and people save it."""

import csv
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any, Self, TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dppfl.schemas.errors import InputError
from dppfl.schemas.table_settings import TableSettings

MAX_FILE_BYTES = 4 * 2**30
MAX_COLUMNS = 20_000
MAX_ROWS_ABOVE_HEADER = 100

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 500
_CHUNK_CELLS = 1_000_000
_PLAIN_NUMBER = r"\s*[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*"
# A mark before exactly three digits may be a thousands separator, so it shows nothing.
_SHOWS_DECIMAL = re.compile(
    r"[^\w.,]*(?:\d[\d.,' \u00a0\u202f]*[.,]\d{3}|0|\d{4,})([.,])\d+[^\w.,]*(?<![.,]\d{3})"
    r"|[^\w.,]*(?:0|\d{4,})([.,])\d{3}[^\w.,]*"
    r"|[^\w.,]*\d+([.,])(?:\d{1,2}|\d{4,}|\d+[eE][+-]?\d+)[^\w.,]*"
)
_BLANKS = ("", "NA", "N/A", "NaN", "nan", "NULL", "null", "?")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|average|mean)\b", re.IGNORECASE)


def fold(text: str) -> str:
    """The form in which names are compared: letter case, width and spacing do not count."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").split())


def quoted(names: Collection[str], limit: int = 12) -> str:
    shown = ", ".join(repr(name[:60]) for name in islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def shown_decimal(cells: Collection[str]) -> str | None:
    """The decimal mark of most of the cells that can be read in only one way."""
    matches = filter(None, map(_SHOWS_DECIMAL.fullmatch, cells))
    marks = Counter("".join(match.groups("")) for match in matches)
    return marks.most_common(1)[0][0] if marks else None


@dataclass(frozen=True)
class Layout:
    """Where a file's table starts, and how it is written."""

    path: Path
    settings: TableSettings
    separator: str
    header_row: int  # From 1, as a spreadsheet numbers it.
    header: list[str]  # Padded with "" to the widest row.
    decimal: str | None

    def chunks(self) -> Iterator[pd.DataFrame]:
        """The rows under the header as they are written, indexed by their number."""
        rows = max(1, _CHUNK_CELLS // len(self.header))
        with self._body() as file:
            for chunk in self._parse(file, dtype=object, na_filter=False, chunksize=rows):
                chunk.index += self.header_row + 1
                yield chunk

    def read(self, numbers: Collection[int], only: Sequence[int] | None = None) -> pd.DataFrame:
        """The same rows, with the columns in `numbers` left to pandas' fast number parser."""
        with self._body() as file:
            frame: pd.DataFrame = self._parse(
                file,
                usecols=only,
                dtype={place: object for place in range(len(self.header)) if place not in numbers},
                na_values=dict.fromkeys(numbers, _BLANKS),
                keep_default_na=False,
                decimal=self.decimal if self.decimal not in (None, self.separator) else ".",
            )
        frame.index += self.header_row + 1
        return frame

    def refuse_short_rows(self, suspects: list[int], width: int) -> None:
        """pandas pads a short row at its end, though the lost cell may be any of them."""
        if not suspects:
            return
        wanted = set(suspects)
        with self._body() as file:
            records = csv.reader(file, delimiter=self.separator, skipinitialspace=True)
            for row, record in zip(
                range(self.header_row + 1, suspects[-1] + 1), records, strict=False
            ):
                if len(record) < width and row in wanted:
                    raise InputError(
                        f"{self.path}, row {row}: the header has {width} cells, and this row "
                        f"only {len(record)}. A missing value needs an empty cell."
                    )

    def _parse(self, file: TextIO, **options: Any) -> Any:
        return pd.read_csv(
            file,
            sep=self.separator,
            header=None,
            names=range(len(self.header)),
            skip_blank_lines=False,
            skipinitialspace=True,
            **options,
        )

    @contextmanager
    def _body(self) -> Iterator[TextIO]:
        with _opened(self.path, self.settings) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # Such columns are read again.
            _records(file, self.separator, self.header_row)
            try:
                yield file
            except pd.errors.ParserError as error:
                if long := re.search(r"fields in line (\d+)", str(error)):
                    raise self.too_many_cells(self.header_row + int(long[1])) from None
                if unclosed := re.search(r"inside string starting at row (\d+)", str(error)):
                    row = self.header_row + 1 + int(unclosed[1])
                    raise InputError(f"{self.path}, row {row}: a quote is never closed.") from None
                raise InputError(f"{self.path} is not a CSV file: {error}") from None

    def too_many_cells(self, row: int) -> InputError:
        return InputError(
            f"{self.path}, row {row}: there are more cells than the header in row "
            f"{self.header_row} has names. Name every column, and put quotes around a value "
            f"that holds {self.separator!r}."
        )


@dataclass(frozen=True)
class Table:
    """A file's rows of data. A column holds either numbers, or text that is yet to be read."""

    layout: Layout
    frame: pd.DataFrame  # Indexed by row number, for messages.
    places: dict[str, int]  # By folded name.

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.places

    def __getitem__(self, name: str) -> "pd.Series[Any]":
        return self.frame[self.places[fold(name)]]

    @property
    def names(self) -> list[str]:
        return [self.layout.header[place] for place in self.places.values()]

    def take(self, rows: NDArray[Any]) -> Self:
        return replace(self, frame=self.frame.iloc[rows])

    def require(self, names: Collection[str], wanted_by: str) -> None:
        if absent := [name for name in names if name not in self]:
            raise _no_such_columns(self.layout.path, absent, self.names, wanted_by)

    def bad_cell(self, name: str, position: int, problem: str) -> InputError:
        row = self.frame.index[position]
        value = str(self[name].iloc[position])[:60]
        return InputError(f"{self.layout.path}, row {row}, column {name!r}: {value!r} {problem}")


def read_table(
    path: str | Path, settings: TableSettings, *, expected: Sequence[str], label: str
) -> Table:
    """Read the table whose header has some of the `expected` names."""
    layout, sample = _find_layout(Path(path), settings, expected)
    places = _places(layout)
    no_rows = InputError(f"{path} has a header, but no rows of data.")
    if not sample:
        raise no_rows
    numbers = _plain_number_columns(layout, sample) - {places.get(fold(label))}
    frame = layout.read(numbers)
    if mixed := [place for place in sorted(numbers) if frame[place].dtype.kind not in "iuf"]:
        frame[mixed] = layout.read((), only=mixed)
    frame = _data_rows(layout, frame)
    for place in range(max(places.values()) + 1, len(layout.header)):
        if (filled := _filled(frame[place])).any():
            raise layout.too_many_cells(frame.index[int(filled.argmax())])
    if frame.empty:
        raise no_rows
    last = max(places.values())
    layout.refuse_short_rows(frame.index[~_filled(frame[last])].tolist(), last + 1)
    return Table(layout, frame, places)


@contextmanager
def _opened(path: Path, settings: TableSettings) -> Iterator[TextIO]:
    encoding = "utf-8-sig" if fold(settings.encoding) in ("utf-8", "utf8") else settings.encoding
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file." if path.exists() else f"{path} is missing.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**30} GiB.")
        try:
            file = path.open(encoding=encoding, newline="")
        except LookupError:
            raise InputError(f"table.encoding: {encoding!r} is not an encoding.") from None
        with file:
            yield file
    except UnicodeError:
        raise InputError(
            f'{path} is not {settings.encoding} text. Save it as "CSV UTF-8", or set '
            'table.encoding, for example to "cp1252" or "utf-16".'
        ) from None
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file, or a quote is not closed: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _records(lines: Iterator[str], separator: str, count: int) -> list[list[str]]:
    return list(islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), count))


def _find_layout(
    path: Path, settings: TableSettings, expected: Sequence[str]
) -> tuple[Layout, list[list[str]]]:
    """Choose the separator and the row that give the expected names. Also return sample rows."""
    wanted = set(map(fold, expected))
    candidates: list[tuple[int, int, int, str, list[str]]] = []
    for separator in settings.separator or _SEPARATORS:
        with _opened(path, settings) as file:
            try:
                records = _records(file, separator, MAX_ROWS_ABOVE_HEADER + 1)
            except csv.Error:
                if separator == (settings.separator or _SEPARATORS[-1]) and not candidates:
                    raise
                continue  # With the wrong separator, a wide row is one overlong cell.
        sizes = [sum(1 for cell in record if cell.strip()) for record in records]
        for row, record in enumerate(records):
            if 2 * sizes[row] > max(sizes):  # Titles and notes fill few cells.
                found = len(wanted.intersection(map(fold, record)))
                candidates.append((found, max(sizes), -row, separator, record))
                if found:
                    break
    if not candidates:
        raise InputError(f"{path} is empty.")
    found, _, above, separator, record = max(candidates, key=lambda candidate: candidate[:3])
    header = [tidy(cell) for cell in record]
    if not found:
        raise _no_such_columns(path, expected, list(filter(None, header)), None)

    header_row = 1 - above
    with _opened(path, settings) as file:
        sample = _records(file, separator, header_row + _SAMPLE_ROWS)[header_row:]
    width = max(map(len, [header, *sample]))
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} columns. The limit is {MAX_COLUMNS:,}.")
    header += [""] * (width - len(header))
    decimal = settings.decimal or shown_decimal([cell for record in sample for cell in record])
    return Layout(path, settings, separator, header_row, header, decimal), sample


def _no_such_columns(
    path: Path, absent: Sequence[str], present: Sequence[str], wanted_by: str | None
) -> InputError:
    reason = f", which {wanted_by} names" if wanted_by else ""
    close = get_close_matches(absent[0], present, n=1)
    return InputError(
        f"{path} has no column {quoted(absent)}{reason}. Its columns are {quoted(present)}."
        + (f" The nearest to {absent[0]!r} is {close[0]!r}." if close else "")
    )


def _places(layout: Layout) -> dict[str, int]:
    """Columns without a name, such as the index that pandas and R write, are passed over."""
    places: dict[str, int] = {}
    for place, name in enumerate(layout.header):
        if name and places.setdefault(fold(name), place) != place:
            raise InputError(f"{layout.path} has two columns named {name!r}. Rename one.")
    return places


def _plain_number_columns(layout: Layout, sample: list[list[str]]) -> set[int]:
    if layout.decimal is None and layout.separator == ";":
        return set()  # A later 1.234 could mean either of two numbers.
    plain = re.compile(_PLAIN_NUMBER.replace("[.,]", re.escape(layout.decimal or ".")))
    text = {
        place
        for record in sample
        for place, cell in enumerate(record)
        if not plain.fullmatch(cell) and cell not in _BLANKS
    }
    return set(range(len(layout.header))) - text


def _filled(column: "pd.Series[Any]") -> NDArray[np.bool_]:
    if column.dtype.kind in "iuf":
        return column.notna().to_numpy()
    return np.array([bool(cell.strip()) for cell in column.to_numpy()], dtype=bool)


def _data_rows(layout: Layout, frame: pd.DataFrame) -> pd.DataFrame:
    """Leave out empty rows, repeated headers, and the totals and notes at the foot."""
    # Each test narrows the rows column by column, so that few cells are looked at.
    empty = repeated = np.arange(len(frame))
    for place in sorted(
        range(frame.shape[1]), key=lambda place: frame[place].dtype.kind not in "iuf"
    ):
        cells, name = frame[place], fold(layout.header[place])
        empty = empty[~_filled(cells.iloc[empty])]
        if cells.dtype.kind in "iuf":
            repeated = repeated[: 0 if name else None]
        else:
            same = [fold(cell.lstrip("\ufeff")) == name for cell in cells.iloc[repeated]]
            repeated = repeated[np.array(same, dtype=bool)]
    keep = np.ones(len(frame), dtype=bool)
    keep[empty] = keep[repeated] = False

    columns = sum(map(bool, layout.header))
    for position in np.flatnonzero(keep)[:-MAX_ROWS_ABOVE_HEADER:-1]:
        cells = frame.iloc[position]
        filled = [cell for cell in cells if not pd.isna(cell) and str(cell).strip()]
        first = filled[0].strip() if isinstance(filled[0], str) else ""
        is_note = len(filled) == 1 and columns > 2 and " " in first
        is_total = _TOTAL.fullmatch(first.rstrip(":")) and (
            (frame[cells.index[cells == filled[0]][0]] == filled[0]).sum() == 1
        )
        if not (is_note or is_total):
            break
        keep[position] = False
    return frame if keep.all() else frame[keep]
