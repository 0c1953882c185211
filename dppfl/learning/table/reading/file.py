"""Read a CSV file's table. Each row is data, is left out and counted, or is refused."""

import io
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dppfl.learning.table.reading.header import Header, find_header, no_such_columns, split
from dppfl.learning.table.reading.rows import data_rows, row_advice
from dppfl.learning.table.reading.text import fold, shown_decimal
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.table import TableFile, TableSettings

MAX_FILE_BYTES = 4 * 2**30
MAX_COLUMNS = 20_000

_SAMPLE_ROWS = 500
_CHUNK_CELLS = 1_000_000
_PLAIN_NUMBER = r"\s*[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*"
_BLANKS = {"", "NA", "N/A", "NaN", "nan", "NULL", "null", "?"}


@dataclass(frozen=True)
class Table:
    """A file's rows of data. A column holds either numbers, or text that is yet to be read."""

    file: TableFile
    settings: TableSettings
    header: Header
    decimal: str | None
    places: dict[str, int]  # By folded name.
    frame: pd.DataFrame  # Indexed by row number, for messages.
    text: bytes  # All the rows of data, as they were written.
    end: int  # The number of the file's last row that is not empty.
    left_out: Mapping[str, int]  # How many of the other rows, by reason.

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.places

    def __getitem__(self, name: str) -> "pd.Series[Any]":
        return self.frame[self.places[fold(name)]]

    @property
    def names(self) -> list[str]:
        return [self.header.cells[place] for place in self.places.values()]

    def take(self, rows: NDArray[Any] | slice) -> Self:
        return replace(self, frame=self.frame.iloc[rows])

    def without(self, rows: NDArray[np.bool_], reason: str) -> Self:
        return replace(self.take(~rows), left_out={**self.left_out, reason: int(rows.sum())})

    def losses(self) -> list[str]:
        """One line that counts the rows that are left out, if there are any."""
        total = len(self) + sum(self.left_out.values())
        counts = [f"{n:,} of {total:,} rows ({why})" for why, n in self.left_out.items() if n]
        return [f"{self.file.path}: left out {', '.join(counts)}"] if counts else []

    def as_written(self) -> Iterator[pd.DataFrame]:
        rows = max(1, _CHUNK_CELLS // self.header.width)
        yield from _parse(self.text, self.header, dtype=object, na_filter=False, chunksize=rows)

    def require(self, names: Collection[str], wanted_by: str) -> None:
        if absent := [name for name in names if name not in self]:
            reason = f", which {wanted_by} names"
            raise InputError(no_such_columns(self.file, absent, self.names, reason))

    def row_advice(self, row: int) -> str:
        return row_advice(self.file, self.header, row, self.end)

    def bad_cell(self, name: str, position: int, problem: str) -> InputError:
        row = self.frame.index[position]
        value = str(self[name].iloc[position])[:60]
        return InputError(
            f"{self.file.path}, row {row}, column {name!r}: {value!r} {problem}"
            + self.row_advice(row)
        )


def is_parsed(column: "pd.Series[Any]") -> bool:
    """Whether it holds numbers already, and not text."""
    return column.dtype.kind in "iuf"


def read_table(
    file: TableFile, settings: TableSettings, label: str, features: Sequence[str] = ()
) -> Table:
    """`features` are the other columns that the table is known to have."""
    lines = _lines(file, settings.encoding)
    header = find_header(file, lines, settings.separator, label, features)
    if header.width > MAX_COLUMNS:
        raise InputError(f"{file.path} has {header.width:,} columns. The limit is {MAX_COLUMNS:,}.")
    places: dict[str, int] = {}
    for place, name in enumerate(header.cells):
        if name and places.setdefault(fold(name), place) != place:
            raise InputError(f"{file.path} has two columns named {name!r}. Rename one.")

    lines, rows, end, left_out = data_rows(file, settings, header, lines)
    sample = list(split(lines[:_SAMPLE_ROWS], header.separator))
    decimal = settings.decimal or shown_decimal([cell for row in sample for cell in row])
    columns = [set(cells) for cells in zip(*sample, strict=False)][: header.width]
    numbers = _plain_number_columns(header, decimal, columns) - {places.get(fold(label))}
    body = io.BytesIO()
    body.writelines(map(str.encode, lines))
    text = body.getvalue()
    del lines
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = _parse(
            text,
            header,
            dtype={place: object for place in range(header.width) if place not in numbers},
            na_values=dict.fromkeys(numbers, _BLANKS),
            keep_default_na=False,
            decimal=decimal if decimal not in (None, header.separator) else ".",
        )
    if mixed := [place for place in sorted(numbers) if not is_parsed(frame[place])]:
        frame[mixed] = _parse(text, header, usecols=mixed, dtype=object, na_filter=False)
    for place, cells in enumerate(columns):  # Text that repeats is quicker to handle as codes.
        if place not in numbers and len(cells) < 0.95 * len(sample):
            codes, texts = pd.factorize(frame[place].to_numpy())
            frame[place] = pd.Categorical.from_codes(codes, pd.Index(texts, dtype=object))
    frame.index = pd.Index(rows)
    _refuse_reordered_header(file, header, frame, list(places.values()))
    return Table(file, settings, header, decimal, places, frame, text, end, left_out)


def _refuse_reordered_header(
    file: TableFile, header: Header, frame: pd.DataFrame, places: list[int]
) -> None:
    names = [header.cells[place] for place in places]
    for row, cells in frame[frame[places[0]].isin(names)][places].iterrows():
        if list(cells) != names and set(cells) == set(names):
            raise InputError(
                f"{file.path}, row {row} is a header with the columns in another order. Put the "
                f"columns under it in the order of row {header.row}."
            )


def _lines(file: TableFile, encoding: str) -> list[str]:
    path = file.path
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file." if path.exists() else f"{path} is missing.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**30} GiB.")
        with path.open(encoding=encoding, newline="") as text:
            # pandas would end a cell at a NUL. Each of several joined files may have a BOM.
            return [line.replace("\0", " ").removeprefix("\ufeff") for line in text]
    except LookupError:
        raise InputError(f"table.encoding: {encoding!r} is not an encoding.") from None
    except UnicodeError:
        raise InputError(
            f'{path} is not {encoding} text. Save it as "CSV UTF-8", or set '
            'table.encoding, for example to "cp1252" or "utf-16".'
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _parse(text: bytes, header: Header, **options: Any) -> Any:
    return pd.read_csv(
        io.BytesIO(text),
        sep=header.separator,
        header=None,
        skip_blank_lines=False,
        skipinitialspace=True,
        **{"usecols": range(header.width), **options},
    )


def _plain_number_columns(header: Header, decimal: str | None, columns: list[set[str]]) -> set[int]:
    """The columns that can be left to pandas' fast number parser."""
    if decimal is None and header.separator == ";":
        return set()  # A later 1.234 could mean either of two numbers.
    plain = re.compile(_PLAIN_NUMBER.replace("[.,]", re.escape(decimal or ".")))
    return {at for at, cells in enumerate(columns) if all(map(plain.fullmatch, cells - _BLANKS))}
