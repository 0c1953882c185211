import json
from functools import partial

import numpy as np
import pytest
import torch
from learning_support import blobs, context, same_weights
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dppfl.learning.privacy import secure_noise
from dppfl.learning.privacy.account import FILE_NAME, PrivacyAccount
from dppfl.learning.torch.task import TorchTask
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.task import PrivacySettings
from dppfl.schemas.task import BudgetSpentError

BUDGET = {"epsilon": 3, "delta": 1e-5}
unit_step = partial(torch.optim.SGD, lr=1)


def private_task(model=lambda: nn.Linear(8, 3), data=blobs, **options):
    return TorchTask(model, data, blobs(99), **{**BUDGET, **options})


def update(task, folder, **more):
    before = task.initial_weights()
    after = task.train(task.initial_weights(), context(private_folder=folder, **more))
    return np.concatenate([(after[name] - before[name]).ravel() for name in before])


def test_noise_is_standard_normal_and_uncorrelated():
    noise = secure_noise.gaussian(200_001).numpy()
    assert stats.kstest(noise, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(noise[:-1], noise[1:])[0, 1]) < 0.02


def test_batches_are_poisson_samples():
    sizes = [len(secure_noise.poisson_sample(1000, 0.1)) for _ in range(2000)]
    assert np.mean(sizes) == pytest.approx(100, abs=1.5)
    assert np.var(sizes) == pytest.approx(90, abs=20)


@pytest.mark.parametrize("epsilon", [1, 3, 8])
def test_the_account_agrees_with_opacus_even_when_a_round_is_repeated(tmp_path, epsilon):
    budget = PrivacySettings(epsilon=epsilon, delta=1e-5)
    renyi, tight = RDPAccountant(), PRVAccountant()
    for left in (4, 3, 3, 2, 1):
        noise = PrivacyAccount(tmp_path, budget).charge(
            sample_rate=0.1, steps=10, updates_left=left
        )
        renyi.history.append((noise, 0.1, 10))
    tight.history = renyi.history
    assert epsilon - 1e-6 < PrivacyAccount(tmp_path, budget).epsilon() <= epsilon
    assert 0.96 * epsilon < renyi.get_epsilon(1e-5) <= epsilon
    assert tight.get_epsilon(1e-5) <= epsilon


def test_a_client_stops_at_its_budget_across_restarts(tmp_path):
    spent = []
    for number in (1, 2, 3):
        task, now = private_task(), context(round=number, rounds=3, private_folder=tmp_path)
        task.train(task.initial_weights(), now)
        spent.append(task.privacy_spent(now)[0])
    assert spent[0] < spent[1] < spent[2] <= 3
    with pytest.raises(BudgetSpentError, match="3 updates"):
        update(private_task(), tmp_path, round=4, rounds=10)
    assert update(private_task(), tmp_path / "another client").any()
    assert update(private_task(epsilon=4), tmp_path, round=4, rounds=10).any()


def test_an_update_is_charged_before_it_is_computed(tmp_path):
    def loss(outputs, targets):
        if (tmp_path / FILE_NAME).exists():
            raise KeyboardInterrupt
        return outputs.sum()

    with pytest.raises(KeyboardInterrupt):
        update(private_task(loss=loss), tmp_path, rounds=2)
    assert json.loads((tmp_path / FILE_NAME).read_text())["updates"] == 1


def test_a_damaged_account_is_never_taken_for_an_empty_one(tmp_path):
    (tmp_path / FILE_NAME).write_text("")
    with pytest.raises(RunError, match="damaged"):
        update(private_task(), tmp_path)


def test_the_public_seed_does_not_fix_the_noise(tmp_path):
    task = private_task()
    first, second = (
        task.train(task.initial_weights(), context(private_folder=tmp_path / name)) for name in "ab"
    )
    assert not same_weights(first, second)


def test_updates_carry_the_noise_that_was_paid_for(tmp_path):
    task = private_task(
        lambda: nn.Linear(8, 2000),
        loss=lambda outputs, _: 0 * outputs.sum(),
        optimizer=unit_step,
        batch_size=50,
        clip_norm=2,
    )
    paid = PrivacyAccount(tmp_path / "twin", PrivacySettings(**BUDGET)).charge(
        sample_rate=1 / 4, steps=4, updates_left=1
    )
    assert update(task, tmp_path).std() == pytest.approx(paid * 2 * 4**0.5 / 50, rel=0.04)


@pytest.mark.parametrize("outlier", [1e6, torch.nan, torch.inf])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": nn.CrossEntropyLoss(weight=torch.tensor([1e4, 1, 1]))},
        {"step": lambda model, batch: model(batch[0] - batch[0].mean()).square().mean()},
    ],
)
def test_one_record_moves_the_sum_by_at_most_the_clipping_norm(
    tmp_path, monkeypatch, outlier, options
):
    monkeypatch.setattr(secure_noise, "gaussian", lambda count: torch.zeros(count).double())
    points, labels = blobs(0, 20).tensors

    def gradient_sum(name, points, labels):
        data = [TensorDataset(points, labels)]
        task = private_task(data=data, optimizer=unit_step, clip_norm=0.5, **options)
        return update(task, tmp_path / name) * len(labels)

    without = gradient_sum("without", points, labels)
    added = gradient_sum(
        "with",
        torch.cat([points, torch.full((1, 8), outlier)]),
        torch.cat([labels, labels[:1] * 0]),
    )
    assert np.linalg.norm(without) > 1
    assert np.linalg.norm(added - without) <= 0.5001


def test_without_noise_or_clipping_it_is_plain_sgd(tmp_path, monkeypatch):
    monkeypatch.setattr(secure_noise, "gaussian", lambda count: torch.zeros(count).double())

    def model():
        return nn.Sequential(nn.Linear(8, 16), nn.GroupNorm(2, 16), nn.Tanh(), nn.Linear(16, 3))

    options = {"optimizer": partial(torch.optim.SGD, lr=0.1), "batch_size": 200, "epochs": 3}
    np.testing.assert_allclose(
        update(private_task(model, clip_norm=1e5, **options), tmp_path, proximal_mu=1),
        update(TorchTask(model, blobs, **options), None, proximal_mu=1),
        atol=1e-5,
    )


def test_empty_batches_and_a_frozen_batch_norm_are_fine(tmp_path):
    def model():
        return nn.Sequential(nn.BatchNorm1d(8).requires_grad_(False), nn.Linear(8, 3))

    task = private_task(model, partial(blobs, count=40), batch_size=1)
    assert np.isfinite(update(task, tmp_path)).all()


def test_an_embedding_that_rescales_the_rows_it_reads_is_refused():
    with pytest.raises(InputError, match="max_norm"):
        private_task(lambda: nn.Sequential(nn.Embedding(9, 8, max_norm=1), nn.Linear(8, 3)))


class Centred(nn.Linear):
    def forward(self, points):
        return super().forward(points - points.mean(0))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, points):
        self.largest = self.largest.maximum(points.max())
        return points


def before_linear(layer):
    return {"model": lambda: nn.Sequential(layer, nn.Linear(8, 3))}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (before_linear(nn.BatchNorm1d(8)), "BatchNorm"),
        (before_linear(nn.BatchNorm1d(8, affine=False)), "depends on the others"),
        (before_linear(Counting()), "buffer '0.largest'"),
        ({"model": lambda: Centred(8, 3)}, "depends on the others"),
        ({"data": lambda seed: DataLoader(blobs(seed))}, "draw the batches itself"),
        ({"fit": print}, "`epsilon` cannot be combined with `fit`"),
        ({"delta": None}, "`delta`"),
        ({"delta": 0.01}, "whole record"),
        ({"epsilon": 0}, "epsilon"),
        ({"epsilon": 1e-4}, "too small"),
    ],
)
def test_what_would_break_the_guarantee_is_refused_before_training(options, reason):
    with pytest.raises(InputError, match=reason):
        private_task(**options).check_client(0)
