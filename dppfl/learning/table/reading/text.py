"""What the text of one cell means."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from itertools import islice

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", "?", "#n/a", "#div/0!"}
    | {"#value!", "#null!", "#num!", "#ref!"}
)
# These can be categories, as in a blood group's sign, but they cannot be numbers.
NO_NUMBER = frozenset({"none", "-", "--", "–", "—", ".", "..", "missing", "unknown"})
NO_VALUE = MISSING | NO_NUMBER
_NUMBER_OR_DATE = re.compile(r"\W*\d|(yes|no|true|false)$")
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
# A mark before exactly three digits may be a thousands separator, so it shows nothing.
_SHOWS_DECIMAL = re.compile(
    r"[^\w.,]*(?:\d[\d.,' \u00a0\u202f]*[.,]\d{3}|0|\d{4,})([.,])\d+[^\w.,]*(?<![.,]\d{3})"
    r"|[^\w.,]*(?:0|\d{4,})([.,])\d{3}[^\w.,]*"
    r"|[^\w.,]*\d+([.,])(?:\d{1,2}|\d{4,}|\d+[eE][+-]?\d+)[^\w.,]*"
)


def fold(text: str) -> str:
    """The form in which names are compared: letter case, width and spacing do not count."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def quoted(names: Collection[str], limit: int = 12) -> str:
    shown = ", ".join(repr(name[:60]) for name in islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def shown_decimal(cells: Collection[str]) -> str | None:
    """The decimal mark of most of the cells that can be read in only one way."""
    matches = filter(None, map(_SHOWS_DECIMAL.fullmatch, cells))
    marks = Counter("".join(match.groups("")) for match in matches)
    return marks.most_common(1)[0][0] if marks else None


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


def is_word(folded: str) -> bool:
    return not (folded in NO_VALUE or _NUMBER_OR_DATE.match(folded))


def is_number(text: str) -> bool:
    folded = fold(text)
    return any(parse_number(folded, mark) is not None for mark in ".,")


def unit_of(text: str) -> str:
    """The "kg" of "59.9 kg"; empty if the text is not a number with a unit."""
    match = re.fullmatch(r"(.*?\d) ?([^\d\s.,()+-][^\s]{0,11})", fold(text))
    return match[2] if match and is_number(match[1]) and not is_number(text) else ""


def is_date(text: str) -> bool:
    return _DATE.fullmatch(text.casefold()) is not None
