"""What a run makes of unusual and of bad updates."""

import asyncio
import time

import ml_dtypes
import numpy as np
import pytest
from core_tasks import Scripted, adding, run
from safetensors.numpy import load_file, save_file

import dppfl
from dppfl.agents.jobs.vector_jobs import Unmask
from dppfl.schemas.wire.reasons import HaltReason


def test_large_changes_are_not_clipped(tmp_path):
    result = run(adding(lambda _: [0.5, 20, -100]), tmp_path)
    assert result.weights["w"].tolist() == [0.5, 20, -100]
    assert load_file(result.model)["w"].tolist() == [0.5, 20, -100]


def test_a_running_variance_arrives_as_it_is(tmp_path):
    variance = np.array([138, 92, 20], np.float32)
    start = {"bn.running_var": np.full(3, 0.1, np.float32)}
    result = run(Scripted(start, lambda *_: {"bn.running_var": variance}), tmp_path)
    assert result.weights["bn.running_var"].tolist() == [138, 92, 20]


def test_a_vanishing_variance_never_goes_negative(tmp_path):
    start = {"bn.running_var": np.linspace(1e-6, 1e-4, 200, dtype=np.float32)}
    task = Scripted(start, lambda weights, _: {name: 0 * old for name, old in weights.items()})
    result = run(task, tmp_path, field="compact", range=1000)
    assert result.weights["bn.running_var"].min() == 0


@pytest.mark.parametrize("start", [2**24 + 1, 2**62 + 1])
def test_a_counter_stays_a_whole_number(tmp_path, start):
    result = run(adding(lambda _: 200, start, np.int64), tmp_path, clients=7)
    for counter in (result.weights["w"], load_file(result.model)["w"]):
        assert (counter.shape, counter.dtype, int(counter)) == ((), np.int64, start + 200)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.uint8, np.int32])
def test_narrow_types_are_kept(tmp_path, dtype):
    result = run(adding(lambda at: at.client + 1, [4, 8], dtype), tmp_path, clients=3)
    for tensor in (result.weights["w"], load_file(result.model)["w"]):
        assert (tensor.dtype, tensor.tolist()) == (dtype, [6, 10])


def test_a_mask_of_booleans_goes_by_majority(tmp_path):
    def vote(weights, context):
        return {"w": np.array([context.client < 3, context.client < 2, context.client < 2])}

    result = run(Scripted({"w": np.array([False, False, True])}, vote), tmp_path)
    assert result.weights["w"].tolist() == [True, False, False]


def test_a_task_may_reuse_its_own_array(tmp_path):
    shared = np.zeros(3, np.float32)

    def step(weights, context):
        shared[:] = context.client
        weights["w"][:] = np.nan
        return {"w": shared}

    assert run(Scripted({"w": shared}, step), tmp_path).weights["w"].tolist() == [2, 2, 2]


def raising(_):
    raise ZeroDivisionError("no data today")


@pytest.mark.parametrize(
    ("bad", "reason", "logged"),
    [
        (lambda w: {"w": w * np.nan}, "not_finite", "'w' holds NaN"),
        (lambda w: {"w": w + np.inf}, "not_finite", "'w' holds NaN"),
        (lambda w: {"w": w + 1e30}, "out_of_range", "'w' changed by more than"),
        (lambda w: {"w": w.reshape(3, 1)}, "wrong_tensors", "'w' has shape (3, 1)"),
        (lambda w: {"w": w.astype(np.int8)}, "wrong_tensors", "'w' has dtype int8"),
        (lambda w: {"w": list(w)}, "wrong_tensors", "'w' is a list"),
        (lambda w: {}, "wrong_tensors", "'w' is missing"),
        (lambda w: {"w": w, "extra": w}, "wrong_tensors", "'extra' is not in the model"),
        (lambda w: None, "wrong_tensors", "returned NoneType"),
        (raising, "task_error", "ZeroDivisionError: no data today"),
    ],
)
def test_a_bad_update_sits_out_with_no_more_than_a_crowd(tmp_path, capsys, bad, reason, logged):
    def step(weights, context):
        return bad(weights["w"]) if context.client == 2 else {"w": weights["w"] + 0.5}

    result = run(Scripted({"w": np.zeros(3, np.float32)}, step), tmp_path, range=1e6)
    assert result.weights["w"].tolist() == [0.5] * 3
    assert result.rounds[0].clients == [0, 1, 3]
    assert result.rounds[0].dropped == {2: reason, 4: "cohort_incomplete"}
    assert logged in capsys.readouterr().err
    assert logged.encode() not in (result.out / "log/ready.log").read_bytes()


def test_a_huge_change_sits_out_though_no_range_is_declared(tmp_path):
    result = run(adding(lambda at: 1e30 if at.client == 2 else 0.5), tmp_path)
    assert result.rounds[0].dropped == {2: "out_of_range", 4: "cohort_incomplete"}
    assert result.weights["w"].tolist() == [0.5] * 3


def test_a_change_past_the_declared_range_sits_out(tmp_path):
    task = adding(lambda at: 2.5 if at.client == 0 else -2)
    result = run(task, tmp_path, field="compact", range=2, crowd=1)
    assert result.rounds[0].dropped == {0: "out_of_range"}
    assert result.weights["w"].tolist() == [-2] * 3


def test_when_every_client_raises_the_run_fails_with_the_error(tmp_path):
    with pytest.raises(dppfl.RunError, match=r"(?s)0 of 5 rounds.*no data today"):
        run(adding(raising), tmp_path, rounds=5)
    assert not (tmp_path / "run/model.safetensors").exists()


def test_a_round_with_too_few_clients_is_skipped_and_not_counted(tmp_path):
    task = adding(lambda at: np.nan if at.round == 2 and at.client < 3 else 1)
    result = run(task, tmp_path, rounds=2)
    assert [len(each.clients) for each in result.rounds] == [5, 0, 5]
    assert result.weights["w"].tolist() == [2] * 3


def test_skips_around_a_failed_seal_are_not_said_to_be_in_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(Unmask, "run", lambda *_: HaltReason.NONZERO_CHECK)
    task = adding(lambda at: 1 if at.round == 2 else np.nan)
    with pytest.raises(
        dppfl.RunError, match="0 of 1 rounds committed: it skipped 2 rounds without"
    ):
        run(task, tmp_path, crowd=3, max_skips=2)


def test_clients_that_never_return_stop_the_run(tmp_path):
    with pytest.raises(dppfl.RunError, match="2 rounds in a row were skipped"):
        run(adding(lambda _: 1), tmp_path, dropout=1, max_skips=2, deadlines={"silence": 0.1})


@pytest.mark.parametrize("holds_the_interpreter", [False, True])
def test_slow_training_is_not_a_dropout(tmp_path, holds_the_interpreter):
    def slowly(context):
        if context.client == 1:
            sum(range(60_000_000)) if holds_the_interpreter else time.sleep(0.6)
        return context.client

    result = run(adding(slowly), tmp_path, deadlines={"silence": 0.1})
    assert result.rounds[0].clients == [0, 1, 2, 3, 4]
    assert result.weights["w"].tolist() == [2] * 3


@pytest.mark.parametrize(
    ("samples", "mean"),
    [
        ([1, 1, 2], 2.75),
        ([10**6, 10**6, 2 * 10**6], 2.75),
        ([1, 1, 1000], 2.75),
        ([3, 3, 2], 2.125),
    ],
)
def test_weighting_by_samples(tmp_path, samples, mean):
    task = adding(lambda at: [1, 2, 4][at.client])
    task.samples = samples.__getitem__
    result = run(task, tmp_path, clients=3, weighting="samples")
    assert result.weights["w"].tolist() == [mean] * 3


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_server_optimisers_step_weights_and_average_buffers(tmp_path, optimizer):
    def step(weights, _):
        return {"w": weights["w"] + 1, "bn.running_var": weights["bn.running_var"] / 8}

    start = {"w": np.zeros(2), "bn.running_var": np.ones(2)}
    result = run(Scripted(start, step), tmp_path, rounds=3, server={"optimizer": optimizer})

    weight = first = second = 0
    for _ in range(3):
        if optimizer == "momentum":
            first = 0.9 * first + 1
            weight += first
        else:
            first, second = 0.9 * first + 0.1, 0.99 * second + 0.01
            weight += 0.01 * first / (second**0.5 + 1e-3)
    assert result.weights["w"] == pytest.approx([weight] * 2, rel=1e-6)
    assert result.weights["bn.running_var"].tolist() == [1 / 512] * 2


def test_a_run_stops_early_when_the_score_stalls(tmp_path):
    task = adding(lambda _: 1)
    task.evaluate = lambda weights: min(weights["w"][0], 3) / 10
    result = run(task, tmp_path, rounds=20, patience=2)
    assert (result.rounds_committed, result.ending) == (5, "stopped_early")


def test_a_run_starts_from_a_given_model(tmp_path):
    save_file({"w": np.array([1, 2, 3], np.float32)}, tmp_path / "start.safetensors")
    result = run(adding(lambda _: 1), tmp_path, initial_model=tmp_path / "start.safetensors")
    assert result.weights["w"].tolist() == [2, 3, 4]


def test_willingness_and_reported_accuracy_shape_the_groups(tmp_path):
    task = adding(lambda at: at.client)
    task.evaluate = lambda weights: weights["w"][0] / 100
    wishes = {"client-0": {"client-3": 2}}
    result = run(task, tmp_path, clients=7, rounds=2, willingness=wishes)
    assert result.rounds[0].groups == [[[0, 3], [1, 2, 4], [5, 6]]]
    assert result.rounds[1].groups == [[[0, 3], [1, 2], [4, 5, 6]]]


async def test_a_run_works_inside_an_event_loop(tmp_path):
    assert asyncio.get_running_loop().is_running()
    assert run(adding(lambda _: 1), tmp_path).rounds_committed == 1
