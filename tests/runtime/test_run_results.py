"""What a run gives its user: which model, under which name its score goes, and why it failed."""

import json
import shutil

import pytest
from audit_support import cli, cli_json
from core_tasks import adding, run
from safetensors.numpy import load_file

import dppfl

SCORES = (0.0, 0.9, 1.0, 0.9, 0.8, 0.7, 0.6, 1.5, 0.2, 0.1)


def scored(name=None):
    """Round N's model holds N, and scores SCORES[N]."""
    task = adding(lambda _: 1)
    task.evaluate = lambda weights: SCORES[int(weights["w"][0])]
    task.test_score = lambda weights: SCORES[int(weights["w"][0])] / 2
    if name is not None:
        task.score_name = lambda: name
    return task


@pytest.mark.parametrize(("rounds", "ending"), [(9, "stopped_early"), (4, "finished")])
def test_with_patience_the_result_is_the_best_model(tmp_path, rounds, ending):
    result = run(scored(), tmp_path, rounds=rounds, patience=3)
    assert (result.ending, result.rounds_committed) == (ending, min(rounds, 5))
    assert (result.model_round, result.validation_accuracy, result.accuracy) == (2, 1.0, 0.5)
    assert result.weights["w"].tolist() == load_file(result.model)["w"].tolist() == [2] * 3
    assert "round 2, which has the best recorded score" in cli("audit", result.out).output
    assert "Best model  round 2" in cli("status", result.out).output


def test_a_failing_test_score_does_not_hide_the_best_model(tmp_path):
    task = scored()
    task.test_score = lambda weights: 1 / 0
    result = run(task, tmp_path, rounds=4, patience=3)
    assert (result.model_round, result.validation_accuracy, result.test_accuracy) == (2, 1.0, None)


def test_a_task_may_have_plain_attributes_with_the_optional_methods_names(tmp_path):
    task = scored()
    task.score_name, task.use_seed, task.settings = "F1", True, {"rate": 1}
    assert run(task, tmp_path).score_name == "F1"


def test_without_patience_the_result_is_the_last_model(tmp_path):
    result = run(scored(), tmp_path, rounds=4)
    assert (result.model_round, load_file(result.model)["w"][0]) == (4, 4)


def test_no_model_is_called_the_best_if_none_has_a_score(tmp_path):
    task = adding(lambda _: 1)
    task.evaluate = lambda weights: float("nan") if weights["w"][0] else 0.5
    result = run(task, tmp_path, rounds=3, patience=2)
    assert result.model_round == 3
    assert "best" not in cli("audit", result.out).output


def test_the_audit_fails_a_last_model_in_place_of_the_best(tmp_path):
    result = run(scored(), tmp_path, rounds=9, patience=3)
    cli("audit", result.out, "--round", 5, "--write-model", tmp_path / "last.safetensors")
    (tmp_path / "last.safetensors").replace(result.model)
    audit = cli("audit", result.out)
    assert audit.exit_code == 1 and "not those that round 2 committed" in audit.output


def test_the_best_model_outlasts_pruning_and_extending(tmp_path):
    out = run(scored(), tmp_path, rounds=9, patience=3).out
    assert cli("prune", out).exit_code == 0
    result = run(scored(), tmp_path, rounds=6, extend=True)
    assert (result.rounds_committed, load_file(result.model)["w"][0]) == (6, 2)
    result = run(scored(), tmp_path, rounds=9, extend=True)
    assert (result.model_round, load_file(result.model)["w"][0]) == (7, 7)
    assert load_file(out / "model-round-2.safetensors")["w"][0] == 2
    assert cli("audit", out).exit_code == 0


@pytest.mark.parametrize("lost", [2, 5])
def test_a_model_that_pruning_spared_is_missed_before_the_run_goes_on(tmp_path, lost):
    result = run(scored(), tmp_path, rounds=9, patience=3)
    assert cli("prune", result.out, "--keep", 0).exit_code == 0
    assert cli("audit", result.out).exit_code == 0
    shutil.rmtree(result.out / f"log/vectors/{lost:06}")

    code, verdict = cli_json("audit", result.out)
    assert (code, [gap["round"] for gap in verdict["missing"]]) == (3, [lost])
    with pytest.raises(dppfl.InputError, match=f"cannot go on without .*{lost:06}"):
        run(scored(), tmp_path, rounds=6, extend=True)
    assert result.model.exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("accuracy", "validation accuracy 90.00%, test accuracy 45.00%"),
        ("R²", "validation R² 0.9, test R² 0.45"),
        (None, "validation score 0.9, test score 0.45"),
    ],
)
def test_a_score_carries_its_name_and_only_accuracy_is_a_percentage(tmp_path, capsys, name, words):
    result = run(scored(name), tmp_path, progress=True)
    assert words in capsys.readouterr().err
    assert words in cli("status", result.out).output
    assert result.score_name == (name or "score")


@pytest.mark.parametrize("name", ["", "two\nlines", "x" * 65, 5])
def test_a_name_that_cannot_be_shown_is_refused(tmp_path, name):
    with pytest.raises(dppfl.InputError, match="score_name"):
        run(scored(name), tmp_path)


def test_run_and_status_mean_the_same_by_each_name(tmp_path, monkeypatch):
    monkeypatch.setattr("dppfl.api.load_task", lambda *_, **__: scored("R²"))
    options = ("--clients", 3, "--set", "patience=2", "--out", tmp_path / "run")
    ran = json.loads(cli("run", *options, "--json").stdout)
    status = cli_json("status", tmp_path / "run")[1]
    names = ("score_name", "accuracy", "validation_accuracy", "test_accuracy", "model_round")
    assert [ran[n] for n in names] == [status[n] for n in names] == ["R²", 0.5, 1.0, 0.5, 2]


def test_training_that_moves_nothing_fails_and_says_so(tmp_path, capsys):
    with pytest.raises(dppfl.RunError, match="no weight has moved in 2 rounds"):
        run(adding(lambda _: 0), tmp_path, rounds=2, progress=True)
    assert capsys.readouterr().err.count("no weight moved") == 2


def test_training_that_has_converged_does_not_fail(tmp_path):
    assert run(adding(lambda at: at.round == 1), tmp_path, rounds=3).weights["w"][0] == 1


def test_a_tasks_exception_is_the_cause_of_the_runs_error(tmp_path):
    with pytest.raises(dppfl.RunError) as failure:
        run(adding(lambda _: {}["missing"]), tmp_path)
    assert isinstance(failure.value.__cause__, KeyError)


def test_each_client_has_a_private_folder_to_write_in(tmp_path):
    def count_own_rounds(context):
        with (context.private_folder / "rounds").open("a") as file:
            file.write("x")
        assert context.private_folder.stat().st_mode & 0o077 == 0
        return (context.private_folder / "rounds").stat().st_size

    assert run(adding(count_own_rounds), tmp_path, rounds=3).weights["w"][0] == 1 + 2 + 3
