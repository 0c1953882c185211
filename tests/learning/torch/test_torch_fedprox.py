"""FedProx in any loop equals the same loop with the proximal term written into its loss."""

from functools import partial

import numpy as np
import pytest
import torch
from learning_support import context
from torch import nn
from torch.nn import functional as F
from torch_zoo import bag, points, tokens

import dppfl

TorchTask = partial(dppfl.TorchTask, device="cpu")
MU = 2.0
linear = partial(nn.Linear, 8, 3)


def accumulating(model, loss, term):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(4):
            (loss() / 4).backward()
        term().backward()
        optimizer.step()


def scaled(model, loss, term, fused=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(loss() + term()).backward()
        scaler.step(optimizer)
        scaler.update()


def toggling(model, loss, term):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for turn in range(5):
        model.weight.requires_grad_(turn % 2 == 0)
        model.bias.requires_grad_(turn % 2 == 1)
        optimizer.zero_grad()
        (loss() + term()).backward()
        optimizer.step()


def by_hand(model, loss, term):
    for _ in range(3):
        model.zero_grad()
        loss().backward()
        (loss() + term()).backward()
        for parameter in model.parameters():
            parameter.data -= 0.05 * parameter.grad


def with_closure(model, loss, term):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        total = loss() + term()
        total.backward()
        return total

    optimizer.step(closure)


def nested(model, loss, term):
    class Wrapper(torch.optim.SGD):
        def step(self):
            super().step()

    torch.optim.SGD(model.parameters())  # From here on, torch calls hooks for both steps.
    optimizer = Wrapper(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss() + term()).backward()
        optimizer.step()


def trained(loop, written_mu, mu, make_model=linear, data=points):
    def fit(model, data, context):
        pairs = [(each, each.detach().clone()) for each in model.parameters()]
        loop(
            model,
            lambda: F.cross_entropy(model(data.tensors[0]), data.tensors[1]),
            lambda: written_mu / 2 * sum((now - start).square().sum() for now, start in pairs),
        )

    task = TorchTask(make_model, data, fit=fit)
    return task.train(task.initial_weights(), context(proximal_mu=mu))["weight"]


@pytest.mark.parametrize(
    "loop",
    [accumulating, scaled, partial(scaled, fused=True), toggling, by_hand, with_closure, nested],
)
def test_the_pull_counts_once_for_each_step(loop):
    np.testing.assert_allclose(trained(loop, 0, MU), trained(loop, MU, 0), atol=1e-5)
    assert np.abs(trained(loop, 0, MU) - trained(loop, 0, 0)).max() > 1e-3


@pytest.mark.parametrize(
    ("loop", "options", "model", "data"),
    [
        (accumulating, {"optimizer": partial(torch.optim.SGD, lr=0.1), "epochs": 3}, bag, tokens),
        (
            with_closure,
            {"optimizer": partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")},
            linear,
            points,
        ),
    ],
)
def test_the_built_in_loop_pulls_sparse_gradients_and_closures(loop, options, model, data):
    task = TorchTask(model, data, batch_size=48, **options)
    built_in = task.train(task.initial_weights(), context(proximal_mu=MU))["weight"]
    np.testing.assert_allclose(built_in, trained(loop, MU, 0, model, data), atol=1e-5)
