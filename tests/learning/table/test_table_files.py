"""A file as people save it gives the clean file's result, or a message that names the cause."""

import re

import numpy as np
import pytest
from table_fixtures import clinic, load, save

from dppfl.learning.table.reading import file as table_file
from dppfl.learning.table.reading.cells import days, numbers
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.table import TableSettings

FRAME = clinic(rows=700)  # Longer than the sample from which the layout is read.
TEXT = FRAME.to_csv(index=False)
HEADER, BODY = TEXT.split("\n", 1)
LINES = TEXT.splitlines(keepends=True)


def written(frame=FRAME, **options):
    return frame.to_csv(**{"index": False, **options})


def with_column(name, change, **options):
    return written(FRAME.assign(**{name: FRAME[name].map(change, na_action="ignore")}), **options)


def with_cell(name, row, value):
    frame = FRAME.astype({name: object})
    frame.loc[row - 2, name] = value
    return written(frame)


def contents(tmp_path, text, **table):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    task = load(path, **table)
    parts = [task.validation, *task.client_rows.values()]
    return np.vstack([np.column_stack([p.quantities, p.slots, p.targets]) for p in parts])


SWAP_MARKS = str.maketrans(",.", ".,")
SAME = {
    "NUL padding": TEXT.replace("Oslo", "Oslo\0\0") + "\0" * 40,
    "end-of-file mark": TEXT + "\x1a",
    "rows alone trail a separator": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "a title as wide as the header": "a,b,c,d,e,f,g,h\n" + TEXT,
    "a padded note, and a row counter": written(FRAME.assign(n=range(700))) + "A note,,,,,,,,\n",
    "a cell of two lines": TEXT.replace("New York, NY", "New York,\nNY"),
    "byte-order mark and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "old Mac line ends": TEXT.replace("\n", "\r"),
    "semicolons": written(sep=";"),
    "semicolons and decimal commas": written(sep=";", decimal=","),
    "quoted decimal commas": written(decimal=","),
    "tabs": written(sep="\t"),
    "bars": written(sep="|"),
    "all quoted": written(quoting=1),
    "sep line": "sep=;\n" + written(sep=";"),
    "title rows": 'outcome,,,,,,,\n"Exported\nby the ward",2024\n\n' + TEXT,
    "empty rows": "".join([*LINES[:5], "\n  \n,,,,,,,\n", *LINES[5:], "\n,,,,,,,\n"]),
    "totals and a note": TEXT + "Total,999,999,999,,,,\n\nSource: the ward's register\n",
    "two files joined": "".join([*LINES[:600], "\ufeff", LINES[0], *LINES[600:]]),
    "header in capitals, padded": HEADER.upper().replace(",", " , ") + "\n" + BODY,
    "columns reversed": written(FRAME.iloc[:, ::-1]),
    "index column": written(index=True),
    "row counter": written(FRAME.assign(n=range(1, len(FRAME) + 1))),
    "trailing separator": TEXT.replace("\n", ",\n"),
    "other words for missing": written(na_rep="#N/A"),
    "dash for missing": written(na_rep="-"),
    "late word for missing": with_cell("weight", FRAME["weight"].isna()[::-1].idxmax() + 2, "n.a."),
    "money": with_column("cost", lambda v: f"${v:,.2f}" if v >= 0 else f"(${-v:,.2f})"),
    "thousands points": with_column(
        "cost", lambda v: f"{v:,.2f} €".translate(SWAP_MARKS), sep=";", decimal=","
    ),
    "units": with_column("weight", lambda v: f"{v} kg"),
    "whole numbers with a point": with_column("age", float),
    "TRUE and FALSE": with_column("smoker", {"yes": "TRUE", "no": "FALSE"}),
    "ones and zeros": with_column("smoker", {"yes": 1, "no": 0}),
    "categories in capitals, padded": with_column("city", lambda v: f" {v.upper()} "),
    "decomposed accents": TEXT.replace("ü", "u\u0308"),
    "one class typed otherwise": TEXT.replace(",ill\n", ",Ill.\n", 1),
    "day first": written(date_format="%d.%m.%Y"),
    "month first": written(date_format="%m/%d/%y"),
    "month names": written(date_format="%d %b %Y"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_gives_the_clean_files_result(tmp_path, text):
    np.testing.assert_array_equal(contents(tmp_path, text), contents(tmp_path, TEXT))


REFUSED = {
    "is empty": "\n\n",
    "no rows of data": HEADER,
    "has a header, but no rows": HEADER + "\n\n,,,\n",
    "no column 'outcome'. Its columns are 'Patient ID', 'age'": TEXT.replace("outcome", "result"),
    "nearest to 'outcome' is 'outcomes'": TEXT.replace("outcome", "outcomes"),
    "two columns named 'Age'": TEXT.replace("weight", "Age"),
    "no row with a value for the label": written(FRAME.assign(outcome=None)),
    "at least two classes": written(FRAME.assign(outcome="ill")),
    "another value in nearly every": written(FRAME.assign(outcome="x" + FRAME["Patient ID"])),
    "'wel' in only one row": with_cell("outcome", 9, "wel"),
    "no column to learn from": written(FRAME[["Patient ID", "outcome"]]),
    "too few for 4 clients": "x,outcome\na,ill\na,well\nb,ill\nb,well\n",
    "row 9, column 'age': 'forty' is not a number": with_cell("age", 9, "forty"),
    "row 650, column 'cost': '<5' is not a number": with_cell("cost", 650, "<5"),
    "row 650, column 'cost': 'inf'": with_cell("cost", 650, "inf"),
    "row 9, column 'seen': '2023-02-30' is not a date": with_cell("seen", 9, "2023-02-30"),
    "'160 lb' is not a number": SAME["units"] + "1,50,160 lb,1.5,Oslo,no,2023-01-01,ill\n",
    "row 2: there are more cells": "".join([LINES[0], "1," + LINES[1], *LINES[2:]]),
    "row 702: there are more cells": TEXT + "1," + LINES[1],
    "row 702: the header has 8 cells, and this row only 3": TEXT + "000001,44,7",
    "row 702: a quote is never closed": TEXT + '1,"2\n',
    "row 9, column 'age': '4 5' is not": with_cell("age", 9, "4\x005"),
    "row 702: there are more cells than": TEXT + "1,50,70,1,5,Oslo,no,2023-01-01,\n",
    "row 3: the header has 8 cells": "".join([*LINES[:2], "# checked\n", *LINES[2:]]),
    "row 3: a quote is not closed on its line": "".join([*LINES[:2], '"', *LINES[2:]]),
    "makes one row of 3 lines": 'x,y,outcome\n1,a,ill\n2,",ill\n3,b,well\n4,",well\n5,c,well\n',
    "row 1 and the row under it can both": "outcome,b,c,d,e,f,g,h\n" + TEXT,
    "row 1 above it fits the table too": "".join([LINES[1], LINES[0], *LINES[2:]]),
    "row 702 is a header with the columns in another": TEXT + written(FRAME.iloc[:, ::-1]),
    "set table.encoding": TEXT.encode("cp1252"),
    'Save it as "CSV UTF-8"': TEXT.encode("utf-16"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_names_the_cause(tmp_path, message):
    with pytest.raises(InputError, match=re.escape(message)):
        contents(tmp_path, REFUSED[message])


@pytest.mark.parametrize(
    ("text", "table"),
    [
        (TEXT.encode("cp1252"), {"encoding": "cp1252"}),
        (written(sep="\t").encode("utf-16"), {"encoding": "utf-16"}),
        (written(sep="^"), {"separator": "^"}),
        (written(na_rep="-999"), {"missing": (-999,)}),
        (written(na_rep="refused"), {"missing": ("Refused",)}),
    ],
    ids=["cp1252", "utf-16", "separator", "missing code", "missing word"],
)
def test_a_setting_reads_what_defaults_do_not(tmp_path, text, table):
    np.testing.assert_array_equal(contents(tmp_path, text, **table), contents(tmp_path, TEXT))


def column(tmp_path, read, cells, **table):
    path = tmp_path / "column.csv"
    path.write_text("".join(f"{cell};y\n" for cell in ["x", *cells]), encoding="utf-8")
    settings = TableSettings(**table)
    table = table_file.read_table(settings.file(path), settings, "y", ["x"])
    return read(table, "x").tolist()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234", "0.5"], [1.234, 0.5]),
        (["1.234", "0,5"], [1234, 0.5]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["1 234,5", "−2,5", "3,5-", "(4)"], [1234.5, -2.5, -3.5, -4]),
        (["12,34,567.5", "1'000", "40%", "1E-3", "５"], [1234567.5, 1000, 0.4, 0.001, 5]),
    ],
)
def test_numbers(tmp_path, cells, values):
    assert column(tmp_path, numbers, cells) == values


def test_what_can_be_read_two_ways_is_not_guessed(tmp_path):
    with pytest.raises(InputError, match=r"row 3, .* can be 1\.234 or 1234\. Set table\.decimal"):
        column(tmp_path, numbers, ["7", "1.234"])
    assert column(tmp_path, numbers, ["7", "1.234"], decimal=",") == [7, 1234]
    with pytest.raises(InputError, match=r"row 2, .*Set table\.day_first"):
        column(tmp_path, days, ["01/02/1970"])
    assert column(tmp_path, days, ["01/02/1970 12:00"], day_first=True) == [31.5]
    assert column(tmp_path, days, ["01/02/1970 6:00 PM"], day_first=False) == [1.75]
    with pytest.raises(InputError, match="is not a date like the column's others"):
        column(tmp_path, days, ["13/02/1970", "02/13/1970"])


def test_paths_and_limits(tmp_path, monkeypatch):
    path = save(FRAME, tmp_path / "table.csv")
    with pytest.raises(InputError, match="is missing"):
        load(tmp_path / "other.csv")
    with pytest.raises(InputError, match="is not a file"):
        load(tmp_path)
    with pytest.raises(InputError, match="is not an encoding"):
        load(path, encoding="ansi-ish")
    monkeypatch.setattr(table_file, "MAX_COLUMNS", 7)
    with pytest.raises(InputError, match="has 8 columns"):
        load(path)
    monkeypatch.setattr(table_file, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match="over the limit"):
        load(path)
