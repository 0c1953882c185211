"""The schema that sites share, what it may hold, and the model that is trained on it."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import structlog
from table_fixtures import clinic, load, plain_average, save

from dppfl.learning.table import model as table_model
from dppfl.learning.table.schema import Classes
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Context


@pytest.fixture
def common(tmp_path):
    return save(clinic(seed=9), tmp_path / "validation.csv")


@pytest.fixture
def metadata(common):
    return load(validation=common).metadata()


def trial_score(tmp_path, frame, label="outcome", **table):
    task = load(save(frame, tmp_path / "trial.csv"), label, **table)
    return task.evaluate(plain_average([task] * 4))


def test_a_trial_gives_each_row_to_one_party_and_each_class_to_validation(tmp_path):
    frame = clinic()
    frame.loc[:1, "outcome"] = "rare"
    frame.loc[2:4, "outcome"] = None
    task = load(save(frame, tmp_path / "t.csv"))
    parts = [task.validation, *task.client_rows.values()]
    rows = np.nan_to_num(np.vstack([part.quantities for part in parts]))
    assert len(rows) == len(np.unique(rows, axis=0)) == 197
    assert 39 <= len(task.validation) <= 41
    assert sum(map(task.samples, range(4))) == 197 - len(task.validation)
    assert task.schema.label.values == ("ill", "rare", "well")
    assert "left out 3 of 200 rows (no label)" in task.describe()


@pytest.mark.parametrize("model", ["mlp", "linear"])
def test_learns_classes_and_quantities(tmp_path, model):
    frame = clinic(rows=600)
    assert trial_score(tmp_path, frame, model=model) > 0.9
    price = 1e6 + 1e4 * frame["age"] + 3e5 * (frame["city"] == "Oslo")
    assert trial_score(tmp_path, frame.assign(price=price), "price", model=model) > 0.98


def test_the_hidden_layer_learns_what_is_not_linear(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 2)), columns=["a", "b"])
    frame["outcome"] = frame["a"] * frame["b"] > 0
    assert trial_score(tmp_path, frame) > 0.93
    assert trial_score(tmp_path, frame, model="linear") < 0.7


def test_learns_from_a_value_being_missing(tmp_path):
    frame = clinic(rows=400)
    frame.loc[frame["outcome"] == "ill", "cost"] = None
    assert trial_score(tmp_path, frame[["cost", "outcome"]]) == 1


@pytest.mark.parametrize(
    ("values", "table", "classes"),
    [
        (np.arange(200) % 3 * 5, {}, ("0", "5", "10")),
        (np.arange(200) % 3, {"kind": "regression"}, None),
        (np.arange(200) % 50, {}, None),
        (np.arange(200) % 4 / 8, {}, None),
        (np.tile(["None", "Apnea"], 100), {}, ("Apnea", "None")),
        (np.tile(["1", "1,000"], 100), {"kind": "classification"}, ("1,000", "1")),
        (np.tile(["a", "b"], 100), {"classes": ("a", "b", "c")}, ("a", "b", "c")),
        (np.tile(["Aa", "AA"], 100), {"case_sensitive": True}, ("AA", "Aa")),
    ],
)
def test_the_kind_of_label(tmp_path, values, table, classes):
    label = load(save(clinic().assign(outcome=values), tmp_path / "t.csv"), **table).schema.label
    assert (label.values if isinstance(label, Classes) else None) == classes


@pytest.mark.parametrize("label", ["outcome", "cost"])
def test_gradients_match_finite_differences(tmp_path, label):
    task = load(save(clinic(), tmp_path / "t.csv"), label, hidden=3)
    rows, random = task.validation, np.random.default_rng(0)
    weights = {name: random.normal(0, 0.3, t.shape) for name, t in task.initial_weights().items()}

    def loss(name, step):
        out = table_model.predict(task.schema, {**weights, name: weights[name] + step}, rows)
        if label == "cost":
            return np.square(out[:, 0] - rows.targets).mean() / 2
        return -np.log(out[np.arange(len(rows)), rows.targets.astype(int)]).mean()

    for name, slope in table_model.gradients(task.schema, weights, rows).items():
        step = random.normal(0, 1e-6, slope.shape)
        change = (loss(name, step) - loss(name, -step)) / 2
        assert change == pytest.approx(np.vdot(slope, step), rel=1e-4)


def test_fedprox_keeps_a_client_near_the_global_model(tmp_path):
    task = load(save(clinic(), tmp_path / "t.csv"))
    start = task.initial_weights()

    def distance(mu):
        trained = task.train(start, Context(0, 4, 1, 0, 5, 7, proximal_mu=mu))
        return sum(np.square(trained[name] - start[name]).sum() for name in start)

    assert distance(0) > 2 * distance(0.1) > 4 * distance(1) > 100 * distance(1000) > 0


def test_the_schema_owes_nothing_to_training_rows(tmp_path):
    frame = clinic()
    task = load(save(frame, tmp_path / "t.csv"))
    cost = next(i for i, q in enumerate(task.schema.quantities) if q.name == "cost")
    column = task.schema.quantities[cost]
    standardised = ((frame["cost"] - column.mean) / column.scale).astype(np.float32)
    private = ~standardised.isin(task.validation.quantities[:, cost])
    assert private.sum() == 160
    frame.loc[private, ["age", "cost", "city"]] = [117, 1e6, "Svalbard"]
    assert load(save(frame, tmp_path / "t.csv")).metadata() == task.metadata()


def test_identifiers_and_rare_values_are_not_published(tmp_path):
    frame = clinic().assign(
        patientId=np.tile(["P-17", "P-18"], 100),
        remark=[f"secret {row}" for row in range(200)],
        titre=[31337.0] + [None] * 199,
        paid=np.arange(200) * 7,
    )
    frame.loc[:3, "city"] = "Svalbard"
    task = load(validation=save(frame, tmp_path / "v.csv"))
    for private in ("p-17", "secret", "svalbard", "31337", "patient", "titre"):
        assert private not in task.metadata().casefold()
    assert "paid" in task.schema.features
    assert "'patientId' (an identifier)" in task.describe()
    assert "'remark' (an identifier or free text)" in task.describe()


def test_columns_can_be_chosen(common):
    schema = load(
        validation=common, numeric=("patient id",), categorical=("AGE",), ignore=("city", "seen")
    ).schema
    assert [c.name for c in schema.quantities] == ["cost", "Patient ID", "smoker", "weight"]
    assert [c.name for c in schema.categories] == ["age"]
    with pytest.raises(InputError, match=r"no column 'town', which table\.ignore names"):
        load(validation=common, ignore=("town",))
    with pytest.raises(InputError, match="in both label and ignore"):
        load(validation=common, ignore=("outcome",))


def test_sites_agree_whatever_their_columns_order_and_format(tmp_path, common, metadata):
    frames = [clinic(seed=seed) for seed in range(3)]
    files = [
        save(frames[0], tmp_path / "0.csv"),
        save(frames[1].iloc[:, ::-1], tmp_path / "1.csv", sep=";", decimal=","),
        save(frames[2].rename(columns=str.upper).assign(ward=3), tmp_path / "2.csv"),
    ]
    sites = [load(file, None, client=k, metadata=metadata) for k, file in enumerate(files)]
    alike = [
        load(save(frame, tmp_path / "alike.csv"), client=k, metadata=metadata)
        for k, frame in enumerate(frames)
    ]
    weights = plain_average(sites)
    np.testing.assert_equal(weights, plain_average(alike))
    assert {site.metadata() for site in sites} == {metadata}
    assert sites[1].samples(1) == 200
    assert sites[0].evaluate(weights) is None
    assert load(validation=common, metadata=metadata).evaluate(weights) > 0.94


def test_a_category_that_only_sites_have_is_learned(tmp_path, metadata):
    frame = clinic(rows=400)
    frame.loc[:99, ["city", "outcome"]] = ["Svalbard", "ill"]
    own = save(frame[:100], tmp_path / "own.csv")
    site = load(save(frame, tmp_path / "site.csv"), client=0, metadata=metadata, validation=own)
    assert site.evaluate(plain_average([site])) > 0.97


def test_only_parties_that_are_not_clients_open_the_holdout(tmp_path, common, metadata):
    flipped = clinic(seed=9).replace({"outcome": {"ill": "well", "well": "ill"}})
    files = {"validation": common, "holdout": save(flipped, tmp_path / "holdout.csv")}
    site = load(common, client=0, metadata=metadata, **files)
    gate = load(metadata=metadata, **files)
    weights = plain_average([site])
    assert gate.holdout_score(weights) == pytest.approx(1 - gate.evaluate(weights))
    assert site.holdout_score(weights) is None
    assert load(metadata=metadata, validation=common).holdout_score(weights) is None


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (clinic().rename(columns={"age": "ages"}), "no column 'age', which the federation's"),
        (clinic().drop(columns="outcome"), "no column 'outcome'"),
        (clinic().replace({"outcome": {"ill": "sick"}}), "'sick' is not one of the classes"),
        (clinic().assign(age="old"), "row 2, column 'age': 'old' is not a number"),
        (clinic().assign(seen=45000), "'45000' is not a date"),
        (clinic()[:0], "no rows of data"),
    ],
)
def test_a_site_that_does_not_fit_is_refused(tmp_path, metadata, frame, message):
    with pytest.raises(InputError, match=message):
        load(save(frame, tmp_path / "site.csv"), client=0, metadata=metadata)


def test_a_site_is_warned_of_other_units_and_spellings(tmp_path, common, metadata):
    odd = clinic().assign(weight=lambda frame: frame["weight"] * 2.2, city="OSL")
    with structlog.testing.capture_logs() as logs:
        load(common, client=0, metadata=metadata)
        assert not logs
        load(save(odd, tmp_path / "site.csv"), client=0, metadata=metadata)
    unit, spelling = (entry["event"] for entry in logs)
    assert "'weight'" in unit
    assert "'city'" in spelling


def test_settings_that_do_not_fit_the_federation(common, metadata):
    newer = metadata.replace('"version":1', '"version":2')
    for arguments, message in [
        ({"csv": common, "label": None}, "needs `label`"),
        ({}, "needs a table"),
        ({"client": 0, "metadata": metadata}, "has no table"),
        ({"csv": common, "client": 0}, "not set up for a table"),
        ({"csv": common, "client": 0, "metadata": "my notes"}, "not set up for a table"),
        ({"csv": common, "client": 0, "metadata": newer}, "version 2"),
        ({"csv": common, "client": 0, "metadata": metadata, "label": "age"}, "is 'outcome'"),
    ]:
        with pytest.raises(InputError, match=message):
            load(**arguments)


def test_tables_do_not_import_torch():
    modules = "dppfl.learning.load, dppfl.learning.table.task, dppfl.learning.table.predict"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
