"""Read a column's cells as numbers, dates or categories. Each distinct text is read once."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dppfl.learning.table.reading.file import Table, is_parsed
from dppfl.learning.table.reading.text import (
    MISSING,
    NO_NUMBER,
    category_key,
    fold,
    is_date,
    parse_number,
    shown_decimal,
    tidy,
)
from dppfl.schemas.errors import InputError

_YEAR_LAST = re.compile(r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)")


@dataclass(frozen=True)
class Cells:
    """A column as its distinct texts, and for each row which of them it holds."""

    table: Table
    name: str
    texts: list[str]
    codes: NDArray[np.intp]  # -1 where the value is missing.

    @classmethod
    def of(
        cls, table: Table, name: str, *, quantity: bool = False, real: Collection[object] = ()
    ) -> "Cells":
        """A value in `real`, such as the class "NA", does not mean missing."""
        codes, distinct = pd.factorize(table[name])
        texts = [
            tidy(value) if isinstance(value, str) else str(value).removesuffix(".0")
            for value in distinct.tolist()
        ]
        missing = MISSING - {fold(str(value)) for value in real if value}
        missing |= {fold(str(code)) for code in table.settings.missing}
        if quantity:
            missing |= NO_NUMBER
        present = np.array([text.casefold() not in missing for text in texts] + [False])
        renumbered = np.where(present, present.cumsum() - 1, -1)
        kept = [text for text, is_present in zip(texts, present, strict=False) if is_present]
        return cls(table, name, kept, renumbered[codes])

    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.texts))

    def category_keys(self, *, case_sensitive: bool) -> list[str]:
        return [category_key(text, case_sensitive=case_sensitive) for text in self.texts]

    def spread(self, values: Any, missing: float) -> NDArray[Any]:
        """One value for each row, from one for each distinct text."""
        return np.append(values, missing)[self.codes]

    def error(self, index: int, problem: str) -> InputError:
        return self.table.bad_cell(self.name, int((self.codes == index).argmax()), problem)


def numbers(table: Table, name: str, unit: str = "") -> NDArray[np.float64]:
    """The column's values, with NaN for the missing ones."""
    if is_parsed(table[name]):
        values = table[name].to_numpy(np.float64)
    else:
        cells = Cells.of(table, name, quantity=True)
        if unit:
            bare = [fold(text).removesuffix(unit).rstrip() for text in cells.texts]
            cells = replace(cells, texts=bare)
        values = cells.spread(_parse_numbers(cells), math.nan)
    if codes := [parse_number(fold(str(code)), ".") for code in table.settings.missing]:
        values = np.where(np.isin(values, np.array(codes, dtype=float)), np.nan, values)
    if (too_large := np.abs(values) > 1e100).any():
        raise table.bad_cell(name, int(too_large.argmax()), "is too large. The limit is 1e100.")
    return values


def _parse_numbers(cells: Cells) -> list[float]:
    table = cells.table
    decimal = table.settings.decimal or shown_decimal(cells.texts[:1000]) or table.decimal
    decimal = decimal or shown_decimal(cells.texts)
    plain = re.compile(rf"-?\d+(?:[{decimal}]\d+)?" if decimal else r"-?\d+")
    values = []
    for index, text in enumerate(cells.texts):
        if plain.fullmatch(text):
            values.append(float(text.replace(",", ".")))
            continue
        readings = [parse_number(fold(text), mark) for mark in decimal or ".,"]
        found = [reading for reading in readings if reading is not None]
        if not found:
            raise cells.error(
                index,
                f"is not a number{f' with the decimal mark {decimal!r}' if decimal else ''}. "
                "Correct it, or add it to table.missing. If the column holds categories, train "
                "with it in table.categorical.",
            )
        if found[0] != found[-1] and ("," in text or table.header.separator == ";"):
            raise cells.error(
                index, f'can be {found[0]:g} or {found[-1]:g}. Set table.decimal to "." or ",".'
            )
        values.append(found[0])
    return values


def days(table: Table, name: str) -> NDArray[np.float64]:
    """The column's dates as days since 1970, with NaN for the missing ones."""
    cells = Cells.of(table, name, quantity=True)
    for index, text in enumerate(cells.texts):
        if not is_date(text):
            raise cells.error(index, "is not a date. Write it as in 2024-01-31.")
    chosen = table.settings.day_first
    is_open = chosen is None and any(map(_YEAR_LAST.match, cells.texts))
    orders = (True, False) if is_open else (bool(chosen),)
    readings = [_parse_days(cells.texts, day_first=order) for order in orders]
    readings.sort(key=lambda reading: int(np.isnan(reading).sum()))
    if (unread := np.isnan(readings[0])).any():
        raise cells.error(int(unread.argmax()), "is not a date like the column's others.")
    if not np.isnan(readings[-1]).any() and (differs := readings[0] != readings[-1]).any():
        raise cells.error(
            int(differs.argmax()),
            "can have the day or the month first. Set table.day_first to true or false.",
        )
    return cells.spread(readings[0], math.nan)


def _parse_days(texts: list[str], *, day_first: bool) -> NDArray[np.float64]:
    # Spelled as ISO 8601 first: pandas would swap day and month wherever only that fits.
    def reorder(match: re.Match[str]) -> str:
        first, second, year = match.groups()
        if len(year) == 2:
            year = ("19" if year >= "69" else "20") + year
        return f"{year}-{second}-{first}" if day_first else f"{year}-{first}-{second}"

    spelled = pd.Series([_YEAR_LAST.sub(reorder, text) for text in texts], dtype=object)
    elapsed = np.full(len(texts), np.nan)
    for form in ("ISO8601", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p", "mixed"):
        if not (unread := np.isnan(elapsed)).any():
            break
        if form == "mixed":  # Slow, and free with the order: only for month names.
            unread &= spelled.str.contains("[A-Za-z]{3}").to_numpy(bool)
        moments = pd.to_datetime(spelled[unread], format=form, errors="coerce", utc=True)
        elapsed[unread] = _since_1970(moments)
    return elapsed


def _since_1970(moments: "pd.Series[Any]") -> NDArray[np.float64]:
    seconds = moments.dt.tz_localize(None).to_numpy("datetime64[s]")
    return np.asarray((seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D"))
