"""`dppfl predict`."""

import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file
from sklearn.metrics import r2_score
from table_fixtures import clinic, load, plain_average, save

from dppfl.cli.runs.predict import command
from dppfl.learning.table.reading import file as table_file
from dppfl.schemas.errors import InputError


def trained(folder, frame, label="outcome", **table):
    task = load(save(frame, folder / "train.csv"), label, **table)
    save_file(plain_average([task] * 4), folder / "model.safetensors", {"dppfl": task.metadata()})
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("run"), clinic(rows=600), missing=(-999,))


def predict(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def as_text(source, **options):
    return pd.read_csv(source, dtype=str, keep_default_na=False, **options)


def output(result, **options):
    return as_text(io.BytesIO(result.stdout_bytes), **options)


def test_adds_predictions_to_the_rows_as_they_were_written(run, tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "_CHUNK_CELLS", 50)
    new = clinic(seed=0).iloc[:, ::-1]
    file = save(new.drop(columns="outcome"), tmp_path / "new.csv")
    given = as_text(file)
    file.write_bytes(b"Ward 3\n" + file.read_bytes().replace(b"\n", b"\n" * 20, 3))
    result = output(predict(run, file))
    assert list(result)[-3:] == ["prediction", "probability_ill", "probability_well"]
    assert result.iloc[:, :-3].equals(given)  # The identifiers keep their leading zeros.
    assert (result["prediction"] == new["outcome"]).mean() > 0.95
    assert (
        (result["probability_ill"].astype(float) > 0.5) == (result["prediction"] == "ill")
    ).all()


def test_one_row_gets_the_same_answer_as_among_many(run, tmp_path):
    new = clinic(seed=1)
    many = predict(run / "model.safetensors", save(new, tmp_path / "many.csv"))
    row = new["weight"].isna().idxmax()
    one = predict(run, save(new.loc[[row]], tmp_path / "one.csv", na_rep="-999"))
    assert float(output(one)["probability_ill"][0]) == pytest.approx(
        float(output(many)["probability_ill"][row]), abs=2e-6
    )
    accuracy = (output(many)["prediction"] == new["outcome"]).mean()
    assert f"Accuracy on the 200 rows that have a label: {accuracy:.2%}" in many.stderr


GRADES = pd.DataFrame(
    {"grade": np.tile(["Good", "Poor", "Average"], 70), "score": np.arange(210) * 37 % 100}
).assign(outcome=lambda frame: np.where(frame["score"] > 50, "ill", "well"))


@pytest.mark.parametrize(
    "text",
    [
        "grade,score\nGood,30\nPoor,70\nAverage,55\n",
        "grade,score\nGood,30\nSum,70\nTotal,100\n",
        "grade,score\nGood,30\nPoor,70\nMean,50\n",
        "grade,score\nGood,30\ngrade,70\nGrade,\n",
        "grade,score\n# 1,30\nNA,NA\nNone,?\n",
        "grade,score,a,b\nGood,30,x,y\n,70,,\nSource: the ward's register,,,\n",
        "score,grade\nNA,\n?,\n1,Good\n",
        ",grade\n0,grade\n1,Good\n2,Total\n",
        "grade\nGood\ngrade\nTotal\n",
        'grade\nGood\n""\nSee the note below\n',
        "score\n1\nNA\n1\n",
    ],
)
def test_each_row_that_fits_gets_a_prediction(tmp_path, text):
    given = as_text(io.StringIO(text))
    trained(tmp_path, GRADES.filter([*given, "outcome"]))
    (tmp_path / "new.csv").write_text(text)
    result = predict(tmp_path, tmp_path / "new.csv")
    assert len(given) == 3
    assert output(result).iloc[:, :-3].equals(given)
    assert "left out" not in result.stderr


def test_options_settle_what_is_unclear_and_what_is_left_out_is_counted(tmp_path):
    trained(tmp_path, GRADES)
    file = tmp_path / "new.csv"
    file.write_text("Ward,3\ngrade,score\nGood,30\n\ngrade,score\nPoor,70\nTotal,100\nBy hand\n")
    with pytest.raises(InputError, match=r"row 1 above it fits .* set --header-row 2\."):
        predict(tmp_path, file)
    with pytest.raises(InputError, match=r"row 8: .* set --footer-rows 1\."):
        predict(tmp_path, file, "--header-row", 2)
    result = predict(tmp_path, file, "--header-row", 2, "--footer-rows", 1)
    assert "row 7 holds the sums of other rows" in result.stderr
    assert "set --footer-rows 2." in result.stderr
    result = predict(tmp_path, file, "--header-row", 2, "--footer-rows", 2)
    assert output(result)["grade"].tolist() == ["Good", "Poor"]
    assert result.stderr == (
        f"{file}: left out 1 of 7 rows (above the header), 1 of 7 rows (empty), "
        "1 of 7 rows (the header again), 2 of 7 rows (footer)\n"
    )


def test_units_can_be_left_out_and_rows_numbered_1_2_3_are_no_sums(tmp_path):
    trained(tmp_path, GRADES)
    file = tmp_path / "new.csv"
    file.write_text("id,grade,score\n,,points\n1,Good,30\n2,Poor,70\n3,Good,55\n")
    with pytest.raises(InputError, match=r"row 2, .* set --subheader-rows 1\."):
        predict(tmp_path, file)
    result = predict(tmp_path, file, "--subheader-rows", 1)
    assert len(output(result)) == 3
    assert result.stderr == f"{file}: left out 1 of 4 rows (subheader)\n"


def test_evident_totals_get_no_prediction(run, tmp_path):
    new = clinic(rows=20)
    file = save(pd.concat([new, new[["age", "cost"]].sum().to_frame().T]), tmp_path / "new.csv")
    with pytest.raises(InputError, match=r"row 22 holds the sums .* set --footer-rows 1\."):
        predict(run, file)
    assert len(output(predict(run, file, "--footer-rows", 1))) == 20
    assert len(output(predict(run, file, "--footer-rows", 0))) == 21


def test_a_score_is_given_as_it_is_or_the_reason_why_not(run, tmp_path):
    trained(tmp_path, GRADES.assign(dose=GRADES["score"] + 0.5), "dose")
    new = save(GRADES.assign(dose=99.5 - GRADES["score"]), tmp_path / "new.csv")
    result = predict(tmp_path, new)
    rows = pd.read_csv(io.StringIO(result.stdout))
    words, value = result.stderr.split(": ")
    assert words == "R² on the 210 rows that have a label"
    assert float(value) == pytest.approx(r2_score(rows["dose"], rows["prediction"]), abs=1e-3)
    assert float(value) < -2
    assert "never varies" in predict(tmp_path, save(GRADES.assign(dose=3), new)).stderr
    unknown = predict(run, save(clinic().assign(outcome="sick"), new))
    assert "No accuracy: " in unknown.stderr
    assert len(output(unknown)) == 200


def test_a_quantity_comes_back_in_its_own_unit_and_the_files_format(tmp_path):
    frame = clinic(rows=600).assign(dose=lambda frame: 500 + frame["age"] / 10)
    trained(tmp_path, frame, "dose")
    predict(
        tmp_path, save(frame, tmp_path / "n.csv", sep=";", decimal=","), "--out", tmp_path / "o.csv"
    )
    result = pd.read_csv(tmp_path / "o.csv", sep=";", decimal=",")
    assert np.abs(result["prediction"] - frame["dose"]).mean() < 0.2


def test_names_and_cells_stay_text_in_a_spreadsheet(tmp_path):
    frame = clinic().replace({"outcome": {"ill": "=1+1"}})
    trained(tmp_path, frame)
    new = frame.assign(**{"@sum(a1)": "-2+3", "note": "a\r=b", "change": "-5%"})
    result = output(predict(tmp_path, save(new, tmp_path / "new.csv", quoting=1)))
    assert set(result["prediction"]) == {"'=1+1", "well"}
    assert result.loc[0, ["'@sum(a1)", "note", "change"]].tolist() == ["'-2+3", "a\r=b", "-5%"]
    assert (result["cost"].astype(float) == frame["cost"]).all()


def test_an_agents_folder_stands_for_its_run(run, tmp_path):
    (tmp_path / "agent.toml").touch()
    (tmp_path / "run").symlink_to(run)
    new = save(clinic(), tmp_path / "new.csv")
    assert predict(tmp_path, new).stdout == predict(run, new).stdout


def test_its_own_output_can_be_its_input(run, tmp_path):
    predict(run, save(clinic(), tmp_path / "new.csv"), "--out", tmp_path / "out.csv")
    result = output(predict(run, tmp_path / "out.csv"))
    assert result["prediction"].equals(result["new_prediction"])


def test_bad_input_is_refused_and_nothing_is_overwritten(run, tmp_path):
    new = save(clinic(), tmp_path / "new.csv")
    before = new.read_bytes()
    save_file({"w": np.zeros(1)}, tmp_path / "other.safetensors")
    save_file({"w": np.zeros(1)}, tmp_path / "cut.safetensors", {"dppfl": load(new).metadata()})
    for arguments, message in [
        ((run, new, "--out", new), "exists already"),
        ((run, new, "--out", tmp_path / "no" / "out.csv"), "Cannot write"),
        ((tmp_path, new), "model.safetensors is missing"),
        ((new, run), "is not a model file"),
        ((tmp_path / "other.safetensors", new), "not set up for a table"),
        ((tmp_path / "cut.safetensors", new), "do not fit"),
        ((run, save(clinic().drop(columns="age"), tmp_path / "a.csv")), "no column 'age'"),
        ((run, save(clinic().assign(seen="1/2/2024"), tmp_path / "b.csv")), "--day-first"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(*arguments)
    assert new.read_bytes() == before
    assert len(output(predict(run, tmp_path / "b.csv", "--day-first"))) == 200
