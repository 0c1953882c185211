"""No client and no score sees what another left behind."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from learning_support import context, same_weights
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset
from torch_zoo import accuracy, mlp, points

from dppfl.learning.torch.state import snapshot as torch_snapshot
from dppfl.learning.torch.task import TorchTask
from dppfl.schemas.errors import InputError

TorchTask = partial(TorchTask, device="cpu")


def two_rounds(task_of):
    """Every update and score, where `task_of(party)` is asked for each call."""
    weights, seen = task_of("committer").initial_weights(), []
    for number in (1, 2):
        updates = [task_of(i).train(weights, context(i, round=number, rounds=2)) for i in range(3)]
        seen += [{name: array.tobytes() for name, array in each.items()} for each in updates]
        seen += [task_of(i).evaluate(update) for i, update in enumerate(updates)]
        weights = updates[0]
    return seen


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.first, self.norm = parametrizations.weight_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8)
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(8, 3)
        self.gain, self.options = 1.0, {"shifts": [0.0]}
        self.register_buffer("cache", torch.zeros(8), persistent=False)

    def forward(self, inputs):
        hidden = self.drop(self.norm(self.first(self.base(inputs)))) + self.cache
        return self.head(hidden * self.gain + sum(self.options["shifts"]))


def descend(model, data, context=None):
    """It relies on the modes, flags and gradients that it finds."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    F.cross_entropy(model(data.tensors[0]), data.tensors[1]).backward()
    optimizer.step()


def mean_output(model, data):
    return model(data.tensors[0]).mean().item()


HARMLESS = {
    "attribute": lambda model: setattr(model, "gain", model.gain * 2),
    "nested": lambda model: model.options["shifts"].append(1.0),
    "hook": lambda model: model.head.register_forward_hook(lambda *call: call[2] * 2),
    "gradient hook": lambda model: model.head.bias.register_hook(lambda gradient: gradient * 9),
    "flags": lambda model: model.head.bias.requires_grad_(False),
    "dropout": lambda model: setattr(model.drop, "p", 0.9),
    "layer": lambda model: setattr(model, "drop", nn.Tanh()),
    "method": lambda model: setattr(model.drop, "forward", torch.tanh),
    "dtype": lambda model: model.double(),
}
DRASTIC = {
    "fused": lambda model: setattr(model, "norm", nn.Identity()),
    "pruned": lambda model: prune.l1_unstructured(model.head, "weight", 0.5),
    "parametrized": lambda model: parametrizations.orthogonal(model.head),
    "unparametrized": lambda model: parametrize.remove_parametrizations(model.first, "weight"),
    "frozen data": lambda model: model.base.weight.data.mul_(2),
    "cache": lambda model: model.cache.add_(1),
    "resized": lambda model: model.cache.resize_(2),
    "half": lambda model: model.half(),
    "meta": lambda model: model.to("meta"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_fit_leaves_in_the_module_reaches_nobody(name):
    def fit(model, data, context):
        descend(model, data)
        HARMLESS[name](model)

    clean, messy = (
        TorchTask(Net, points, points(9), fit=f, score=mean_output) for f in (descend, fit)
    )
    assert two_rounds(lambda _: messy) == two_rounds(lambda _: clean)


@pytest.mark.parametrize("name", HARMLESS | DRASTIC)
def test_what_score_leaves_in_the_module_reaches_nobody(name):
    def score(model, data):
        value = mean_output(model, data)
        (HARMLESS | DRASTIC)[name](model)
        return value

    clean, messy = (
        TorchTask(Net, points, points(9), fit=descend, score=s) for s in (mean_output, score)
    )
    assert two_rounds(lambda _: messy) == two_rounds(lambda _: clean)


class Drifting(nn.Module):
    """Each call changes what the next returns."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, outputs):
        self.calls += 1
        return outputs * (1 + self.calls / 10)


class DriftingLoss(Drifting):
    def forward(self, outputs, labels):
        return F.cross_entropy(super().forward(outputs), labels)


class RunningMean:
    def __init__(self):
        self.seen = []

    def __call__(self, outputs, labels):
        self.seen.append(outputs.mean().item())
        return np.mean(self.seen)


class Noisy(Dataset):
    def __init__(self):
        self.inputs, self.labels = points(0).tensors
        self.numpy, self.python, self.reads = np.random.default_rng(0), random.Random(0), 0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.reads += 1
        row = self.inputs[index]
        row += self.numpy.normal() + self.python.random() + self.reads / 100
        return row, self.labels[index]


class Stream(IterableDataset):
    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        return iter(self.random.sample(list(points(0)), 48))


def counting_hook():
    model, calls = mlp(), 0

    def hook(layer, inputs, outputs):
        nonlocal calls
        calls += 1
        return outputs + calls

    model[0].register_forward_hook(hook)
    return model


def one_module():
    torch.manual_seed(0)
    model = mlp().append(Drifting())
    return {
        "make_model": lambda: model,
        "optimizer": lambda _: torch.optim.Adam(model.parameters()),
    }


def one_list_of_groups():
    torch.manual_seed(0)
    model = mlp()
    groups = [{"params": list(model.parameters()), "lr": 0.1}]
    return {
        "make_model": model,
        "optimizer": lambda _: torch.optim.SGD(groups),
        "schedule": "linear",
    }


def loss_behind_a_lambda():
    criterion = DriftingLoss()
    return {"loss": lambda outputs, labels: criterion(outputs, labels)}


def holding_its_optimiser():
    def make_model():
        model = mlp()
        model.optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
        model.scheduler = torch.optim.lr_scheduler.ExponentialLR(model.optimizer, 0.5)
        return model

    def fit(model, data, context):
        F.cross_entropy(model(data.tensors[0]), data.tensors[1]).backward()
        model.optimizer.step()
        model.scheduler.step()

    return {"make_model": make_model, "fit": fit}


def halving(model, data, context=None):
    data.tensors[0].numpy()[:] /= 2
    return descend(model, data) if context else mean_output(model, data)


SHARED = {
    "a variable of a hook": lambda: {"make_model": counting_hook},
    "a scripted counter": lambda: {
        "make_model": lambda: torch.jit._script.script(mlp().append(Drifting()))
    },
    "one module": one_module,
    "parameter groups": one_list_of_groups,
    "an optimiser in the model": holding_its_optimiser,
    "a loss": lambda: {"loss": DriftingLoss()},
    "a loss behind a lambda": loss_behind_a_lambda,
    "a metric": lambda: {"metric": RunningMean()},
    "a data set": lambda: {"client_dataset": [Noisy()] * 3, "validation": Noisy()},
    "tensors": lambda: {"client_dataset": [points(0)] * 3, "fit": halving, "score": halving},
    "a stream": lambda: {"client_dataset": [Stream()] * 3},
    "a loader": lambda: {
        "client_dataset": [DataLoader(points(0), 8, True, generator=torch.Generator())] * 3
    },
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", SHARED)
def test_one_task_for_all_gives_what_one_for_each_party_gives(name):
    def task():
        usual = {"make_model": mlp, "client_dataset": points, "validation": points(9)}
        scoring = {} if name in ("a metric", "tensors") else {"metric": lambda x, _: x.mean()}
        return TorchTask(**usual | scoring | SHARED[name]())

    shared, own = task(), {party: task() for party in ("committer", 0, 1, 2)}
    assert two_rounds(lambda _: shared) == two_rounds(own.get)
    assert len({shared.evaluate(shared.initial_weights()) for _ in range(2)}) == 1


@pytest.mark.parametrize(
    "order",
    [
        lambda data: {"shuffle": True, "generator": torch.Generator()},
        lambda data: {"sampler": DistributedSampler(data, 1, 0)},
    ],
)
def test_a_loaders_own_order_follows_the_round_and_not_the_past(order):
    task = TorchTask(mlp, [DataLoader(points(0), 8, **order(points(0)))])
    first, other, again = (task.train(task.initial_weights(), context(seed=s)) for s in (1, 2, 1))
    assert same_weights(first, again)
    assert not same_weights(first, other)


def test_a_change_to_data_too_large_to_put_back_is_refused(monkeypatch):
    monkeypatch.setattr(torch_snapshot, "BRIEF_BYTES", 100)
    task = TorchTask(mlp, points, points(9), score=halving)
    with pytest.raises(InputError, match=r"changed in place, at 'tensors\.0'"):
        task.evaluate(task.initial_weights())


def test_a_module_that_was_passed_in_keeps_what_its_owner_does_to_it():
    model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 3)))
    task = TorchTask(model, points, points(9), score=accuracy)
    before = two_rounds(lambda _: task)
    nn.init.ones_(model.eval()[0].bias)
    assert two_rounds(lambda _: task) == before
    assert not model.training and model[0].bias.tolist() == [1, 1, 1]


def test_an_object_whose_methods_are_the_arguments_keeps_its_own_records():
    class Experiment:
        def __init__(self):
            self.history = []

        def fit(self, model, data, context):
            self.history.append(context.client)
            descend(model, data)

        def metric(self, outputs, labels):
            return outputs.mean()

    own = Experiment()
    task = TorchTask(mlp, points, points(9), fit=own.fit, metric=own.metric)
    two_rounds(lambda _: task)
    assert own.history == [0, 1, 2] * 2


def test_the_model_is_made_once_and_its_frozen_part_is_not_copied_for_a_call():
    made, places = [], set()

    def fit(model, data, context):
        places.add(model.base.weight.data_ptr())
        descend(model, data)

    task = TorchTask(lambda: made.append(Net()) or made[-1], points, points(9), fit=fit)
    two_rounds(lambda _: task)
    assert len(made) == 1 and places == {made[0].base.weight.data_ptr()}


def test_an_interrupted_call_leaves_nothing_and_holds_nobody_up():
    def fit(model, data, context):
        descend(model, data)
        if context.client == 7:
            DRASTIC["fused"](model)
            DRASTIC["frozen data"](model)
            raise KeyboardInterrupt

    clean, stopped = (TorchTask(Net, points, points(9), fit=fit) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        stopped.train(stopped.initial_weights(), context(7, proximal_mu=1))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(two_rounds, lambda _: stopped).result() == two_rounds(lambda _: clean)


def test_runs_in_two_threads_do_not_share_their_random_numbers():
    meeting = threading.Barrier(2)

    def trained(seed, meet):
        def fit(model, data, context):
            if meet:
                with pytest.raises(threading.BrokenBarrierError):
                    meeting.wait(0.2)
            descend(model, TensorDataset(torch.randn(48, 8), data.tensors[1]))

        task = TorchTask(mlp, points, fit=fit)
        return task.train(task.initial_weights(), context(seed=seed))

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(trained, (1, 2), (True, True)))
    assert all(map(same_weights, together, (trained(1, False), trained(2, False))))
