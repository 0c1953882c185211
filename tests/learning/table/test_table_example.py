"""The medical table example, through the commands that its docstring gives."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from table_fixtures import clinic, load, plain_average, save

from dppfl.cli import main
from dppfl.learning.table.predict import load_model

EXAMPLE = Path(__file__).parents[3] / "examples" / "medical_table.py"


def dppfl(line):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_example_matches_training_without_the_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE))["write_tables"](Path("cancer"))
    # A long silence, so that a busy machine loses no client and the two trainings are alike.
    summary = json.loads(
        dppfl(
            "run --csv cancer/patients.csv --label diagnosis --clients 5 --rounds 10"
            " --out runs/cancer --json --set deadlines.silence=60 --set deadlines.join=60"
        )
    )
    assert summary["rounds_committed"] == 10

    task = load("cancer/patients.csv", "diagnosis", clients=5)
    plain = plain_average([task] * 5, rounds=10)
    assert abs(summary["accuracy"] - task.evaluate(plain)) <= 0.01
    for name, tensor in load_file(summary["model"]).items():
        np.testing.assert_allclose(tensor, plain[name], atol=1e-4)

    dppfl("predict runs/cancer cancer/new_patients.csv --out diagnoses.csv")
    known, new = pd.read_csv("cancer/patients.csv"), pd.read_csv("diagnoses.csv")
    measures = known.columns.drop(["patient id", "diagnosis"])
    pooled = make_pipeline(StandardScaler(), LogisticRegression())
    pooled.fit(known[measures], known["diagnosis"])
    accuracy = (new["prediction"] == new["diagnosis"]).mean()
    assert accuracy >= pooled.score(new[measures], new["diagnosis"]) - 0.03


def test_trained_weights_keep_their_schema(tmp_path, monkeypatch):
    def schema(run):
        return load_model(Path(run))[0]

    monkeypatch.chdir(tmp_path)
    common = "run --csv t.csv --label outcome --clients 3"
    save(clinic(seed=1), "t.csv")
    dppfl(f"{common} --rounds 1 --out first")
    save(clinic(seed=2).assign(age=lambda frame: frame["age"] * 12), "t.csv")
    dppfl(f"{common} --rounds 1 --out fresh")
    dppfl(f"{common} --rounds 1 --out second --initial-model first/model.safetensors")
    assert schema("second") == schema("first") != schema("fresh")

    summary = json.loads(dppfl(f"{common} --rounds 2 --out first --extend --json"))
    task = load("t.csv", clients=3, metadata=schema("first").to_text())
    assert summary["accuracy"] == pytest.approx(task.evaluate(load_file(summary["model"])))
