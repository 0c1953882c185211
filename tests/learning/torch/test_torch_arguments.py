"""Each of TorchTask's arguments is used or refused, and a resumed run can tell a change."""

import json
import random
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from learning_support import ROOT, context, same_weights
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torch_zoo import accuracy, mlp, points

import dppfl
from dppfl.schemas.errors import InputError


def task_with(**options):
    usual = {"make_model": mlp, "client_dataset": points, "validation": points(9), "device": "cpu"}
    return dppfl.TorchTask(**usual | options)


def drawn(_client):
    return TensorDataset(torch.randn(48, 8), torch.randint(3, (48,)))


def outcome(task):
    return task.initial_weights() | {"data": task.client_dataset(0).tensors[0].numpy()}


@pytest.mark.parametrize("privacy", [{}, {"epsilon": 3, "delta": 1e-5}])
def test_the_runs_seed_applies_unless_the_task_has_its_own(privacy, tmp_path):
    reused, fixed = (task_with(client_dataset=drawn, seed=seed, **privacy) for seed in (None, 0))
    untold = outcome(reused)
    for seed in (1, 2, 0):
        reused.use_seed(seed)
        fixed.use_seed(seed)
        assert same_weights(outcome(reused), outcome(task_with(client_dataset=drawn, seed=seed)))
        assert same_weights(outcome(reused), untold) == (seed == 0)
        assert same_weights(outcome(fixed), untold)
        now = context(private_folder=tmp_path / str(seed))
        reused.train(reused.initial_weights(), now)
        assert (reused.privacy_spent(now) is not None) == bool(privacy)


def adam(**more):
    return {"optimizer": lambda parameters: torch.optim.Adam(parameters, **more)}


def dropping(rate):
    return {"make_model": lambda: mlp().append(nn.Dropout(rate))}


def own_fit(model, data, context, rate): ...


def fitting(rate=0.1, decay=0.1, floor=0.1):
    """Only its three rates are settings. The clock and the best loss differ each time."""
    source = f"""if True:
        def make(rate, best):
            def fit(model, data, context, floor={floor}):
                nonlocal best
                best = min(best, rate * DECAY + floor + START)
            return fit
    """
    exec(source, script := {"DECAY": decay, "START": time.time()})
    return {"fit": script["make"](rate, random.random())}


@pytest.mark.parametrize(
    ("before", "after", "name"),
    [
        ({"learning_rate": 0.5}, {"learning_rate": 1e-6}, "learning_rate"),
        (adam(lr=0.5), adam(lr=1e-6), "learning_rate"),
        (adam(), adam(betas=(0.5, 0.9)), "optimizer.betas"),
        (adam(), {"optimizer": torch.optim.NAdam, "learning_rate": 1e-3}, "optimizer"),
        ({}, {"epochs": 2}, "epochs"),
        ({}, {"steps": 2}, "steps"),
        ({}, {"batch_size": 2}, "batch_size"),
        ({}, {"seed": 0}, "seed"),
        ({}, {"metric": accuracy}, "metric"),
        ({"schedule": lambda done: 0.5**done}, {"schedule": lambda done: 0.4**done}, "schedule"),
        ({"fit": partial(own_fit, rate=1)}, {"fit": partial(own_fit, rate=2)}, "fit.rate"),
        (fitting(), fitting(rate=1e-6), "fit.rate"),
        (fitting(), fitting(decay=0.5), "fit.DECAY"),
        (fitting(), fitting(floor=0.5), "fit.floor"),
        ({"loss": nn.NLLLoss()}, {"loss": nn.NLLLoss(torch.ones(3))}, "loss.weight"),
        ({"epsilon": 1, "delta": 1e-5}, {"epsilon": 2, "delta": 1e-5}, "epsilon"),
        (dropping(0.1), dropping(0.5), "make_model"),
    ],
)
def test_a_changed_argument_shows_under_its_name(before, after, name):
    old, new = task_with(**before).settings(), task_with(**after).settings()
    assert {key for key in old | new if old.get(key) != new.get(key)} == {name}


def test_settings_need_no_clients_data_and_are_the_same_in_another_process():
    script = """if True:
        import functools, json, torch, dppfl
        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.source, self.kinds = repr(object()), {"a", "b", "c"}
        step = functools.partial(lambda model, batch, **_: 0, weight=2, helper=object())
        settings = dppfl.TorchTask(Net, lambda _: 1 / 0, step=step).settings()
    """
    here = {"__name__": "elsewhere"}
    exec(script, here)
    command = [sys.executable, "-c", script + "\nprint(json.dumps(settings))"]
    there = subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout
    assert json.loads(there) == here["settings"]
    assert here["settings"]["step.weight"] == 2


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "accuracy"),
        ({"validation": None}, "score"),
        ({"score": accuracy}, "accuracy"),
        ({"metric": partial(torch.dist, p=1)}, "dist"),
        ({"metric": lambda outputs, targets: 0}, "score"),
        ({"metric": lambda outputs, targets: 0, "score_name": "AUC"}, "AUC"),
    ],
)
def test_a_score_is_named_without_any_clients_data(options, name):
    assert task_with(client_dataset=[], **options).score_name() == name


def test_frozen_weights_can_be_replaced():
    def make_model():
        return nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 3))

    ours, theirs = (task_with(make_model=make_model, seed=seed) for seed in (1, 2))
    ours.use_frozen_weights(theirs.frozen_weights())
    assert same_weights(ours.frozen_weights(), theirs.frozen_weights())
    start = theirs.initial_weights()
    assert same_weights(ours.train(start, context()), theirs.train(start, context()))
    with pytest.raises(InputError, match="do not fit"):
        ours.use_frozen_weights({"0.weight": np.zeros(1)})


def loader(seed):
    return DataLoader(points(seed), 16)


LOADERS = {"client_dataset": loader, "validation": loader(9)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({**LOADERS, "batch_size": 8}, "`batch_size` would be ignored"),
        ({**LOADERS, "collate": lambda rows: default_collate(rows)}, "`collate` would be ignored"),
        ({"fit": print, "score": print, "batch_size": 8}, "`batch_size` cannot be combined"),
        ({"delta": 1e-5}, "`delta` has no effect without `epsilon`"),
        ({"clip_norm": 2}, "`clip_norm` has no effect without `epsilon`"),
        ({"score_name": "AUC"}, "`score_name` names your own"),
        ({"score": print, "score_name": "a\nb"}, "printable"),
        ({"score": print, "score_name": "a" * 65}, "printable"),
        ({"metric": print, "validation": None}, "`metric` has nothing to score"),
        ({"client_dataset": []}, "lists 0 data sets"),
        ({"seed": 0.5}, "`seed`"),
        ({"collate": 3}, "`collate` must be a function"),
    ],
)
def test_an_argument_without_effect_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        task = task_with(**options)
        task.check_client(0)
        task.score_name()
