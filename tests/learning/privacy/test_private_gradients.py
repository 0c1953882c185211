"""One record moves the clipped sum by one clip at most, and the sum is that of true gradients."""

import logging
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
from learning_support import context
from private_models import (
    CASES,
    CLASSES,
    WIDTH,
    Case,
    Net,
    last_step,
    linear,
    mlp,
    one_layer,
    point,
)
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, Subset, default_collate

from dppfl.learning.privacy import gradients as private_gradients
from dppfl.learning.privacy import secure_noise
from dppfl.learning.privacy.clipping import ClippedSum
from dppfl.learning.torch.state.tensors import to_numpy, to_torch
from dppfl.learning.torch.task import TorchTask
from dppfl.schemas.errors import InputError

CLIP, RECORDS = 0.7, 14
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def no_noise_and_whole_batches(monkeypatch):
    monkeypatch.setattr(secure_noise, "gaussian", lambda count: torch.zeros(count).double())
    monkeypatch.setattr(secure_noise, "poisson_sample", lambda count, rate: torch.arange(count))
    torch.manual_seed(0)


class Client:
    """Trains through TorchTask, with an optimiser that notes the gradient that it is given."""

    def __init__(self, case, folder):
        self.data, self.noted, self.folder = [], [], folder
        noted = self.noted

        class Noting(torch.optim.SGD):
            def step(self):
                noted[:] = [p.grad.double().flatten().cpu() for p in self.param_groups[0]["params"]]

        budget = {"epsilon": 3, "delta": 1e-5, "clip_norm": CLIP, "batch_size": 1000}
        self.task = TorchTask(
            case.model, self.data, optimizer=Noting, seed=0, **budget, **case.options()
        )

    def check(self, records):
        self.data.append(records)
        self.task.check_client(len(self.data) - 1)

    def clipped_sum(self, records, weights=None):
        self.data.append(records)
        weights, client = weights or self.task.initial_weights(), len(self.data) - 1
        after = self.task.train(weights, context(client, private_folder=self.folder / str(client)))
        # The optimiser moves nothing, so nothing else may have reached what is sent.
        assert all(after[name].tobytes() == weights[name].tobytes() for name in weights)
        return torch.cat(self.noted) * len(records)


def clipped_by_autograd(case, weights, record):
    """On a model that has seen no other record."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = case.model().to(DEVICE)
    model.load_state_dict({name: to_torch(each) for name, each in weights.items()}, strict=False)
    parameters = [each for each in model.parameters() if each.requires_grad]
    batch = case.options().get("collate", default_collate)([[each.clone() for each in record]])
    batch = [x.to(DEVICE, parameters[0].dtype if x.is_floating_point() else None) for x in batch]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        case.reference(model, batch).backward()
    gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)
    gradient = torch.cat([each.to_dense().double().flatten().cpu() for each in gradients])
    if not gradient.isfinite().all():
        return torch.zeros_like(gradient)
    return gradient * min(1, CLIP / max(float(gradient.norm()), 1e-300))


def outlier(case, factor):
    first, *rest = case.record()
    return first * factor if first.is_floating_point() else first[:1].repeat(len(first)), *rest


def perturbed(weights):
    tensors = {name: to_torch(array) for name, array in weights.items()}
    return {name: to_numpy(x + 0.3 * torch.randn_like(x)) for name, x in tensors.items()}


@pytest.mark.parametrize("name", CASES)
def test_one_record_moves_the_true_clipped_sum_by_one_clip_at_most(tmp_path, monkeypatch, name):
    case, mapped = CASES[name], []
    client, records = Client(case, tmp_path), [case.record() for _ in range(RECORDS)]
    initial, place = client.task.initial_weights(), random.Random(name).randrange
    of_group = private_gradients.RecordGradients._of_group

    def noting_sizes(*arguments):
        for rows in of_group(*arguments):
            mapped.append(len(rows[0]) > 1)
            yield rows

    monkeypatch.setattr(private_gradients.RecordGradients, "_of_group", noting_sizes)
    for weights, factor in ((initial, math.nan), (perturbed(initial), 1e3)):
        each = [clipped_by_autograd(case, weights, record) for record in records]
        whole, odd = client.clipped_sum(records, weights), outlier(case, factor)
        # The optimiser gets a 16-bit model's sum in 16 bits.
        margin = 0.02 * float(whole.norm()) if "16" in name else case.tolerance
        assert whole.norm() > CLIP / 2
        assert (whole - sum(each)).norm() <= margin
        at, odd_gradient = place(RECORDS), clipped_by_autograd(case, weights, odd)
        for neighbour, difference, clips in (
            ([*records[:at], odd, *records[at:]], odd_gradient, 1),
            ([*records[:at], *records[at + 1 :]], -each[at], 1),
            ([odd, *records[1:]], odd_gradient - each[0], 2),
        ):
            moved = client.clipped_sum(neighbour, weights) - whole
            assert moved.norm() <= clips * CLIP + margin
            # Rounding counts for more in an outlier's own gradient.
            assert (moved - difference).norm() <= 10 * margin
    assert case.side_by_side in (None, any(mapped))


def zero_head_after(layer):
    net = nn.Sequential(linear(), layer, nn.Linear(WIDTH, CLASSES))
    nn.init.zeros_(net[2].weight)
    return net


class Standardise(nn.Module):
    def forward(self, x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()


def initialised_from_data(net, x):
    if not net.ready:
        net.layer.bias.data, net.ready = -x.mean(0), True
    return net.head(net.layer(x))


def codebook_average(net, x):
    net.codebook.data.lerp_(x.mean(0), 0.01)
    return net.head(x + net.codebook)


def with_peak_in_closure():
    peak = 0.0

    def step(model, batch):
        nonlocal peak
        peak = max(peak, float(batch[0].abs().max()))
        return functional.cross_entropy(model(batch[0] / peak), batch[1])

    return {"step": step}


def with_peak_in_class():
    class Scaled(nn.Linear):
        peak = 0.0

        def forward(self, x):
            Scaled.peak = max(Scaled.peak, float(x.abs().max()))
            return super().forward(x / Scaled.peak)

    return Scaled(WIDTH, CLASSES)


class PeakKeeper:
    def __init__(self):
        self.peak = 0.0

    def scaled(self, x):
        self.peak = max(self.peak, float(x.abs().max()))
        return x / self.peak

    def __call__(self, model, batch):
        return functional.cross_entropy(model(self.scaled(batch[0])), batch[1])


def with_peak_in_a_helper():
    peaks = [0.0]

    def scaled(x, times):
        peaks.append(float(x.abs().max()))
        return scaled(x, times - 1) if times else x / max(peaks)

    return {
        "step": lambda model, batch: functional.cross_entropy(model(scaled(batch[0], 1)), batch[1])
    }


def cox_loss(outputs, _):
    risks = outputs[:, 0].tanh()
    return (risks.exp().cumsum(0).log() - risks).mean()


def correlation_step(model, batch):
    outputs = model(batch[0])[:, 0]
    centred = outputs - outputs.mean()
    return -(centred / centred.norm()) @ batch[1].float()


plain_batch_norm = partial(nn.BatchNorm1d, WIDTH, affine=False, track_running_stats=False)
frozen_zeros = partial(nn.Parameter, torch.zeros(WIDTH), requires_grad=False)
REFUSED = {
    "BatchNorm layer '1'": Case(lambda: zero_head_after(plain_batch_norm())),
    "depends on the others": Case(lambda: zero_head_after(Standardise())),
    "check `batch_first`": Case(lambda: Net(last_step, rnn=nn.GRU(WIDTH, WIDTH)), point(3, WIDTH)),
    "by comparing records": Case(mlp, options=lambda: {"loss": cox_loss}),
    "a loss of one record": Case(mlp, options=lambda: {"step": correlation_step}),
    "parameter 'layer.bias'": Case(one_layer(initialised_from_data, ready=bool)),
    "parameter 'codebook'": Case(one_layer(codebook_average, codebook=frozen_zeros)),
    "records before it": Case(mlp, options=with_peak_in_closure),
    "outside variable": Case(with_peak_in_class),
    "running statistic": Case(mlp, options=lambda: {"step": PeakKeeper()}),
    "keeps state": Case(mlp, options=lambda: {"step": PeakKeeper().__call__}),
    "use constants": Case(mlp, options=with_peak_in_a_helper),
    "batch of one": Case(one_layer(lambda net, x: net.head(x[2]))),
    "no gradient": Case(mlp, options=lambda: {"loss": lambda outputs, _: outputs.detach().sum()}),
}


@pytest.mark.parametrize("reason", REFUSED)
@pytest.mark.parametrize("place", [0, RECORDS])
def test_what_cannot_be_made_safe_is_refused_before_training(tmp_path, reason, place):
    case = REFUSED[reason]
    records = [case.record() for _ in range(RECORDS)]
    records.insert(place, outlier(case, 1e3))
    with pytest.raises(InputError, match=reason):
        Client(case, tmp_path).check(records)


def test_class_weights_that_a_mean_would_cancel_are_reported(tmp_path, caplog):
    for reduction in ("sum", "mean"):
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), reduction=reduction)
        client = Client(Case(mlp, options=partial(dict, loss=loss)), tmp_path)
        client.check(some_records())
        client.check(some_records())
        assert caplog.text.count('reduction="sum"') == (reduction == "mean")


def some_records(count=40):
    return [point()() for _ in range(count)]


def with_one_untried(record):
    """The trial does not read the second of this many records."""
    records = some_records()
    return records, [records[0], record, *records[1:]]


def test_outside_state_that_only_a_rare_record_sets_stops_every_update(tmp_path):
    seen = {}

    def step(model, batch):
        if batch[0].abs().max() > 50:
            seen["outlier"] = True
        return functional.cross_entropy(model(batch[0] * (-1 if seen else 1)), batch[1])

    client = Client(Case(mlp, options=lambda: {"step": step}), tmp_path)
    records, with_outlier = with_one_untried(outlier(Case(mlp), 1e3))
    client.check(with_outlier)
    assert client.clipped_sum(records).any()
    # The state stays set, so to a later round or another client it looks like a constant.
    for data in (with_outlier, with_outlier, records):
        with pytest.raises(InputError, match="records before it"):
            client.clipped_sum(data)


def test_a_log_that_step_keeps_is_left_alone(tmp_path):
    sizes = []

    def step(model, batch):
        sizes.append(len(batch[0]))
        return functional.cross_entropy(model(batch[0]), batch[1])

    Client(Case(mlp, options=lambda: {"step": step}), tmp_path).clipped_sum(some_records())
    assert sizes == [1] * 40


def test_a_buffer_that_only_a_rare_record_changes_is_sent_unchanged(tmp_path):
    def compute(net, x):
        if x.abs().max() > 50:
            net.outliers += 1
        return net.head(x + net.outliers)

    client = Client(Case(lambda: Net(compute, outliers=nn.Buffer(torch.zeros(())))), tmp_path)
    records, with_outlier = with_one_untried(outlier(Case(mlp), 1e3))
    assert (client.clipped_sum(with_outlier) - client.clipped_sum(records)).norm() <= CLIP + 1e-4


class Unreadable(list):
    def __getitem__(self, index):
        return super().__getitem__(index) or 1 / 0


def picky_loss(outputs, labels):
    if labels.max() >= CLASSES:
        raise ValueError("no such class")
    return functional.cross_entropy(outputs, labels)


@pytest.mark.parametrize("place", [0, 1, 40])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (None, "ZeroDivisionError"),
        ((torch.ones(WIDTH + 1), torch.tensor(0)), "RuntimeError"),
        ((torch.ones(WIDTH), torch.tensor(CLASSES)), "no such class"),
        ((torch.full((WIDTH,), math.inf), torch.tensor(0)), "not finite"),
    ],
)
def test_a_record_that_fails_counts_as_nothing(tmp_path, caplog, bad, cause, place):
    client = Client(Case(mlp, options=lambda: {"loss": picky_loss}), tmp_path)
    records = some_records()
    with caplog.at_level(logging.WARNING):
        without = client.clipped_sum(records)
        assert not caplog.text
        added = client.clipped_sum(Unreadable([*records[:place], bad, *records[place:]]))
    assert (added - without).norm() < 1e-4
    assert cause in caplog.text


def test_many_records_that_fail_are_a_mistake(tmp_path):
    records = [(x, torch.tensor(2 + index % 2)) for index, (x, _) in enumerate(some_records(12))]
    with pytest.raises(InputError, match=r"6 of 12 .* no such class"):
        Client(Case(mlp, options=lambda: {"loss": picky_loss}), tmp_path).check(records)


@pytest.mark.parametrize(("value", "count"), [(3e38, 7), (1e25, 7), (0.1, 20_000_000)])
def test_a_gradient_too_large_to_square_or_to_sum_is_clipped_exactly(value, count):
    clipped = ClippedSum([torch.empty(count, device=DEVICE)], CLIP)
    clipped.add([torch.full((1, count), value, device=DEVICE)])
    assert float(clipped.totals[0][0]) * count**0.5 == pytest.approx(CLIP, rel=1e-4)


def dropping(draw):
    """The gradient of the one weight is 1 for each record that `draw` keeps."""
    return Case(
        lambda: Net(lambda net, x: draw(net, net.weight), weight=nn.Parameter(torch.ones(1, 1))),
        options=lambda: {"loss": lambda outputs, _: CLIP * outputs.sum() / 2},
    )


@pytest.mark.parametrize(
    "draw",
    [
        lambda net, x: functional.dropout(x, 0.5, net.training),
        lambda net, x: x * 2 * (not net.training or random.random() < 0.5),
        lambda net, x: x * 2 * (not net.training or np.random.rand() < 0.5),
    ],
)
def test_each_record_gets_random_numbers_of_its_own(tmp_path, draw):
    kept = Client(dropping(draw), tmp_path).clipped_sum(some_records(200))[0] / CLIP
    assert 50 < kept < 150


@pytest.mark.parametrize(
    "repeat",
    [
        lambda data: Subset(data, [0, 1, 2, 1]),
        lambda data: Subset(data, torch.tensor([0, 39, -1])),
        lambda data: ConcatDataset([data, Subset(Subset(data, [5, 6]), [1])]),
    ],
)
def test_repeated_records_are_refused(tmp_path, repeat):
    client, data = Client(Case(mlp), tmp_path), some_records()
    client.check(ConcatDataset([Subset(data, [0, 1]), Subset(data, [2, 3]), some_records(4)]))
    with pytest.raises(InputError, match="list each once"):
        client.check(repeat(data))


def test_one_records_labels_do_not_choose_the_loss_of_the_others(tmp_path):
    records = [(x, functional.one_hot(label, CLASSES).float()) for x, label in some_records()]
    client = Client(Case(mlp, options=lambda: {"validation": records[:9]}), tmp_path)
    two_labels = torch.ones(WIDTH), torch.tensor([1.0, 1.0, 0.0])
    whole, weights = client.clipped_sum(records), client.task.initial_weights()
    as_classes = (clipped_by_autograd(Case(mlp), weights, (x, y.argmax())) for x, y in records)
    assert (whole - sum(as_classes)).norm() < 1e-4
    assert (client.clipped_sum([two_labels, *records]) - whole).norm() <= CLIP + 1e-4
