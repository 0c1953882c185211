"""The default loss and metric, for each kind of label."""

from functools import partial

import numpy as np
import pytest
import torch
from learning_support import average_rounds, blobs, context
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import dppfl

TorchTask = partial(dppfl.TorchTask, device="cpu")
INPUTS, CLASSES = blobs(0, 600).tensors
ONE_HOT = F.one_hot(CLASSES)
# The first hundreds of rows have one label each, so their batches look one-hot.
SEVERAL = torch.cat([ONE_HOT[:500], (INPUTS[500:, :3] > 0).long()]).float()


def outputs_of(weights, inputs=INPUTS):
    return F.linear(inputs, torch.tensor(weights["weight"]), torch.tensor(weights["bias"]))


def linear(outputs, last=lambda x: x):
    class Linear(nn.Linear):
        def forward(self, inputs):
            return last(super().forward(inputs))

    return partial(Linear, 8, outputs)


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss(), nn.MSELoss()])
def test_one_hot_labels_that_are_noise_score_a_tenth(loss):
    def noise(seed):
        labels = torch.randint(10, (600,), generator=torch.Generator().manual_seed(seed + 50))
        return TensorDataset(blobs(seed, 600).tensors[0], F.one_hot(labels).float())

    task = TorchTask(linear(10), noise, noise(9), loss=loss)
    assert task.evaluate(average_rounds(task, rounds=2)) == pytest.approx(0.1, abs=0.04)


bce = F.binary_cross_entropy_with_logits


@pytest.mark.parametrize(
    ("model", "targets", "loss", "expected"),
    [
        (linear(3), ONE_HOT, None, lambda x: F.cross_entropy(x, CLASSES)),
        (linear(3), ONE_HOT * 0.7 + 0.1, None, lambda x: F.cross_entropy(x, ONE_HOT * 0.7 + 0.1)),
        (linear(3), SEVERAL, None, lambda x: bce(x, SEVERAL)),
        (
            linear(3, partial(F.softmax, dim=1)),
            CLASSES,
            None,
            lambda x: F.cross_entropy(x, CLASSES),
        ),
        (linear(3, torch.sigmoid), SEVERAL, None, lambda x: bce(x, SEVERAL)),
        (
            linear(1, lambda x: x.sigmoid().squeeze(1)),
            CLASSES == 0,
            None,
            lambda x: bce(x[:, 0], (CLASSES == 0).float()),
        ),
        (
            linear(1, lambda x: x.sigmoid()[:, -1]),
            CLASSES == 0,
            None,
            lambda x: bce(x[:, 0], (CLASSES == 0).float()),
        ),
        (
            linear(2, lambda x: x.softmax(1)[:, 1]),
            CLASSES == 0,
            None,
            lambda x: F.cross_entropy(x, (CLASSES == 0).long()),
        ),
        (linear(1), CLASSES, nn.MSELoss(), lambda x: F.mse_loss(x[:, 0], CLASSES.float())),
    ],
)
def test_a_step_follows_the_right_loss(model, targets, loss, expected):
    data, sgd = TensorDataset(INPUTS, targets), partial(torch.optim.SGD, lr=1)
    task = TorchTask(model, [data], batch_size=600, optimizer=sgd, loss=loss)
    start = task.initial_weights()
    outputs = outputs_of(start).requires_grad_()
    expected(outputs).backward()
    moved = start["bias"] - task.train(start, context())["bias"]
    np.testing.assert_allclose(moved, outputs.grad.sum(0), atol=1e-4)


def test_a_client_whose_rows_look_one_hot_trains_as_the_multi_label_data_says():
    own, common = TensorDataset(INPUTS[:500], SEVERAL[:500]), TensorDataset(INPUTS, SEVERAL)
    tasks = (TorchTask(linear(3), [own], common, loss=loss) for loss in (None, bce))
    default, explicit = (task.train(task.initial_weights(), context()) for task in tasks)
    np.testing.assert_array_equal(default["weight"], explicit["weight"])


def share(hits):
    return hits.double().mean().item()


OFFSET = INPUTS[:, :2] + torch.tensor([0.0, 50.0])
SIGNS = torch.where(CLASSES == 0, 1.0, -1.0)


@pytest.mark.parametrize(
    ("width", "targets", "loss", "name", "expected"),
    [
        (3, ONE_HOT * 0.7 + 0.1, None, "accuracy", lambda x: share(x.argmax(1) == CLASSES)),
        (3, SEVERAL, None, "accuracy", lambda x: share((x > 0) == SEVERAL)),
        (1, SIGNS, nn.SoftMarginLoss(), "accuracy", lambda x: share(x[:, 0].sign() == SIGNS)),
        *(
            (3, CLASSES, loss, "accuracy", lambda x: share((x.argmax(1) == CLASSES)[CLASSES > 0]))
            for loss in (nn.NLLLoss(ignore_index=0), partial(F.cross_entropy, ignore_index=0))
        ),
        (1, CLASSES, nn.L1Loss(), "R²", lambda x: r2_score(CLASSES, x)),
        (
            2,
            OFFSET,
            F.mse_loss,
            "R²",
            lambda x: r2_score(OFFSET, x, multioutput="variance_weighted"),
        ),
    ],
)
def test_the_default_score_is_what_its_name_says(width, targets, loss, name, expected):
    task = TorchTask(linear(width), [], TensorDataset(INPUTS, targets), loss=loss)
    weights = task.initial_weights()
    assert task.score_name() == name
    assert task.evaluate(weights) == pytest.approx(expected(outputs_of(weights)), rel=1e-4)


def test_small_logits_are_not_taken_for_probabilities():
    task = TorchTask(linear(1), [], TensorDataset(INPUTS, torch.ones(600)))
    weights = {"weight": np.zeros((1, 8), np.float32), "bias": np.float32([0.2])}
    assert task.evaluate(weights) == 1


def test_counts_that_begin_with_zeros_and_ones_are_not_taken_for_classes():
    counts = TensorDataset(INPUTS, torch.cat([CLASSES[:599] % 2, torch.tensor([5])]))
    with pytest.raises(dppfl.InputError, match="MSELoss"):
        TorchTask(linear(1), [counts], batch_size=2).check_client(0)


@pytest.mark.parametrize("targets", [INPUTS[:, 0], CLASSES * 10.0])
def test_a_mean_and_a_spread_are_not_scored_as_two_classes(targets):
    data = TensorDataset(INPUTS, targets)
    with pytest.raises(dppfl.InputError, match="pass `metric`"):
        TorchTask(linear(2), [data], data).check_client(0)


def sentences(*lengths):
    """A batch for each length. A word's tag is the word, and there are four."""
    words = [CLASSES[: 9 * length].view(9, length) for length in lengths]
    return DataLoader(list(zip(words, words, strict=True)), batch_size=None)


def test_a_batch_as_long_as_there_are_classes_is_read_like_the_others():
    data, tagger = sentences(4, 5), partial(nn.Embedding, 4, 4)
    losses = (None, lambda x, tags: F.cross_entropy(x.flatten(0, 1), tags.flatten()))
    tasks = [TorchTask(tagger, [data], data, loss=loss) for loss in losses]
    default, explicit = (task.train(task.initial_weights(), context()) for task in tasks)
    np.testing.assert_array_equal(default["weight"], explicit["weight"])
    assert [task.evaluate({"weight": np.eye(4, dtype="f")}) for task in tasks] == [1, 1]


def test_images_as_wide_as_there_are_classes_have_their_classes_second():
    masks = CLASSES[:90].view(10, 3, 3)
    data = TensorDataset(F.one_hot(masks).movedim(-1, 1).float(), masks)
    task = TorchTask(partial(nn.Conv2d, 3, 3, 1, bias=False), [data], data)
    assert task.evaluate({"weight": np.eye(3, dtype="f").reshape(3, 3, 1, 1)}) == 1


def test_sequences_that_are_all_as_long_as_there_are_classes_need_a_loss():
    data, tagger = sentences(4, 4), partial(nn.Embedding, 4, 4)
    with pytest.raises(dppfl.InputError, match=r"as many positions as classes.*CrossEntropyLoss"):
        TorchTask(tagger, [data], data).check_client(0)
    TorchTask(tagger, [data], data, loss=nn.CrossEntropyLoss()).check_client(0)


def test_one_hot_labels_train_with_privacy(tmp_path):
    data = TensorDataset(INPUTS, ONE_HOT * 0.7 + 0.1)
    task = TorchTask(linear(3), [data], data, epsilon=8, delta=1e-5, batch_size=100, epochs=3)
    task.check_client(0)
    assert task.evaluate(task.train(task.initial_weights(), context(private_folder=tmp_path))) > 0.8
