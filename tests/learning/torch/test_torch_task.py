import random
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from learning_support import average_rounds, blobs, context, same_weights
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from dppfl.learning.torch.task import TorchTask
from dppfl.schemas.errors import InputError

VALIDATION = blobs(99)
plain_sgd = partial(torch.optim.SGD, lr=0.1)


def linear():
    return nn.Linear(8, 3)


def normed():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 3))


def trained_once(task, **more):
    return task.train(task.initial_weights(), context(**more))


def test_defaults_learn_a_classifier():
    task = TorchTask(normed, blobs, VALIDATION, test=blobs(98), holdout=blobs(97))
    assert task.evaluate(task.initial_weights()) < 0.7
    weights = average_rounds(task)
    assert min(task.evaluate(weights), task.test_score(weights), task.holdout_score(weights)) > 0.95


def test_scores_are_none_without_data():
    task = TorchTask(linear, blobs)
    assert task.evaluate(task.initial_weights()) is None


def test_one_batch_is_exactly_one_gradient_step():
    task = TorchTask(linear, blobs, batch_size=1000, optimizer=plain_sgd)
    model = linear()
    model.load_state_dict({k: torch.tensor(v) for k, v in task.initial_weights().items()})
    points, labels = blobs(0).tensors
    nn.functional.cross_entropy(model(points), labels).backward()
    expected = (model.weight - 0.1 * model.weight.grad).detach()
    np.testing.assert_allclose(trained_once(task)["weight"], expected, atol=1e-6)


def test_training_depends_on_the_seed_and_not_on_what_ran_before():
    class Jittered(torch.utils.data.Dataset):
        def __len__(self):
            return 50

        def __getitem__(self, index):
            point, label = VALIDATION[index]
            return point + random.random() + np.random.rand() + torch.rand(()), label

    first, second = (TorchTask(normed, lambda _: Jittered(), VALIDATION) for _ in range(2))
    second.evaluate(trained_once(second, client=2))
    assert same_weights(trained_once(first), trained_once(second))
    assert not same_weights(trained_once(first), trained_once(first, seed=5))


def test_the_programs_generators_are_left_alone():
    task = TorchTask(normed, blobs, VALIDATION)
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    task.evaluate(trained_once(task))
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == random.getstate()


@pytest.mark.parametrize(("count", "size", "steps"), [(33, 32, 2), (5, 2, 2), (64, 32, 2)])
def test_batch_norm_never_gets_a_single_example(count, size, steps):
    task = TorchTask(normed, partial(blobs, count=count), batch_size=size)
    counter = trained_once(task)["1.num_batches_tracked"]
    assert (counter.shape, counter.dtype, counter) == ((), np.int64, steps)
    assert task.buffers() == ["1.running_mean", "1.running_var", "1.num_batches_tracked"]


@pytest.mark.parametrize("steps", [2, 30])
def test_steps_may_be_fewer_or_more_than_an_epoch(steps):
    assert trained_once(TorchTask(normed, blobs, steps=steps))["1.num_batches_tracked"] == steps


@pytest.mark.parametrize("optimizer", [None, torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize(
    ("dtype", "stored"), [(torch.float16, np.float16), (torch.bfloat16, ml_dtypes.bfloat16)]
)
def test_half_precision_models_learn_and_keep_their_type(dtype, stored, optimizer):
    task = TorchTask(
        lambda: normed().to(dtype), blobs, VALIDATION, optimizer=optimizer, learning_rate=0.03
    )
    weights = average_rounds(task)
    assert weights["0.weight"].dtype == stored
    assert task.evaluate(weights) > 0.95


def test_steps_too_small_for_bfloat16_add_up():
    def model():
        layer = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        nn.init.ones_(layer.weight)
        return layer

    data = TensorDataset(torch.ones(250, 1), torch.zeros(250))
    task = TorchTask(
        model,
        [data],
        batch_size=1,
        loss=lambda outputs, _: outputs.sum(),
        optimizer=partial(torch.optim.SGD, lr=0.001),
    )
    assert trained_once(task)["weight"].item() == 0.75


def test_targets_are_not_rounded_to_the_models_type():
    data = TensorDataset(torch.ones(1, 8), torch.tensor([1001.0]))
    task = TorchTask(lambda: linear().bfloat16(), [data], data, metric=lambda _, targets: targets)
    assert task.evaluate(task.initial_weights()) == 1001


def frozen_backbone():
    return nn.Sequential(normed()[:3].requires_grad_(False), nn.Linear(16, 3))


def test_a_frozen_backbone_is_not_sent_and_does_not_drift():
    task = TorchTask(frozen_backbone, blobs, VALIDATION)
    frozen = {name: array.copy() for name, array in task.frozen_weights().items()}
    weights = average_rounds(task)
    assert set(weights) == {"1.weight", "1.bias"}
    assert set(weights) | set(frozen) == set(frozen_backbone().state_dict())
    assert same_weights(frozen, task.frozen_weights())
    assert task.evaluate(weights) > 0.95


class Masked(nn.Linear):
    def __init__(self, flips=False):
        super().__init__(8, 3)
        self.flips = flips
        self.register_buffer("keep", torch.ones(8, dtype=torch.bool))
        self.register_buffer("floor", torch.full((3,), -torch.inf))

    def forward(self, points):
        if self.flips:
            self.keep[0] = False
        return super().forward(points * self.keep).maximum(self.floor)


def test_masks_are_constants():
    task = TorchTask(Masked, blobs)
    assert set(trained_once(task)) == {"weight", "bias"}
    assert set(task.frozen_weights()) == {"keep", "floor"}
    with pytest.raises(InputError, match="changed the buffer 'keep'"):
        trained_once(TorchTask(partial(Masked, flips=True), blobs))


def own_loop(model, data, context):
    optimizer = plain_sgd(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data.tensors[0]), data.tensors[1]).backward()
        optimizer.step()


@pytest.mark.parametrize(
    "options", [{"fit": own_loop}, {"epochs": 2, "batch_size": 1000, "optimizer": plain_sgd}]
)
def test_fedprox_adds_the_proximal_term(options):
    task = TorchTask(linear, blobs, **options)
    start = {name: torch.tensor(array) for name, array in task.initial_weights().items()}
    model = linear()
    model.load_state_dict(start)
    optimizer = plain_sgd(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        distance = sum((p - start[name]).square().sum() for name, p in model.named_parameters())
        points, labels = blobs(0).tensors
        (nn.functional.cross_entropy(model(points), labels) + 3 / 2 * distance).backward()
        optimizer.step()
    proximal = trained_once(task, proximal_mu=3)["weight"]
    np.testing.assert_allclose(proximal, model.weight.detach(), atol=1e-6)
    assert np.abs(proximal - trained_once(task)["weight"]).max() > 1e-3


@pytest.mark.parametrize(
    ("schedule", "factor"), [("cosine", 0.853553), ("linear", 0.75), (lambda done: done, 0.25)]
)
def test_the_schedule_follows_committed_rounds(schedule, factor):
    def moved(schedule):
        task = TorchTask(linear, blobs, batch_size=1000, optimizer=plain_sgd, schedule=schedule)
        after = trained_once(task, round=4, committed=1, rounds=4)
        return after["bias"] - task.initial_weights()["bias"]

    np.testing.assert_allclose(moved(schedule), factor * moved("constant"), atol=1e-6)


class Stream(IterableDataset):
    def __init__(self, seed):
        self.data = blobs(seed)

    def __iter__(self):
        return zip(*self.data.tensors, strict=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda seed: DataLoader(blobs(seed), 16, shuffle=True),
        lambda seed: Subset(blobs(seed, 400), range(200, 400)),
        lambda seed: [(x.double().numpy(), int(y)) for x, y in Stream(seed)],
        lambda seed: TensorDataset(blobs(seed).tensors[0], blobs(seed).tensors[1][:, None].float()),
        Stream,
    ],
)
def test_data_in_the_forms_that_scripts_have(form):
    task = TorchTask(linear, form, form(99))
    assert task.samples(0) == 200
    assert task.evaluate(average_rounds(task)) > 0.95


def relabelled(target):
    return lambda seed: TensorDataset(blobs(seed).tensors[0], target(*blobs(seed).tensors))


def test_one_logit_is_a_binary_classifier():
    data = relabelled(lambda points, labels: (labels == 0).long())
    task = TorchTask(lambda: nn.Linear(8, 1), data, data(99))
    assert task.evaluate(average_rounds(task)) > 0.95


def test_probabilities_are_cut_at_a_half():
    data = relabelled(lambda points, labels: (labels == 0).float()[:, None])
    task = TorchTask(
        lambda: nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()), data, data(99), loss=nn.BCELoss()
    )
    assert task.evaluate(average_rounds(task)) > 0.95


def test_regression_needs_a_loss_and_is_scored_by_r2():
    data = relabelled(lambda points, labels: points[:, :1] - points[:, 4:5])
    with pytest.raises(InputError, match="pass `loss`"):
        trained_once(TorchTask(lambda: nn.Linear(8, 1), data))
    task = TorchTask(lambda: nn.Linear(8, 1), data, data(99), loss=nn.MSELoss(), learning_rate=0.01)
    assert task.evaluate(task.initial_weights()) < 0.5
    assert 0.95 < task.evaluate(average_rounds(task, rounds=8)) <= 1


def test_a_metric_sees_the_whole_data_set():
    task = TorchTask(linear, blobs, blobs(9, 1000), metric=lambda outputs, _: len(outputs))
    assert task.evaluate(task.initial_weights()) == 1000


def test_own_step_and_score_train_an_autoencoder():
    def error(model, batch):
        return (model(batch[0]) - batch[0]).square().mean()

    task = TorchTask(
        lambda: nn.Linear(8, 8),
        blobs,
        VALIDATION,
        step=error,
        score=lambda model, data: -error(model, data.tensors),
    )
    assert task.evaluate(average_rounds(task, rounds=6)) > task.evaluate(task.initial_weights()) / 9


def test_a_model_passed_as_it_is_stays_untouched():
    model = linear()
    before = model.weight.detach().clone()
    task = TorchTask(model, blobs)
    trained_once(task)
    assert torch.equal(model.weight, before)
    assert (task.initial_weights()["weight"] == before.numpy()).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "`epochs`"),
        ({"batch_size": 2.5}, "`batch_size`"),
        ({"learning_rate": float("nan")}, "`learning_rate`"),
        ({"schedule": "cosin"}, "`schedule`"),
        ({"device": "abacus"}, "`device`"),
        ({"optimizer": plain_sgd(linear().parameters())}, "`optimizer` must be a function"),
        ({"fit": own_loop, "epochs": 3}, "`epochs` cannot be combined with `fit`"),
        ({"validation": blobs(0, 0)}, "`validation` is empty"),
        ({"validation": VALIDATION.tensors}, "TensorDataset"),
        ({"client_dataset": VALIDATION}, "`client_dataset` must be a function"),
        ({"client_dataset": lambda _: blobs(0, 0)}, r"`client_dataset\(0\)` is empty"),
        ({"client_dataset": lambda _: None}, "must be a Dataset"),
        ({"client_dataset": lambda _: DataLoader(blobs(0), 500, drop_last=True)}, "no batch"),
        ({"make_model": lambda: linear().requires_grad_(False)}, "nothing to train"),
        ({"make_model": lambda: nn.LazyLinear(3)}, "no shape yet"),
        ({"make_model": lambda: None}, "not a torch module"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        trained_once(TorchTask(**{"make_model": linear, "client_dataset": blobs, **options}))
