"""Models whose numbers are hard to encode, or that go wrong, under the default rules."""

import numpy as np
import pytest
import torch
from core_tasks import Scripted, adding
from learning_support import average_rounds, blobs, field_bits, run, same_weights
from torch import nn
from torch.utils.data import TensorDataset

import dppfl

DEVIATIONS = torch.tensor([60_000, 12, 1, 0.3, 0.01, 0.001])  # The first column holds salaries.


def employees(seed):
    scores = torch.randn(200, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset((scores + 2) * DEVIATIONS, (scores[:, 0] + scores[:, 3] > 0).long())


@pytest.mark.parametrize("clients", [3, 20])
def test_batchnorm_on_raw_salaries_keeps_every_columns_statistics(tmp_path, clients):
    def make_model():
        return nn.Sequential(nn.BatchNorm1d(6, momentum=0.5), nn.Linear(6, 2))

    task = dppfl.TorchTask(make_model, employees, employees(99))
    result = run(task, tmp_path, clients=clients, rounds=3)
    assert [len(each.clients) for each in result.rounds] == [clients] * 3
    assert field_bits(result) == [61] * 3
    assert result.accuracy > 0.9
    plain = average_rounds(task, clients=clients, rounds=3)
    for name in ("0.running_mean", "0.running_var"):
        # `atol` is a hundredth of the 1e-5 that BatchNorm adds to each variance.
        np.testing.assert_allclose(result.weights[name], plain[name], rtol=1e-6, atol=1e-7)


def convolutional():
    convolution = nn.Conv2d(1, 8, 3, padding=1, bias=False)
    layers = (nn.Unflatten(1, (1, 2, 4)), convolution, nn.BatchNorm2d(8), nn.ReLU())
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize("weighting", ["equal", "samples"])
def test_a_batchnorm_cnn_takes_the_narrow_field_and_repeats_with_its_seed(tmp_path, weighting):
    def trained(folder, seed):
        task = dppfl.TorchTask(convolutional, lambda client: blobs(client, 70 + 9 * client))
        return run(task, tmp_path / folder, clients=4, rounds=2, seed=seed, weighting=weighting)

    first, again, other = trained("first", 1), trained("again", 1), trained("other", 2)
    assert field_bits(first) == [31, 31]
    assert same_weights(first.weights, again.weights)
    assert not same_weights(first.weights, other.weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_round_matches_plain_averaging_as_closely_as_its_type_allows(tmp_path, dtype):
    task = dppfl.TorchTask(lambda: convolutional().to(dtype), blobs)
    result = run(task, tmp_path, clients=3, rounds=1)
    assert field_bits(result) == [61 if dtype is torch.float64 else 31]
    precision = torch.finfo(dtype).eps
    for name, plain in average_rounds(task, rounds=1).items():
        ours, plain = result.weights[name].astype(float), plain.astype(float)
        np.testing.assert_allclose(ours, plain, rtol=2 * precision, atol=min(precision, 1e-7))


@pytest.mark.parametrize("most_samples", [1_000, 10**9])
def test_counters_are_the_rounded_weighted_mean(tmp_path, most_samples):
    counts = [most_samples - share * (most_samples // 7) - 1 for share in range(5)]
    steps = [1_000_003, 7, 0, 123_456, 99]
    task = adding(lambda context: steps[context.client], [2**40], np.int64)
    task.samples = counts.__getitem__
    result = run(task, tmp_path, clients=5, rounds=1, weighting="samples")
    assert result.weights["w"] == 2**40 + round(np.average(steps, weights=counts))


def with_statistics_at(sites):
    """Only these sites leave their BatchNorm in training mode."""

    def fit(model, data, context):
        model.train(context.client in sites)
        inputs, labels = data.tensors
        nn.functional.cross_entropy(model(inputs), labels).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    return dppfl.TorchTask(convolutional, blobs, fit=fit, device="cpu")


@pytest.mark.parametrize("sites", [(), (0, 1, 2)])
def test_buffers_that_nobody_or_a_crowd_changes_cost_no_client(tmp_path, sites):
    result = run(task := with_statistics_at(sites), tmp_path, clients=9, rounds=2)
    assert [len(each.clients) for each in result.rounds] == [9, 9]
    for name, plain in average_rounds(task, clients=9, rounds=2).items():
        np.testing.assert_allclose(result.weights[name], plain, atol=1e-6)


def test_a_client_that_alone_changes_the_buffers_sits_out(tmp_path):
    result = run(with_statistics_at([0]), tmp_path, clients=9, rounds=2)
    for each in result.rounds:
        assert (each.dropped[0], len(each.clients)) == ("lone_change", 6)
    assert not result.weights["2.running_mean"].any()


def test_a_learning_rate_of_zero_ends_with_an_error(tmp_path):
    with pytest.raises(dppfl.RunError, match="nothing was learnt"):
        run(adding(lambda _: 0), tmp_path, clients=3, rounds=2)


def test_a_schedule_may_reach_zero(tmp_path):
    task = dppfl.TorchTask(lambda: nn.Linear(8, 3), blobs, schedule=lambda done: float(done == 0))
    result = run(task, tmp_path, clients=3, rounds=2)
    assert [len(each.clients) for each in result.rounds] == [3, 3]
    for name, plain in average_rounds(task, rounds=1).items():
        np.testing.assert_allclose(result.weights[name], plain, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "cause"),
    [(np.float16, "NaN or infinity"), (np.float32, "more than"), (np.float64, "more than")],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_run_that_diverges_ends_with_an_error(tmp_path, dtype, cause):
    task = Scripted({"w": np.ones(3, dtype)}, lambda weights, _: {"w": weights["w"] * dtype(-30)})
    with pytest.raises(dppfl.RunError, match=f"(?s)of 10 rounds committed.*'w'.*{cause}"):
        run(task, tmp_path, clients=4, rounds=10)
