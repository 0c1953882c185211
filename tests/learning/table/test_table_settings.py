"""A [table] setting is used or refused, and a score says what it is."""

import pytest
from table_fixtures import clinic, load, save

import dppfl
from dppfl.schemas.errors import InputError

pytest_plugins = ["released_code"]


@pytest.fixture
def file(tmp_path):
    return save(clinic(), tmp_path / "t.csv")


def test_settings_that_would_do_nothing_are_refused(file):
    for table, message in [
        ({"kind": "regression", "classes": (1, 2)}, "table.classes cannot go"),
        ({"classes": ("ill", "well"), "missing": ("Ill",)}, "both table.classes and"),
        ({"holdout_footer_rows": 1}, "for the file `holdout`, and none"),
        ({"numeric": ("height",)}, "no column 'height'"),
        ({"header_row": 900}, "is empty in row 900"),
    ]:
        with pytest.raises(InputError, match=message):
            load(file, **table)
    # It would reach every site's settings, and cost each of them a row.
    with pytest.raises(InputError, match=r"set table\.validation_footer_rows"):
        load(validation=file, footer_rows=1)


@pytest.mark.parametrize("client", [None, 0])
def test_a_setting_must_agree_with_a_fixed_schema(file, client):
    founding = {"model": "linear", "ignore": ("cost",), "categorical": ("age",), "validation": file}
    metadata = load(**founding).metadata()
    task = load(file, client=client, metadata=metadata, classes=("WELL", "ill"), **founding)
    assert task.metadata() == metadata
    for name, value in [
        ("hidden", 8),
        ("kind", "regression"),
        ("case_sensitive", True),
        ("classes", ("ill", "well", "dead")),
        ("ignore", ("weight",)),
        ("numeric", ("height",)),
        ("numeric", ("age",)),
        ("numeric", ("cost",)),
        ("categorical", ("weight",)),
    ]:
        with pytest.raises(InputError, match=rf"table\.{name} (cannot apply|names)"):
            load(file, client=client, metadata=metadata, validation=file, **{name: value})
    assert (
        "'cost', 'Patient ID' (not in the schema)"
        in load(save(clinic().iloc[:, ::-1], file), client=client, metadata=metadata).describe()
    )


def test_a_run_is_extended_on_a_file_without_its_ignored_column(file, tmp_path):
    out = {"out": tmp_path / "run", "progress": False}
    dppfl.run(csv=file, label="outcome", clients=3, rounds=1, table={"ignore": ["cost"]}, **out)
    with pytest.raises(InputError, match=r"table.*--extend"):
        dppfl.run(table={"learning_rate": 0.5}, **out)
    save(clinic(seed=1).drop(columns="cost"), file)
    assert dppfl.run(extend=True, rounds=2, table={"epochs": 1}, **out).rounds_committed == 2
    task = load(file, metadata=load(file).metadata(), ignore=("cost",))
    assert "'cost' (in table.ignore, but in no file)" in task.describe()


def test_an_agent_can_hold_the_founders_idle_settings(file):
    metadata = load(validation=file, model="linear").metadata()
    held = {"validation": file, "validation_fraction": 0.3, "model": "linear", "hidden": 8}
    assert load(file, client=0, metadata=metadata, **held).samples(0) == 200
    assert len(load(metadata=metadata, **held).validation) == 200


@pytest.mark.parametrize(
    ("saved", "table"),
    [
        ({"encoding": "cp1252"}, {"encoding": "cp1252"}),
        ({"encoding": "utf-16", "sep": "^"}, {"encoding": "utf-16", "separator": "^"}),
        ({"sep": ";", "decimal": ","}, {"decimal": ","}),
    ],
)
def test_a_sites_way_of_reading_spares_the_common_file(file, tmp_path, saved, table):
    metadata = load(validation=file).metadata()
    clean = load(file, client=0, metadata=metadata, validation=file).settings()
    own = save(clinic(), tmp_path / "own.csv", **saved)
    for common in (file, own):
        site = load(own, client=0, metadata=metadata, validation=common, **table)
        assert site.settings() == clean


def test_a_released_run_with_idle_settings_is_extended(release, file, tmp_path):
    idle = ("model=linear", "hidden=8", f"validation={file}", "validation_fraction=0.3")
    options = [word for setting in idle for word in ("--set", f"table.{setting}")]
    common = ("--csv", file, "--label", "outcome", "--clients", 3, "--rounds", 1)
    release.cli("run", *common, *options, "--out", tmp_path / "run")
    assert dppfl.run(out=tmp_path / "run", extend=True, rounds=2).rounds_committed == 2


def test_a_changed_cell_shows_in_the_tasks_settings(file, tmp_path):
    common = save(clinic(seed=1), tmp_path / "v.csv")
    task = load(file, validation=common)
    save(clinic().iloc[:, ::-1], file, sep=";")
    assert load(file, validation=common, metadata=task.metadata()).settings() == task.settings()
    frame = clinic()
    frame.loc[7, "age"] += 1
    changed = load(save(frame, file), validation=common).settings()
    assert [name for name in changed if changed[name] != task.settings()[name]] == ["training rows"]


def test_a_score_has_its_name_and_can_be_negative(file):
    assert load(file).score_name() == "accuracy"
    task = load(file, "cost")
    weights = task.initial_weights()
    weights["linear.bias"] += 3
    assert task.score_name() == "R²"
    assert task.evaluate(weights) == pytest.approx(-9, abs=0.5)
