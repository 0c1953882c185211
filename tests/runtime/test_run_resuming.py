"""A run that goes on must go on with the same task, the same frozen weights and every order."""

import signal
import threading
import time

import numpy as np
import pytest
from audit_support import cli
from core_tasks import adding, run
from safetensors.numpy import load_file

import dppfl
from dppfl.agents.jobs.vector_jobs import Unmask
from dppfl.runtime.orders import give_order
from dppfl.schemas.wire.decisions import Revoke
from dppfl.schemas.wire.reasons import HaltReason


class Stepping:
    def __init__(self, rate, breaks=False):
        self.rate, self.breaks, self.calls = rate, breaks, 0

    def initial_weights(self):
        return {"w": np.zeros(2)}

    def train(self, weights, context):
        self.calls += 1
        assert not (self.breaks and context.committed)
        return {"w": weights["w"] + self.rate}


def stop_after_a_round(task, folder, **settings):
    task.breaks = True
    with pytest.raises(dppfl.RunError):
        run(task, folder, rounds=2, **settings)
    task.breaks = False


def test_a_changed_task_is_refused_by_name_unless_the_run_is_extended(tmp_path):
    stop_after_a_round(Stepping(0.5), tmp_path)
    with pytest.raises(dppfl.InputError, match=r"`rate` was 0.5 and is 1e-06.*--extend"):
        run(Stepping(1e-6), tmp_path, rounds=2)
    assert run(Stepping(0.25), tmp_path, rounds=2, extend=True).weights["w"][0] == 0.75


def test_a_changed_setting_of_a_section_is_named_whole(tmp_path):
    task, server = adding(lambda _: 1), {"optimizer": "momentum", "momentum": 0.5}
    run(task, tmp_path, server=server)
    with pytest.raises(dppfl.InputError, match=r"another `server.momentum` \(0.5\)"):
        run(task, tmp_path, server=server | {"momentum": 0.6}, rounds=2, extend=True)


def test_what_a_task_counts_for_itself_is_no_change(tmp_path):
    stop_after_a_round(task := Stepping(1), tmp_path)
    task.rate = np.float32(1)
    assert run(task, tmp_path, rounds=2).weights["w"][0] == 2


def test_a_task_can_say_what_its_settings_are(tmp_path):
    task = Stepping(0.5)
    task.settings = lambda: {"loss": "hinge", "margin": float("nan")}
    stop_after_a_round(task, tmp_path)
    task.settings = lambda: {"loss": "logistic", "margin": float("nan")}
    with pytest.raises(dppfl.InputError, match=r'task: `loss` was "hinge" and is "logistic"\. '):
        run(task, tmp_path, rounds=2)


def test_an_interrupt_stops_the_training_that_is_under_way(tmp_path):
    batches = []

    def endless(_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        try:
            for _ in range(6000):
                time.sleep(0.01)
        except KeyboardInterrupt:
            batches.append("interrupted")
            raise
        return 1

    task = adding(endless)
    with pytest.raises(KeyboardInterrupt):
        run(task, tmp_path)
    task.step = adding(lambda _: 2).step
    assert run(task, tmp_path).weights["w"][0] == 2
    assert batches == ["interrupted"]


def test_extending_a_run_whose_seal_was_abandoned_gives_all_its_rounds(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Unmask, "run", lambda *_: HaltReason.NONZERO_CHECK)
        with pytest.raises(dppfl.RunError, match="halted"):
            run(Stepping(1), tmp_path)
    assert cli("abandon", tmp_path / "run").exit_code == 0
    result = run(Stepping(1), tmp_path, rounds=4, extend=True)
    assert (result.rounds_committed, result.weights["w"][0]) == (4, 4)


def test_a_revocation_moves_no_other_clients_shard(tmp_path):
    seen = set()
    task = adding(lambda at: seen.add((at.client, at.clients)) or 1)
    out = run(task, tmp_path).out
    give_order(out, lambda _, number: Revoke(number, "client-0", alone=True))
    seen.clear()
    run(task, tmp_path, rounds=2, extend=True)
    assert seen == {(client, 5) for client in (1, 2, 3, 4)}


def with_frozen(base, takes=True):
    task = adding(lambda _: task.base[0])
    task.base = np.array(base, np.float32)
    task.frozen_weights = lambda: {"base": task.base}
    if takes:
        task.use_frozen_weights = lambda given: setattr(task, "base", given["base"])
    return task


@pytest.mark.parametrize("lost", ["model.safetensors", "../run.private/*/frozen.safetensors"])
def test_frozen_weights_that_differ_by_rounding_become_the_founders(tmp_path, lost):
    out = run(with_frozen([1, -np.inf]), tmp_path).out
    next(out.glob(lost)).unlink()
    result = run(with_frozen([1.001, -np.inf]), tmp_path, rounds=2, extend=True)
    assert load_file(result.model)["base"][0] == 1
    assert result.weights["w"][0] == 2


def test_other_frozen_weights_are_refused_with_the_cause(tmp_path):
    out = run(with_frozen([1, 2]), tmp_path).out
    with pytest.raises(dppfl.InputError, match="began with, at tensor 'base'"):
        run(with_frozen([1, 3]), tmp_path, rounds=2, extend=True)
    with pytest.raises(dppfl.InputError, match="another processor's rounding"):
        run(with_frozen([1, 2.001], takes=False), tmp_path, rounds=2, extend=True)
    for path in (out / "model.safetensors", *tmp_path.glob("run.private/*/frozen.safetensors")):
        path.unlink()
    with pytest.raises(dppfl.InputError, match=r"processors of different kinds.*from a file"):
        run(with_frozen([1, 2.001]), tmp_path, rounds=2, extend=True)
