"""Work out a schema from validation rows. No other row may reach this module's result."""

import re
from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dppfl.learning.table.reading.cells import Cells, days, numbers
from dppfl.learning.table.reading.file import Table, is_parsed
from dppfl.learning.table.reading.text import category_key, fold, is_date, is_number, unit_of
from dppfl.learning.table.schema import FEWEST_SPARE, Category, Classes, Date, Quantity, Schema
from dppfl.schemas.errors import InputError
from dppfl.schemas.limits import MAX_METADATA_CHARACTERS
from dppfl.schemas.settings.table import TableSettings

MIN_PUBLISHED_ROWS = 5  # No category or statistic is published that rests on fewer rows.
MAX_LISTED_VALUES = 200
MAX_CLASSES = 1_000
MAX_NUMBERED_CLASSES = 20  # More distinct whole numbers than this are a quantity.

_IDENTIFYING = re.compile(
    r"(.* )?(id|uuid|guid|mrn|ssn|identifier|e ?mail)|id .*|unnamed 0|index|row( ?(number|no))?"
    r"|((first|last|full|given|family|sur|user|patient|customer) ?)?name"
    r"|(patient|record|case|account|customer|subject|phone|serial) ?(id|number|no|nr|nbr)"
)


def is_classification(table: Table, label: str, settings: TableSettings) -> bool:
    if settings.kind or settings.classes:
        return settings.kind != "regression"
    cells = Cells.of(table, label, quantity=True)
    if _kind_of(cells) != "number":
        return True
    values = numbers(table, label)
    distinct = np.unique(values[~np.isnan(values)])
    repeat = 3 * len(distinct) <= len(values)
    whole = bool((distinct == distinct.round()).all())
    return len(distinct) <= 2 or (whole and repeat and len(distinct) <= MAX_NUMBERED_CLASSES)


def refuse_misspelt_classes(table: Table, label: str, settings: TableSettings) -> None:
    """A slip in one row would otherwise become a class of its own."""
    counts, spellings = _count_keys(Cells.of(table, label), settings)
    if settings.classes or len(counts) > MAX_CLASSES:
        return
    common = [key for key, count in counts.items() if count >= 10]
    for key, count in counts.items():
        if (
            count == 1
            and not re.search(r"\d", key)
            and (close := get_close_matches(key, common, 1, 0.8))
        ):
            raise InputError(
                f"{table.file.path}: the label {label!r} is {spellings[key]!r} in only one row. "
                f"Correct it if it means {spellings[close[0]]!r}, or else list all the classes "
                "in table.classes."
            )


def has_codes_like_na(cells: Cells) -> bool:
    """Beside EU and AS, NA may well be North America."""
    return (
        bool(cells.texts)
        and all(re.fullmatch("[A-Z]{2,5}", text) for text in cells.texts)
        and any(len(text) == 2 and text != "NO" for text in cells.texts)
    )


def row_counters(table: Table) -> set[str]:
    """Columns that count the rows. In a file sorted by its label they give the answer away."""
    return {
        name
        for name in table.names
        if str(table[name].iloc[0]) in ("0", "1", "0.0", "1.0")
        and len(counts := pd.to_numeric(table[name], errors="coerce").dropna()) >= 10
        and len(counts) > 0.8 * len(table)  # Notes at the foot have no number.
        and (counts.diff().iloc[1:] == 1).all()
    }


def infer_schema(
    validation: Table,
    label: str,
    settings: TableSettings,
    *,
    classification: bool,
    counters: Collection[str],
) -> tuple[Schema, dict[str, str]]:
    """Return the schema, and for each column that it leaves out the reason."""
    chosen = _chosen_kinds(validation, label, settings)
    columns: list[Quantity | Category] = []
    left_out = {}
    for name in sorted(validation.names, key=fold):
        if fold(name) == fold(label):
            label = name
        elif name in counters and fold(name) not in chosen:
            left_out[name] = "a row number"
        elif chosen.get(fold(name)) != "ignore":
            column = _column(validation, name, chosen.get(fold(name)), settings)
            if isinstance(column, str):
                left_out[name] = column
            else:
                columns.append(column)
    if not columns:
        reasons = "".join(f" {name!r} is left out: {why}." for name, why in left_out.items())
        raise InputError(f"{validation.file.path} has no column to learn from.{reasons}")
    schema = Schema(
        label=(_classes if classification else _target)(validation, label, settings),
        quantities=tuple(column for column in columns if isinstance(column, Quantity)),
        categories=tuple(column for column in columns if isinstance(column, Category)),
        missing=tuple(map(str, settings.missing)),
        case_sensitive=settings.case_sensitive,
        hidden=settings.hidden if settings.model == "mlp" else 0,
    )
    if len(schema.to_text()) > MAX_METADATA_CHARACTERS:
        raise InputError("The table's schema is too large. Leave columns out with table.ignore.")
    return schema, left_out


def _chosen_kinds(table: Table, label: str, settings: TableSettings) -> dict[str, str]:
    chosen = {fold(label): "label"}
    for setting in ("numeric", "categorical", "ignore"):
        names = getattr(settings, setting)
        table.require(names, f"table.{setting}")
        for name in names:
            if (other := chosen.setdefault(fold(name), setting)) != setting:
                raise InputError(f"The column {name!r} is in both {other} and {setting}.")
    return chosen


def _column(
    table: Table, name: str, chosen: str | None, settings: TableSettings
) -> Quantity | Category | str:
    """The column's part of the schema, or why it has none."""
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()
    if not chosen and _IDENTIFYING.fullmatch(words):
        return "an identifier"
    if chosen:
        kind = "number" if chosen == "numeric" else "category"
    elif is_parsed(table[name]):
        kind = "number"
    else:
        kind = _kind_of(Cells.of(table, name, quantity=True))
    unit = ""
    if chosen != "categorical" and not is_parsed(table[name]) and kind != "date":
        unit = _common_unit(Cells.of(table, name, quantity=True), chosen=bool(chosen))
    if kind == "category" and not unit:
        cells = Cells.of(table, name)
        if has_codes_like_na(cells):
            cells = Cells.of(table, name, real=["NA"])
        return _category(cells, settings, chosen=bool(chosen))

    values = days(table, name) if kind == "date" else numbers(table, name, unit)
    if (scaling := _scaling(values)) is None:
        return f"under {MIN_PUBLISHED_ROWS} values in the validation rows"
    return (Date if kind == "date" else Quantity)(name, *scaling, unit)


def _common_unit(cells: Cells, *, chosen: bool) -> str:
    """A few values such as "36 months" and "60 months" do better as categories."""
    texts = cells.texts[:2000]
    units = Counter(filter(None, map(unit_of, texts)))
    unit, count = units.most_common(1)[0] if units else ("", 0)
    return unit if count >= (1 if chosen else max(8, 0.6 * len(texts))) else ""


def _kind_of(cells: Cells) -> str:
    """A few stray words do not turn a column of numbers into categories: they are errors."""
    texts = cells.texts[:2000]
    for kind, fits in (("number", is_number), ("date", is_date)):
        fitting = sum(map(fits, texts))
        strays = len(texts) - fitting
        if not strays or (fitting >= 5 and strays <= max(1, len(texts) // 10)):
            return kind
    return "category"


def _scaling(values: NDArray[np.float64]) -> tuple[float, float] | None:
    """Mean and standard deviation, rounded to the second digit of the deviation."""
    values = values[~np.isnan(values)]
    if len(values) < MIN_PUBLISHED_ROWS:
        return None
    mean = float(values.mean())
    deviation = float(values.std()) if np.ptp(values) else max(abs(mean), 1.0)
    digits = 1 - int(np.floor(np.log10(max(deviation, 1e-100))))
    return round(mean, digits), max(round(deviation, digits), 1e-100)


def _count_keys(cells: Cells, settings: TableSettings) -> tuple[Counter[str], dict[str, str]]:
    """How often each category occurs, and its commonest spelling."""
    counts: Counter[str] = Counter()
    spellings = {}
    for count, text in sorted(zip(cells.counts().tolist(), cells.texts, strict=True)):
        key = category_key(text, case_sensitive=settings.case_sensitive)
        counts[key] += count
        spellings[key] = text
    return counts, spellings


def _category(cells: Cells, settings: TableSettings, *, chosen: bool) -> Category | str:
    counts, _ = _count_keys(cells, settings)
    if not chosen and len(counts) >= 10 and len(counts) > 0.8 * counts.total():
        return "an identifier or free text"
    commonest = sorted(counts, key=lambda key: (-counts[key], key))[:MAX_LISTED_VALUES]
    listed = sorted(key for key in commonest if counts[key] >= MIN_PUBLISHED_ROWS)
    unlisted = len(counts) - len(listed)
    spare = next((size for size in (FEWEST_SPARE, 32, 128) if size > 4 * unlisted), 512)
    return Category(cells.name, tuple(listed), spare)


def _classes(table: Table, label: str, settings: TableSettings) -> Classes:
    counts, spellings = _count_keys(Cells.of(table, label), settings)
    where = f"{table.file.path}: the label {label!r}"
    if settings.classes:
        spellings = {
            category_key(str(value), case_sensitive=settings.case_sensitive): str(value)
            for value in settings.classes
        }
    elif len(counts) >= 20 and len(counts) > 0.8 * counts.total():
        raise InputError(
            f"{where} has another value in nearly every validation row, so it cannot be learned "
            'as classes. Choose another column, or for a quantity set table.kind = "regression".'
        )
    if len(spellings) < 2:
        raise InputError(f"{where} needs at least two classes, but has {len(spellings)}.")
    if len(spellings) > MAX_CLASSES:
        raise InputError(f"{where} has {len(spellings):,} classes. The limit is {MAX_CLASSES:,}.")
    # Shorter numbers first, so that 2 comes before 10.
    order = sorted(spellings, key=lambda key: (len(key) if key.isdigit() else 0, key))
    return Classes(label, tuple(spellings[key] for key in order))


def _target(table: Table, label: str, settings: TableSettings) -> Quantity:
    values = numbers(table, label)
    scaling = _scaling(values)
    if scaling is None or np.nanmin(values) == np.nanmax(values):
        raise InputError(
            f"{table.file.path}: the label {label!r} needs at least {MIN_PUBLISHED_ROWS} values "
            "in the validation rows, and they must not all be the same."
        )
    return Quantity(label, *scaling)
