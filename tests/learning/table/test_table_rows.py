"""No row is lost on a guess, none that sums up others is trained on, and the rest are counted."""

import numpy as np
import pandas as pd
import pytest
from table_fixtures import clinic, load, save

from dppfl.schemas.errors import InputError

FRAME = clinic().drop(columns="Patient ID")
NUMBERS = ["age", "weight", "cost"]
DIGITS = pd.DataFrame(np.random.default_rng(0).integers(0, 10, (200, 4)))


def rows_of(task):
    return len(task.validation) + sum(map(len, task.client_rows.values()))


def written(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    "frame",
    [FRAME, DIGITS, FRAME[["city", "outcome"]], FRAME[[*NUMBERS, "outcome"]]],
    ids=["mixed", "numbers", "words", "measures"],
)
def test_no_cell_of_a_file_without_a_header_passes_for_a_label(tmp_path, frame):
    file = save(frame, tmp_path / "t.csv", header=False)
    cells = pd.read_csv(file, header=None, dtype=str)
    for label in {"9", "outcome", *cells[:12].stack().dropna()}:
        with pytest.raises(InputError, match=r"header is missing|no column") as refusal:
            load(file, label)
        assert repr(cells.iloc[0, 0]) in str(refusal.value)
        if frame.shape[1] > 2 or label not in ("9", "outcome"):
            assert "the header is missing" in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("1,2,3\n4,5,6\n7,8,9\n", "9"),
        ("P1,53,1\nP2,40,0\nP3,61,0\n", "P1"),
        ("T,2,8,3\n" + "I,5,12,3\nD,4,11,6\n" * 9, "T"),
    ],
)
def test_a_value_that_occurs_once_is_no_name_either(tmp_path, text, label):
    with pytest.raises(InputError, match="the header is missing"):
        load(written(tmp_path, text), label)


@pytest.mark.parametrize("label", ["ill", "Oslo", str(FRAME["age"][5]), "Ward 3", "result"])
def test_a_label_that_is_no_column_lists_the_columns(tmp_path, label):
    file = written(tmp_path, "Ward 3\n" + FRAME.to_csv(index=False))
    with pytest.raises(InputError, match=f"no column '{label}'. Its columns are 'age', 'weight'"):
        load(file, label)


@pytest.mark.parametrize(
    "names",
    [
        [0, 1, 2, 3],
        [2019, 2020, 2021, 2022],
        [0, 1, 2, "kind"],
        ["id", 3, 7, "y"],
        [2010, 2015, 2020, "y"],
        ["1. I like it", "2. It is good", "3. It is cheap", "y"],
        ["1x1", "1x2", "2x1", "y"],
        ["No", "Na", "0-10", "y"],
    ],
)
def test_numbers_can_be_names(tmp_path, names):
    frame = DIGITS.set_axis(names, axis=1)
    assert rows_of(load(save(frame, tmp_path / "t.csv"), str(names[-1]))) == 200
    if names[-1] == "y":
        assert rows_of(load(save(frame.assign(y=["a", "b"] * 100), tmp_path / "t.csv"), "y")) == 200


def test_a_class_can_be_named_like_its_column(tmp_path):
    frame = FRAME.replace({"outcome": {"ill": "outcome"}})
    assert rows_of(load(save(frame, tmp_path / "t.csv"))) == 200


def test_among_words_a_row_like_the_header_is_asked_about(tmp_path):
    text = FRAME[["city", "outcome"]].to_csv(index=False)
    file = written(tmp_path, text + text)
    with pytest.raises(InputError, match=r"row 202 is the same .* table\.repeated_header"):
        load(file)
    assert rows_of(load(file, repeated_header="skip")) == 400
    assert rows_of(load(file, repeated_header="keep")) == 401


def summed(frame, how="sum", **cells):
    return pd.DataFrame([{**frame[NUMBERS].agg(how).round(2), "outcome": "ill", **cells}])


def with_money(frame):
    return frame.assign(cost=frame["cost"].abs().map("${:,.2f}".format), age=None, weight=None)


LONG = clinic(rows=2500).drop(columns="Patient ID").assign(cost=lambda f: f["cost"].abs())
SUMMARIES = {
    "sums": (FRAME, summed(FRAME, city="Total")),
    "unnamed sums": (FRAME, summed(FRAME)),
    "one sum": (FRAME, summed(FRAME, age=None, weight=75)),
    "a word among numbers": (FRAME, summed(FRAME, age="Summe")),
    "means": (FRAME, summed(FRAME, "mean", city="Average")),
    "money": (with_money(LONG), with_money(summed(LONG))),
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_last_row_that_sums_up_the_others_stops_the_run(tmp_path, name):
    frame, last = SUMMARIES[name]
    clean = load(save(frame, tmp_path / "clean.csv"))
    text = pd.concat([frame, last]).to_csv(index=False) + "\nSource: the register\n\n"
    file = written(tmp_path, text)
    with pytest.raises(InputError, match=rf"row {len(frame) + 2} holds .*table\.footer_rows = 3\."):
        load(file)
    assert load(file, footer_rows=3).settings() == clean.settings()


def test_totals_elsewhere_stop_it_too_unless_they_are_declared_data(tmp_path):
    for row, parts in (
        (2, [summed(FRAME), FRAME]),
        (52, [FRAME[:50], summed(FRAME[:50]), FRAME[50:]]),
    ):
        file = save(pd.concat(parts)[FRAME.columns], tmp_path / "t.csv")
        with pytest.raises(InputError, match=f"row {row} holds the sums .*footer_rows = 0"):
            load(file)
        assert rows_of(load(file, footer_rows=0)) == 201


def test_ordinary_rows_are_not_taken_for_totals(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(15):
        shape = (60, random.integers(1, 5))
        for values in (random.poisson(0.3, shape), random.integers(-3, 4, shape)):
            frame = pd.DataFrame(values).add_prefix("x").assign(outcome=["Total", "Mean"] * 30)
            assert rows_of(load(save(frame, tmp_path / "t.csv"))) == 60


@pytest.mark.parametrize(
    "columns",
    [
        {"x": [0, 1, 0, 1, 0, 1, 0, 1, 0, 4]},
        {"x": [3, 1, 3, 2, -3, 1, -2, 3, -3, 5]},
        {"x": [5, 1, 1, 2, 1, 0, 0, 0, 0, 0], "z": range(20, 30)},
    ],
)
def test_a_few_small_numbers_can_add_up_by_chance(tmp_path, columns):
    file = save(pd.DataFrame({**columns, "outcome": ["a", "b"] * 5}), tmp_path / "t.csv")
    assert rows_of(load(file, categorical=("x",))) == 10


WORDS = FRAME[["outcome", "city", "smoker"]].to_csv(index=False)
NAMES, BODY = WORDS.split("\n", 1)


@pytest.mark.parametrize(
    ("text", "row", "setting"),
    [
        (WORDS + "Source: us,,\n", 202, "footer_rows"),
        (WORDS + "200,Total,\n", 202, "footer_rows"),
        (f"{NAMES}\n-,,-\n{BODY}", 2, "subheader_rows"),
        (f"{NAMES}\nAre you ill?,Where do you live?,Do you smoke?\n{BODY}", 2, "subheader_rows"),
    ],
    ids=["note", "count", "units", "questions"],
)
def test_a_row_that_is_not_data_does_not_become_a_class(tmp_path, text, row, setting):
    clean = load(written(tmp_path, WORDS))
    file = written(tmp_path, text)
    with pytest.raises(InputError, match=rf"row {row} holds a label that no .*\.{setting} = 1"):
        load(file)
    assert load(file, **{setting: 1}).settings() == clean.settings()


def test_a_second_header_with_other_names_is_refused_but_a_rare_class_is_not(tmp_path):
    with pytest.raises(InputError, match="row 202 holds a label that no other row has"):
        load(written(tmp_path, WORDS + WORDS.replace("city", "town")))
    assert "dead" in load(written(tmp_path, WORDS + "dead,Oslo,\n")).schema.label.values


def test_rows_of_units_have_a_setting_and_are_counted(tmp_path):
    frame = FRAME[NUMBERS]
    clean = load(save(frame, tmp_path / "t.csv"), "cost")
    text = frame.to_csv(index=False).replace("\n", "\nyears,kg,EUR\nint,float,float\n", 1)
    file = written(tmp_path, text)
    for given, advised in ((None, 1), (1, 2)):
        with pytest.raises(InputError, match=rf"set table\.subheader_rows = {advised}"):
            load(file, "cost", subheader_rows=given)
    task = load(file, "cost", subheader_rows=2)
    assert task.settings() == clean.settings()
    assert "left out 2 of 202 rows (subheader)" in task.describe()


def test_lines_that_look_like_rows_can_be_one_cell(tmp_path):
    file = written(tmp_path, FRAME.to_csv(index=False) + '1,2,3,"a,no,,\n4,5,6,b",no,,ill\n')
    with pytest.raises(InputError, match=r"row 202: .*table\.multiline_cells = true"):
        load(file)
    assert rows_of(load(file, multiline_cells=True)) == 201


def test_each_files_losses_are_counted_and_its_footer_is_its_own(tmp_path):
    text = FRAME.to_csv()
    unlabelled = FRAME[:2].assign(outcome=["", "N/A"]).to_csv()
    file = written(tmp_path, f"Ward 3\n{text}\n{unlabelled}\nA note\n")
    common = save(FRAME, tmp_path / "v.csv")
    task = load(file, validation=common, holdout=common, validation_footer_rows=5)
    assert (sum(map(task.samples, range(4))), len(task.validation)) == (200, 195)
    assert len(task.holdout) == 200
    assert task.describe().split("; ")[3:] == [
        f"{file}: left out 1 of 207 rows (above the header), 2 of 207 rows (empty), "
        "1 of 207 rows (the header again), 1 of 207 rows (footer), "
        "2 of 207 rows (no label: 'N/A' means missing unless table.classes lists it)",
        f"{common}: left out 5 of 200 rows (footer)",
        "left out 'column 1' (no name)",
    ]
    site = load(file, client=0, metadata=task.metadata())
    assert "2 of 207 rows (empty)" in site.describe()


def test_na_can_be_a_class_or_a_category(tmp_path):
    regions = np.resize(["EU", "NA", "APAC", "NA", ""], 200)
    file = save(FRAME.assign(region=regions), tmp_path / "t.csv")
    with pytest.raises(InputError, match=r"row 3, .*'NA' can be a class or mean missing"):
        load(file, "region")
    assert rows_of(load(file, "region", missing=("NA",))) == 80
    task = load(file, "region", classes=("EU", "NA", "APAC"))
    assert rows_of(task) == 160
    assert len(load(file, None, client=0, metadata=task.metadata()).client_rows[0]) == 160
    task = load(file)
    assert task.schema.categories[1].values == ("apac", "eu", "na")
    assert len(np.unique(task.validation.slots[:, 1])) == 4
