"""Models for the tests of private training, each with records and the arguments that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from opacus.layers import DPLSTM, DPMultiheadAttention
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint

CLASSES, WORDS, WIDTH = 3, 11, 6


def label():
    return torch.randint(CLASSES, ())


def point(*shape):
    return lambda: (torch.randn(shape or WIDTH), label())


def sentence():
    words = torch.randint(1, WORDS, (5,))
    words[torch.randint(2, 6, ()) :] = 0
    return words, label()


def next_words():
    words = sentence()[0]
    return words, words.roll(-1).masked_fill(words == 0, -100)


def sequence():
    return torch.randn(5, WIDTH), torch.randint(1, 6, ()), label()


def ragged():
    return torch.randn(torch.randint(2, 5, ()), WIDTH), label()


def padded(examples):
    inputs, labels = zip(*examples, strict=True)
    return pad_sequence(inputs, batch_first=True), torch.stack(labels)


def cross_entropy(model, batch):
    *inputs, labels = batch
    return functional.cross_entropy(_wide(model(*inputs)).view(-1, CLASSES), labels.flatten())


def _wide(outputs):
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


@dataclass
class Case:
    model: Callable
    record: Callable = field(default_factory=point)
    options: Callable = dict  # Makes TorchTask's further arguments.
    reference: Callable = cross_entropy  # The loss of a batch of one, without dppfl's help.
    side_by_side: bool | None = None  # Where it matters which way the gradients are computed.
    tolerance: float = 2e-4


class Net(nn.Module):
    """A head, the given layers and attributes, and `compute` as the forward pass."""

    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, *inputs):
        return self.compute(self, *inputs)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def mlp(*middle):
    return nn.Sequential(linear(), *(middle or [nn.Tanh()]), nn.Linear(WIDTH, CLASSES))


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="circular"),
        nn.GroupNorm(2, 4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3, groups=2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, CLASSES),
    ).to(memory_format=torch.channels_last)


def packed(net, steps, lengths):
    steps = pack_padded_sequence(steps, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return net.head(net.rnn(steps)[1][0][-1])


def last_step(net, steps):
    return net.head(net.rnn(steps)[0][:, -1])


def bag(net, words):
    return net.head(net.words(words).sum(1))


def embedding(**options):
    return nn.Embedding(WORDS, WIDTH, **options)


def tied(net, words):
    return functional.linear(net.words(words).tanh(), net.words.weight)


def tied_loss(model, batch):
    return functional.cross_entropy(model(batch[0])[0], batch[1][0])


def tied_in_a_list():
    """The second use is invisible to whatever swaps a module's parameters."""
    layer = linear()
    return Net(
        lambda net, x: net.head(net.layer(x) @ net.same[0]), layer=layer, same=[layer.weight]
    )


def time_first_attention(net, steps):
    steps = steps.transpose(0, 1)
    return net.head(net.attention(steps, steps, steps)[0].mean(0))


def transformer():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True)

    def compute(net, words):
        return net.head(net.layer(net.words(words), src_key_padding_mask=words == 0)[:, 0])

    return Net(compute, layer=layer, words=embedding(padding_idx=0))


def mixing_for_outliers(net, x):
    """Only a rare record opens the gate, and vmap can follow it."""
    return net.head(net.layer(x / torch.where(x.abs().max() > 50, x.abs().max(), 1)))


def branching_on_outliers(net, x):
    return net.head(net.layer(x - x.mean(0) + 1 if x.abs().max() > 50 else x))


def mixing_in_training(net, x):
    return net.head(net.layer(x + x.mean(0) * net.gate * net.training))


def hidden_state_kept(net, steps):
    outputs, hidden = net.rnn(steps, net.hidden)
    net.hidden = hidden.detach()
    return net.head(outputs[:, -1])


def running_peak(net, x):
    if net.training:
        net.peak.data.copy_(net.peak.maximum(x.abs().max()))
    return net.head(x / net.peak)


def with_unsaved_peak():
    net = Net(running_peak)
    net.register_buffer("peak", torch.ones(()), persistent=False)
    return net


def peak_in_a_large_table(net, x):
    if net.training:
        net.table.data[0] = net.table[0].maximum(x.abs().max())
    return net.head(x / net.table[0].clone())


def remembering(net, x):
    if net.training:
        net.seen.append(x.detach().mean())
    return net.head(x + sum(net.seen))


def masked_in_place(net, x):
    net.layer.weight.data *= torch.ones_like(net.layer.weight).tril()
    return net.head(net.layer(x))


def with_gradient_hook():
    net = mlp()
    net[0].weight.register_hook(torch.triu)
    return net


def with_hook_for_outliers():
    net = nn.Linear(WIDTH, CLASSES)
    net.weight.register_hook(lambda gradient: gradient.clamp(-50, 50))
    return net


def frozen_batch_norm():
    layer = nn.BatchNorm1d(WIDTH).requires_grad_(False)
    layer.running_mean += 0.5
    return mlp(layer)


def frozen_batch_norm_loss(model, batch):
    return cross_entropy(model.eval(), batch)


class BalancingLoss(nn.Module):
    """Weighs a class by how rarely it has been seen."""

    def __init__(self):
        super().__init__()
        self.counts = [1] * CLASSES

    def forward(self, outputs, labels):
        for each in labels.tolist():
            self.counts[each] += 1
        weights = 1 / outputs.new_tensor(self.counts)
        return functional.cross_entropy(outputs, labels, weights, reduction="sum")


class ScalingCollate:
    def __init__(self):
        self.peak = 1.0

    def __call__(self, examples):
        for inputs, _ in examples:
            self.peak = max(self.peak, float(inputs.abs().max()))
            inputs /= self.peak
        return padded(examples)


def centred_step(model, batch):
    return cross_entropy(model, (batch[0] - batch[0].mean(), batch[1]))


def two_losses(outputs, labels):
    return functional.cross_entropy(outputs[0], labels) + outputs[1]["hidden"].square().mean()


def yes_or_no():
    return torch.randn(WIDTH), torch.randint(2, ()).float()


def binary_loss(model, batch, reduction="mean"):
    logits = model(batch[0]).reshape(1)
    return functional.binary_cross_entropy_with_logits(logits, batch[1], reduction=reduction)


def recurrent(kind, compute=last_step, **parts):
    return lambda: Net(compute, rnn=kind(WIDTH, WIDTH, batch_first=True), **parts)


def one_layer(compute, **parts):
    return lambda: Net(compute, layer=linear(), **{name: make() for name, make in parts.items()})


CASES = {
    "DPLSTM on packed, unsorted sequences": Case(recurrent(DPLSTM, packed), sequence),
    "padding_idx": Case(lambda: Net(bag, words=embedding(padding_idx=0)), sentence),
    "weights tied through F.linear": Case(
        lambda: Net(tied, words=embedding()), next_words, reference=tied_loss, side_by_side=True
    ),
    "weights tied through a list": Case(tied_in_a_list, side_by_side=False),
    "MLP": Case(mlp, side_by_side=True),
    "CNN": Case(cnn, point(2, 6, 6), side_by_side=True),
    "LSTM on packed sequences": Case(recurrent(nn.LSTM, packed), sequence),
    "GRU on ragged sequences": Case(recurrent(nn.GRU), ragged, lambda: {"collate": padded}),
    "DPLSTM": Case(recurrent(DPLSTM), point(3, WIDTH)),
    "transformer": Case(transformer, sentence),
    "attention with time first": Case(
        lambda: Net(time_first_attention, attention=nn.MultiheadAttention(WIDTH, 2)),
        point(4, WIDTH),
    ),
    "DPMultiheadAttention": Case(
        lambda: Net(time_first_attention, attention=DPMultiheadAttention(WIDTH, 2)), point(4, WIDTH)
    ),
    "sparse gradients": Case(lambda: Net(bag, words=embedding(sparse=True)), sentence),
    "scale_grad_by_freq": Case(
        lambda: Net(bag, words=embedding(scale_grad_by_freq=True)), sentence
    ),
    "EmbeddingBag": Case(
        lambda: nn.Sequential(nn.EmbeddingBag(WORDS, CLASSES, padding_idx=0)), sentence
    ),
    "a layer used twice, and one never": Case(
        one_layer(lambda net, x: net.head(net.layer(net.layer(x))), unused=linear)
    ),
    "steps folded into the batch": Case(
        one_layer(lambda net, x: net.head(net.layer(x.flatten(0, 1)).view(x.shape).mean(1))),
        point(4, WIDTH),
    ),
    "weight_norm": Case(lambda: mlp(nn.utils.parametrizations.weight_norm(linear()))),
    "checkpointing": Case(
        one_layer(lambda net, x: checkpoint(net.head, net.layer(x), use_reentrant=True))
    ),
    "a hook on a gradient": Case(with_gradient_hook, side_by_side=False),
    "a hook that only outliers meet": Case(with_hook_for_outliers, side_by_side=False),
    "frozen BatchNorm": Case(frozen_batch_norm, reference=frozen_batch_norm_loss),
    "mixing for outliers": Case(one_layer(mixing_for_outliers), side_by_side=True),
    "branching on outliers": Case(one_layer(branching_on_outliers), side_by_side=False),
    "mixing behind a gate of zero": Case(
        one_layer(mixing_in_training, gate=lambda: nn.Parameter(torch.zeros(())))
    ),
    "hidden state kept": Case(recurrent(nn.GRU, hidden_state_kept, hidden=None), point(3, WIDTH)),
    "a peak in an unsaved buffer": Case(with_unsaved_peak),
    "a peak in a large table": Case(
        lambda: Net(peak_in_a_large_table, table=nn.Buffer(torch.ones(2**20 + 1), persistent=False))
    ),
    "a list of what was seen": Case(lambda: Net(remembering, seen=[])),
    "a mask applied in place": Case(one_layer(masked_in_place)),
    "inputs changed in place": Case(lambda: Net(lambda net, x: net.head(x.mul_(2)))),
    "a loss with state": Case(
        mlp,
        options=lambda: {"loss": BalancingLoss()},
        reference=lambda model, batch: BalancingLoss()(model(batch[0]), batch[1]),
        side_by_side=True,
    ),
    "a collate with state": Case(mlp, options=lambda: {"collate": ScalingCollate()}),
    "a step that centres": Case(
        mlp, options=lambda: {"step": centred_step}, reference=centred_step
    ),
    "several outputs": Case(
        one_layer(lambda net, x: (net.head(x), {"hidden": net.layer(x)})),
        options=lambda: {"loss": two_losses},
        reference=lambda model, batch: two_losses(model(batch[0]), batch[1]),
        side_by_side=True,
    ),
    "yes or no": Case(
        lambda: nn.Linear(WIDTH, 1), yes_or_no, reference=binary_loss, side_by_side=True
    ),
    "squeeze, and a loss that sums": Case(
        one_layer(lambda net, x: net.layer(x[:, None]).squeeze()[:, 0]),
        yes_or_no,
        lambda: {"loss": nn.BCEWithLogitsLoss(reduction="sum")},
        lambda model, batch: binary_loss(lambda x: model.layer(x)[:, 0], batch),
    ),
    "float64": Case(lambda: mlp().double(), tolerance=1e-9),
    "bfloat16": Case(lambda: mlp().bfloat16(), side_by_side=False),
    "float16": Case(lambda: mlp().half(), side_by_side=False),
}
