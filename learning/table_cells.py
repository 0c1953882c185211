"""Read a column's cells as numbers, dates or categories. Each distinct text is read once."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dppfl.learning.table_file import Table, fold, shown_decimal, tidy
from dppfl.schemas.errors import InputError

_MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", "?", "#n/a", "#div/0!"}
    | {"#value!", "#null!", "#num!", "#ref!"}
)
# These can be categories, as in a blood group's sign, but they cannot be numbers.
_NO_NUMBER = frozenset({"none", "-", "--", "–", "—", ".", "..", "missing", "unknown"})
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_ORNAMENTS = str.maketrans("−–", "--", "$€£¥₹")
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0} '’]\d{{2,3}})*[{0} '’]\d{{3}}"
_NUMBER = {
    mark: re.compile(
        rf"(?:{_GROUPED.format(other)}|\d+|(?=[{mark}]\d))(?:[{mark}]\d*)?(?:e[+-]?\d+)?", re.ASCII
    )
    for mark, other in (".,", ",.")
}
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
    r"|\d\d?[- ][a-z]{3,9}[- ]\d\d(\d\d)?|[a-z]{3,9} \d\d?,? \d{4})([ t]\d\d?:.*)?"
)


def parse_number(text: str, decimal: str) -> float | None:
    """The value of folded text such as 1,234.5, (12), $3, 40% or yes."""
    if text in _TRUTH:
        return _TRUTH[text]
    text = text.translate(_ORNAMENTS).strip()
    divisor = 1
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), 100
    if text.startswith("(") and text.endswith(")"):
        text, divisor = text[1:-1], -divisor
    elif text.startswith("-") or text.endswith("-"):
        text, divisor = text[1:] if text.startswith("-") else text[:-1], -divisor
    text = text.removeprefix("+").strip()
    if not _NUMBER[decimal].fullmatch(text):
        return None
    return float(re.sub(rf"[^\de+{decimal}-]", "", text).replace(",", ".")) / divisor


def category_key(text: str, *, case_sensitive: bool) -> str:
    """The form in which categories are compared: 1, 1.0, 1,00, TRUE and yes are all one."""
    text = text.removesuffix(".") or text
    folded = fold(text)
    if folded in _TRUTH:
        return str(int(_TRUTH[folded]))
    if number := re.fullmatch(r"(-?)0*(\d+)(?:(?:\.|,(?!\d{3}$))(\d*?)0*)?", folded):
        return f"{number[1]}{number[2]}.{number[3] or ''}".rstrip(".")
    return tidy(text) if case_sensitive else folded


@dataclass(frozen=True)
class Cells:
    """A column as its distinct texts, and for each row which of them it holds."""

    table: Table
    name: str
    texts: list[str]
    codes: NDArray[np.intp]  # -1 where the value is missing.

    @classmethod
    def of(cls, table: Table, name: str, *, quantity: bool = False) -> "Cells":
        codes, distinct = pd.factorize(table[name].to_numpy())
        texts = [
            tidy(value) if isinstance(value, str) else str(value).removesuffix(".0")
            for value in distinct.tolist()
        ]
        missing = _MISSING.union(fold(str(code)) for code in table.layout.settings.missing)
        if quantity:
            missing |= _NO_NUMBER
        present = np.array([text.casefold() not in missing for text in texts] + [False])
        renumbered = np.where(present, present.cumsum() - 1, -1)
        kept = [text for text, is_present in zip(texts, present, strict=False) if is_present]
        return cls(table, name, kept, renumbered[codes])

    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.texts))

    def spread(self, values: Any, missing: float) -> NDArray[Any]:
        """One value for each row, from one for each distinct text."""
        return np.append(values, missing)[self.codes]

    def error(self, index: int, problem: str) -> InputError:
        return self.table.bad_cell(self.name, int((self.codes == index).argmax()), problem)


def is_number(text: str) -> bool:
    return any(parse_number(fold(text), mark) is not None for mark in ".,")


def unit_of(text: str) -> str:
    """The "kg" of "59.9 kg"; empty if the text is not a number with a unit."""
    match = re.fullmatch(r"(.*?\d) ?([^\d\s.,()+-][^\s]{0,11})", fold(text))
    return match[2] if match and is_number(match[1]) and not is_number(text) else ""


def is_date(text: str) -> bool:
    return _DATE.fullmatch(text.casefold()) is not None


def numbers(table: Table, name: str, unit: str = "") -> NDArray[np.float64]:
    """The column's values, with NaN for the missing ones."""
    if table[name].dtype.kind in "iuf":
        values = table[name].to_numpy(np.float64)
    else:
        cells = Cells.of(table, name, quantity=True)
        if unit:
            bare = [fold(text).removesuffix(unit).rstrip() for text in cells.texts]
            cells = replace(cells, texts=bare)
        values = cells.spread(_parse_numbers(cells), math.nan)
    if codes := [parse_number(fold(str(code)), ".") for code in table.layout.settings.missing]:
        values = np.where(np.isin(values, np.array(codes, dtype=float)), np.nan, values)
    if (too_large := np.abs(values) > 1e100).any():
        raise table.bad_cell(name, int(too_large.argmax()), "is too large. The limit is 1e100.")
    return values


def _parse_numbers(cells: Cells) -> list[float]:
    layout = cells.table.layout
    decimal = layout.settings.decimal or shown_decimal(cells.texts[:1000]) or layout.decimal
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
        if found[0] != found[-1] and ("," in text or layout.separator == ";"):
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
    chosen = table.layout.settings.day_first
    orders = (True, False) if chosen is None else (chosen,)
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

    leading = re.compile(r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)")
    spelled = pd.Series([leading.sub(reorder, text) for text in texts], dtype=object)
    elapsed = np.full(len(texts), np.nan)
    for form in ("ISO8601", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p", "mixed"):
        unread = np.isnan(elapsed)
        if form == "mixed":  # Slow, and free with the order: only for month names.
            unread &= spelled.str.contains("[A-Za-z]{3}").to_numpy(bool)
        moments = pd.to_datetime(spelled[unread], format=form, errors="coerce", utc=True)
        elapsed[unread] = _since_1970(moments)
    return elapsed


def _since_1970(moments: "pd.Series[Any]") -> NDArray[np.float64]:
    seconds = moments.dt.tz_localize(None).to_numpy("datetime64[s]")
    return np.asarray((seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D"))
