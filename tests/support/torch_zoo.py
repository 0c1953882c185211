"""Models and loops as people write them. Each entry gives TorchTask's arguments."""

import copy
import threading
from dataclasses import dataclass
from functools import partial

import torch
from learning_support import blobs
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

ZOO = {}
points = partial(blobs, count=48)


def entry(function):
    ZOO[function.__name__] = function
    return function


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs))


def on(model, data):
    return [each.to(next(model.parameters()).device) for each in data.tensors]


def accuracy(model, data):
    inputs, labels = on(model, data)
    return (model(inputs).argmax(1) == labels).double().mean().item()


def retargeted(targets):
    return lambda seed: TensorDataset(points(seed).tensors[0], targets(*points(seed).tensors))


def tokens(seed):
    """Sequences in which the label's own token is the commonest."""
    generator = torch.Generator().manual_seed(seed)
    labels = points(seed).tensors[1]
    noise = torch.randint(1, 10, (48, 6), generator=generator)
    keep = torch.rand(48, 6, generator=generator) < 0.7
    return TensorDataset(torch.where(keep, labels[:, None] + 1, noise), labels)


def adam(rate=0.02):
    return {"optimizer": partial(torch.optim.Adam, lr=rate)}


@entry
def gan():
    def fit(model, data, context):
        (real, _), maker, judge = on(model, data), model["generator"], model["discriminator"]
        making, judging = (torch.optim.Adam(part.parameters(), 0.02) for part in (maker, judge))
        for _ in range(10):
            fake = maker(torch.randn_like(real))
            judge.requires_grad_(True)
            judging.zero_grad()
            (F.softplus(-judge(real)) + F.softplus(judge(fake.detach()))).mean().backward()
            judging.step()
            judge.requires_grad_(False)
            making.zero_grad()
            F.softplus(-judge(fake)).mean().backward()
            making.step()

    def score(model, data):
        real = on(model, data)[0]
        return -(model["generator"](real * 0).mean(0) - real.mean(0)).norm().item()

    def make_model():
        return nn.ModuleDict({"generator": nn.Linear(8, 8), "discriminator": nn.Linear(8, 1)})

    return {"make_model": make_model, "fit": fit, "score": score}


@entry
def vae():
    class Vae(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(8, 6), nn.Linear(3, 8)

        def forward(self, inputs):
            mean, log_variance = self.encoder(inputs).chunk(2, dim=1)
            self.kl = (mean**2 + log_variance.exp() - log_variance).mean()
            noise = torch.randn_like(mean) * (log_variance / 2).exp()
            return self.decoder(mean + self.training * noise)

    return {
        "make_model": Vae,
        "data": retargeted(lambda inputs, _: inputs),
        "step": lambda model, batch: F.mse_loss(model(batch[0]), batch[1]) + 0.1 * model.kl,
    }


@entry
def autoencoder_with_tied_weights():
    class Tied(nn.Linear):
        def forward(self, inputs):
            return F.linear(super().forward(inputs), self.weight.t())

    data = retargeted(lambda inputs, _: inputs)
    return {"make_model": partial(Tied, 8, 4), "data": data, "loss": nn.MSELoss()}


@entry
def lstm_on_packed_sequences():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(10, 8, padding_idx=0), nn.Linear(8, 3)
            self.lstm = nn.LSTM(8, 8, batch_first=True)

        def forward(self, words, lengths):
            packed = pack_padded_sequence(self.embedding(words), lengths.cpu(), True, False)
            return self.head(self.lstm(packed)[1][0][-1])

    def collate(examples):
        texts, labels = zip(*examples, strict=True)
        return pad_sequence(texts, True), torch.tensor([len(x) for x in texts]), torch.stack(labels)

    def data(seed):
        return [(words[: 3 + i % 4], label) for i, (words, label) in enumerate(tokens(seed))]

    return {"make_model": Reader, "data": data, "collate": collate, **adam()}


@entry
def transformer_with_cached_tables():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 3)
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.register_buffer("angles", torch.zeros(0, 8), persistent=False)
            self.masks = {}

        def forward(self, words):
            length = words.shape[1]
            if len(self.angles) < length:
                self.angles = torch.arange(length * 8, device=words.device).view(-1, 8).sin()
            if length not in self.masks:
                self.masks[length] = nn.Transformer.generate_square_subsequent_mask(length)
            mask = self.masks[length].to(words.device)
            return self.head(self.layer(self.embedding(words) + self.angles, mask).mean(1))

    return {"make_model": Encoder, "data": tokens, **adam()}


@entry
def bert_from_a_config():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = BertConfig(vocab_size=10, num_hidden_layers=1, num_labels=3, **sizes)
    return {
        "make_model": lambda: BertForSequenceClassification(config),
        "data": lambda seed: [{"input_ids": x, "labels": y} for x, y in tokens(seed)],
        "epochs": 4,
        **adam(),
    }


@entry
def lora_that_merges_for_evaluation():
    class Adapted(nn.Linear):
        def __init__(self):
            super().__init__(8, 3)
            self.requires_grad_(False)
            self.down, self.up = (
                nn.Parameter(torch.randn(3, 8) / 3),
                nn.Parameter(torch.zeros(3, 3)),
            )
            self.merged = False

        def train(self, mode=True):
            if mode == self.merged:
                self.weight.data += (-1 if mode else 1) * self.up @ self.down
                self.merged = not mode
            return super().train(mode)

        def forward(self, inputs):
            extra = 0 if self.merged else inputs @ self.down.T @ self.up.T
            return super().forward(inputs) + extra

    return {"make_model": Adapted}


def wrapped(name, wrap):
    ZOO[name] = lambda: {"make_model": lambda: wrap(mlp())}


def first_layer(change):
    return lambda model: (change(model[0]), model)[1]


wrapped("legacy_weight_norm", first_layer(nn.utils.weight_norm))
wrapped("legacy_spectral_norm", first_layer(nn.utils.spectral_norm))
wrapped("weight_norm", first_layer(parametrizations.weight_norm))
wrapped("spectral_norm", first_layer(parametrizations.spectral_norm))
wrapped("orthogonal", first_layer(parametrizations.orthogonal))
wrapped("pruned", first_layer(lambda layer: prune.random_unstructured(layer, "weight", 0.3)))
wrapped("holding_a_lock", first_layer(lambda layer: setattr(layer, "lock", threading.Lock())))
wrapped("data_parallel", nn.DataParallel)
wrapped("compiled", partial(torch.compile, backend="eager"))
# The latest torch no longer exports TorchScript, which earlier ones do.
wrapped("scripted", lambda model: torch.jit._script.script(model))
wrapped("traced", lambda model: torch.jit._trace.trace(model, torch.zeros(1, 8)))
wrapped("fx_graph", torch.fx.symbolic_trace)
wrapped("ending_in_softmax", lambda model: model.append(nn.Softmax(1)))
wrapped("ending_in_log_softmax", lambda model: model.append(nn.LogSoftmax(1)))


@entry
def lazy_layers_after_one_batch():
    def make_model():
        model = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
        model(torch.randn(4, 8))
        return model

    return {"make_model": make_model}


@entry
def hook_that_closes_over_the_model():
    def make_model():
        model = mlp()
        model.gain = nn.Parameter(torch.ones(16))
        model[0].register_forward_hook(lambda layer, inputs, outputs: outputs * model.gain)
        return model

    return {"make_model": make_model}


@entry
def mixed_precision_with_accumulation_and_a_scheduler():
    def fit(model, data, context):
        device = next(model.parameters()).device
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device.type)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=6)
        model.train()
        for index, (inputs, labels) in enumerate(DataLoader(data, 4, shuffle=True)):
            with torch.autocast(device.type, torch.bfloat16):
                loss = F.cross_entropy(model(inputs.to(device)), labels.to(device))
            scaler.scale(loss / 2).backward()
            if index % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                scheduler.step()

    def make_model():
        backbone = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16)).requires_grad_(False)
        return nn.Sequential(backbone, nn.Linear(16, 3))

    return {"make_model": make_model, "fit": fit}


@entry
def mean_teacher():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.student = mlp()
            self.teacher = copy.deepcopy(self.student)

        def forward(self, inputs):
            return (self.student if self.training else self.teacher)(inputs)

    def step(model, batch):
        for slow, quick in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            slow.data.lerp_(quick.data, 0.5)
        return F.cross_entropy(model(batch[0]), batch[1])

    return {"make_model": Pair, "step": step}


@entry
def averaged_copy_loaded_back():
    def fit(model, data, context):
        average, (inputs, labels) = torch.optim.swa_utils.AveragedModel(model), on(model, data)
        optimizer = torch.optim.SGD(model.parameters(), 0.2)
        for _ in range(6):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            average.update_parameters(model)
        model.load_state_dict(average.module.state_dict())
        return model.cpu()

    return {"make_model": mlp, "fit": fit}


@entry
def mixup_and_checkpointing():
    def step(model, batch):
        share, order = (
            torch.distributions.Beta(0.4, 0.4).sample().item(),
            torch.randperm(len(batch[0])),
        )
        inputs, labels = batch[0], F.one_hot(batch[1], 3).float()
        mixed = inputs.lerp(inputs[order], share)
        outputs = torch.utils.checkpoint.checkpoint(model, mixed, use_reentrant=False)
        return F.cross_entropy(outputs, labels.lerp(labels[order], share))

    return {"make_model": mlp, "step": step}


@entry
def triplets():
    def step(model, batch):
        distances = torch.cdist(*[model(batch[0])] * 2)
        same = batch[1][:, None] == batch[1]
        return F.softplus(1 + distances[same].mean() - distances[~same].mean())

    return {
        "make_model": partial(mlp, 2),
        "step": step,
        "score": lambda model, data: -step(model, on(model, data)).item(),
    }


@entry
def segmentation_with_an_auxiliary_head():
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.aux = nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(1, 2, 1)

        def forward(self, images):
            return {"out": self.out(images), "aux": self.aux(images)}

    def data(seed):
        images = points(seed).tensors[0].view(-1, 1, 2, 4)
        return TensorDataset(images, (images[:, 0] > 0.5).long())

    return {
        "make_model": Segmenter,
        "data": data,
        "loss": lambda outputs, masks: sum(F.cross_entropy(x, masks) for x in outputs.values()),
        "metric": lambda outputs, masks: (outputs["out"].argmax(1) == masks).double().mean(),
    }


@entry
def two_tasks_with_a_dataclass():
    @dataclass
    class Outputs:
        logits: torch.Tensor
        size: torch.Tensor

    class TwoHeads(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            return Outputs(outputs[:, :3], outputs[:, 3])

    def loss(outputs, targets):
        sizes = F.mse_loss(outputs.size, targets["size"])
        return F.cross_entropy(outputs.logits, targets["kind"]) + sizes

    return {
        "make_model": partial(TwoHeads, 8, 4),
        "data": lambda seed: [(x, {"kind": y, "size": x[0]}) for x, y in points(seed)],
        "loss": loss,
        "metric": lambda outputs, targets: -loss(outputs, targets),
    }


@entry
def tuple_of_outputs():
    class WithFeatures(nn.Sequential):
        def forward(self, inputs):
            features = self[0](inputs)
            return self[1](features), features

    return {
        "make_model": lambda: WithFeatures(nn.Linear(8, 8), nn.Linear(8, 3)),
        "loss": lambda outputs, y: F.cross_entropy(outputs[0], y) + outputs[1].abs().mean() / 99,
        "metric": lambda outputs, y: (outputs[0].argmax(1) == y).double().mean(),
    }


def bag():
    return nn.EmbeddingBag(10, 3, sparse=True)


ZOO["sparse_embeddings"] = lambda: {"make_model": bag, "data": tokens, "learning_rate": 0.5}
ZOO["sparse_adam"] = lambda: {
    "make_model": bag,
    "data": tokens,
    "optimizer": partial(torch.optim.SparseAdam, lr=0.2),
}
ZOO["lbfgs"] = lambda: {
    "make_model": partial(nn.Linear, 8, 3),
    "optimizer": partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe"),
}


@entry
def complex_weights_kept_as_pairs():
    class Fourier(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5, 3, 2) / 9)
            self.register_buffer("turn", torch.polar(torch.ones(5), torch.rand(5)))

        def forward(self, inputs):
            return ((torch.fft.rfft(inputs) * self.turn) @ torch.view_as_complex(self.weight)).real

    return {"make_model": Fourier}


@entry
def flag_counter_and_queue():
    class Remembering(nn.Linear):
        def __init__(self):
            super().__init__(8, 3)
            self.register_buffer("initialised", torch.tensor(0))
            self.register_buffer("centre", torch.zeros(8))
            self.register_buffer("queue", torch.zeros(4, 8))
            self.register_buffer("place", torch.zeros(1, dtype=torch.long))

        def forward(self, inputs):
            if self.training:
                if not self.initialised:
                    self.centre, self.initialised = inputs.mean(0), 1 - self.initialised
                self.queue[self.place] = inputs.mean(0)
                self.place = (self.place + 1) % 4
            return super().forward(inputs - self.centre - self.queue.mean(0) / 9)

    return {"make_model": Remembering}


@entry
def extra_state():
    class Scaled(nn.Linear):
        scale = 1.0

        def get_extra_state(self):
            return torch.tensor(self.scale)

        def set_extra_state(self, state):
            self.scale = state.item()

        def forward(self, inputs):
            if self.training:
                self.scale = 0.9 * self.scale + 0.1 * inputs.std().item()
            return super().forward(inputs / self.scale)

    return {"make_model": partial(Scaled, 8, 3)}


def quantisation_aware():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


@entry
def quantisation_aware_after_one_batch():
    def make_model():
        model = quantisation_aware()
        model(torch.randn(4, 8))
        return model

    return {"make_model": make_model}


@entry
def loader_with_a_sampler_and_class_weights():
    def data(seed):
        generator = torch.Generator().manual_seed(0)
        sampler = WeightedRandomSampler(torch.ones(48), 48, generator=generator)
        return DataLoader(points(seed), 16, sampler=sampler)

    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 1.0]), label_smoothing=0.1)
    return {"make_model": mlp, "data": data, "validation": points(99), "loss": loss}


@entry
def steps_by_hand():
    def fit(model, data, context):
        inputs, labels = on(model, data)
        for _ in range(5):
            loss = F.cross_entropy(model(inputs), labels)
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.data -= 0.2 * gradient

    return {"make_model": mlp, "fit": fit, "score": accuracy}
