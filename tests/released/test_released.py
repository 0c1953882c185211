"""What users stored with the released code opens whole."""

import io
import json
import runpy
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from audit_support import AS_RELEASED, cli, cli_json
from deployments import AGENTS, count_in, run_to_end, task_in

import dppfl
from dppfl.learning.privacy.account import PrivacyAccount
from dppfl.schemas.settings.task import PrivacySettings
from dppfl.schemas.task import BudgetSpentError
from dppfl.storage.model_file import load_weights

pytest_plugins = ["broker_fixtures", "released_code"]

STORED = Path(__file__).parent
FACTS = json.loads((STORED / "facts.json").read_text())
TASKS = STORED / "tasks.py"


def unpacked(name, folder):
    with tarfile.open(STORED / f"{name}.tar.xz") as packed:
        packed.extractall(folder, filter="data")
    return folder / name


def require_opens(run, facts, scratch):
    assert cli_json("status", run)[1]["model_digest"] == facts["model_digest"]
    report = cli("report", run, "--out", scratch / "report")
    assert report.exit_code == 0, report.output
    table = json.loads((scratch / "report/report.json").read_text())
    assert (table["audit"], table["federation"]) == ("pass", facts["federation"])
    assert table["ending"] == facts["ending"]
    for row, then in zip(table["rounds"], facts["rounds"], strict=True):
        assert set(row["counted"]) == {f"client-{index}" for index in then["clients"]}
        assert row["validation_score"] == then["validation_accuracy"]
        assert row["recovered_sums"] == then["recovered_sums"]
        assert (row["proved"], row["waits"], row["splits"]) == (False, [], [])
    page = (scratch / "report/report.html").read_text()
    assert facts["federation"] in page and "Clients announce no lengths" in page
    has_gate = bool(table["cohorts"])
    assert ("singles out nobody" in page) == has_gate != ("can reveal" in page)


@pytest.mark.parametrize("name", FACTS)
def test_a_released_run_is_audited_reported_exported_and_pruned(name, tmp_path):
    run, facts = unpacked(name, tmp_path), FACTS[name]
    require_opens(run, facts, tmp_path)
    last, written = facts["rounds"][-1]["number"], tmp_path / "last.safetensors"
    assert cli("audit", run, "--round", last, "--write-model", written).exit_code == 0
    assert written.read_bytes() == (run / "model.safetensors").read_bytes()
    assert cli("export", run, "--out", tmp_path / "run.tar").exit_code == 0
    assert cli("audit", tmp_path / "run.tar").exit_code == 0
    assert cli("prune", run).exit_code == 0
    assert cli("audit", run).exit_code == 0


def test_a_released_archive_opens(tmp_path):
    require_opens(STORED / "pruned.dppfl.tar", FACTS["pruned"], tmp_path)


def test_a_released_table_model_predicts_what_it_did(tmp_path):
    result = cli("predict", unpacked("table", tmp_path), STORED / "new_patients.csv")
    assert result.exit_code == 0, result.output
    now, then = pd.read_csv(io.StringIO(result.stdout)), pd.read_csv(STORED / "predictions.csv")
    pd.testing.assert_frame_equal(now, then, atol=1e-5)


def test_a_released_model_starts_a_new_run(tmp_path):
    start = unpacked("dropouts", tmp_path) / "model.safetensors"
    result = dppfl.run(
        f"{TASKS}:Drift", initial_model=start, clients=3, rounds=1, out=tmp_path / "new"
    )
    assert result.weights["count"] == load_weights(start)["count"] + 1


def test_a_released_privacy_account_stays_spent(tmp_path):
    shutil.copy(STORED / "privacy-account.json", tmp_path)
    account = PrivacyAccount(tmp_path, PrivacySettings(epsilon=2, delta=1e-5))
    assert account.epsilon() == pytest.approx(2)
    with pytest.raises(BudgetSpentError):
        account.charge(sample_rate=1 / 3, steps=3, updates_left=1)


KILLED = """
import os, runpy, sys, dppfl
task = runpy.run_path(sys.argv[1])["Drift"]()
train = task.train
task.train = lambda weights, context: os._exit(9) if context.round == 3 else train(weights, context)
dppfl.run(task, clients=4, rounds=4, seed=5, server={"optimizer": "momentum"}, out=sys.argv[2])
"""


def test_a_released_run_that_was_killed_resumes(release, tmp_path):
    release.python("-c", KILLED, TASKS, tmp_path / "run", code=9)
    drift = runpy.run_path(TASKS)["Drift"]
    resumed = dppfl.run(drift(), out=tmp_path / "run")
    settings = {"clients": 4, "rounds": 4, "seed": 5, "server": {"optimizer": "momentum"}}
    unbroken = dppfl.run(drift(), out=tmp_path / "unbroken", **settings, **AS_RELEASED)
    assert [each.number for each in resumed.rounds] == [1, 2, 3, 4]
    np.testing.assert_array_equal(resumed.weights["w"], unbroken.weights["w"])
    assert cli("audit", tmp_path / "run").exit_code == 0


def test_a_released_torch_run_is_extended_with_its_own_frozen_layer_and_splits(release, tmp_path):
    options = ("--task", f"{TASKS}:torch_task", "--clients", 3, "--seed", 5)
    release.cli("run", *options, "--rounds", 1, "--out", tmp_path / "run")
    release.cli("run", *options, "--rounds", 2, "--out", tmp_path / "unbroken")
    extended = dppfl.run(out=tmp_path / "run", extend=True, rounds=2)
    expected = load_weights(tmp_path / "unbroken/model.safetensors")
    for name, tensor in load_weights(extended.model).items():
        np.testing.assert_allclose(tensor, expected[name], atol=1e-6)
    assert cli("audit", tmp_path / "run").exit_code == 0


@pytest.mark.broker
async def test_released_agents_folders_run(release, kafka, tmp_path):
    root = tmp_path / "fed"
    options = ("--clients", 3, "--rounds", 2, "--bus", kafka.url, "--task", task_in(tmp_path))
    release.cli("init", root, *options)
    await run_to_end(root)
    holders = [name for name in AGENTS if name.startswith(("client", "committer"))]
    assert {count_in(root / name) for name in holders} == {2}
    # Upgraded agents write nothing that the released ones cannot read.
    assert release.cli("audit", root / "client-0").startswith("PASS")
