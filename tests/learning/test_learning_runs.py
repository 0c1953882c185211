"""Tasks through the whole protocol."""

import runpy
from functools import partial

import pytest
import torch
from learning_support import ROOT, average_rounds, blobs, run
from safetensors.torch import load_model
from torch import nn

import dppfl


@pytest.mark.parametrize(
    ("name", "at_least"), [("torch_cnn", 0.96), ("numpy_model", 0.93), ("pretrained_head", 0.8)]
)
def test_an_example_matches_the_same_training_without_the_protocol(
    name, at_least, tmp_path, monkeypatch
):
    if name == "pretrained_head":
        from transformers import AutoConfig

        try:
            AutoConfig.from_pretrained("microsoft/resnet-18")
        except OSError:
            pytest.skip("the model hub cannot be reached")
    monkeypatch.chdir(tmp_path)
    # A busy machine must not cost the run a client, or the two trainings would differ.
    monkeypatch.setitem(vars(dppfl), "run", partial(dppfl.run, deadlines={"silence": 60}))
    script = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    task, result = script["task"], script["result"]
    plain = average_rounds(task, clients=len(result.rounds[0].clients), rounds=len(result.rounds))
    assert result.accuracy > at_least
    assert result.accuracy == pytest.approx(task.evaluate(plain), abs=0.01)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


def language_model(lora):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=8,
            num_hidden_layers=1,
            tie_word_embeddings=True,
            initializer_range=0.3,
            **sizes,
        )
    )
    if lora:
        model.requires_grad_(False)
        layer = model.model.layers[0].mlp
        layer.down_proj = LowRank(layer.down_proj)
    return model


@pytest.mark.parametrize("lora", [False, True])
def test_a_language_model_with_tied_weights_learns_and_reloads(tmp_path, lora):
    counting = [(torch.arange(6) + start) % 8 for start in range(64)]
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
    task = dppfl.TorchTask(
        lambda: language_model(lora),
        lambda _: texts,
        texts,
        optimizer=torch.optim.AdamW,
        learning_rate=0.02,
        epochs=10,
    )
    result = run(task, tmp_path, clients=3, rounds=2)
    assert "lm_head.weight" not in result.weights
    assert (len(result.weights) == 2) == lora
    assert task.evaluate(task.initial_weights()) < 0.2 < 0.4 < result.accuracy

    model = language_model(lora).eval()
    load_model(model, result.model)
    loss = model(torch.stack(counting), labels=torch.stack(counting)).loss
    assert torch.exp(-loss).item() == pytest.approx(result.accuracy, abs=1e-4)


class Awkward(nn.Sequential):
    def __init__(self, dtype):
        frozen = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16)).requires_grad_(False)
        super().__init__(frozen, nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("floor", torch.tensor(-torch.inf))
        self.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_final_file_is_the_whole_model_in_its_own_type(tmp_path, dtype):
    task = dppfl.TorchTask(lambda: Awkward(dtype), blobs, blobs(99))
    result = run(task, tmp_path, clients=3, rounds=3, weighting="samples", proximal_mu=0.01)
    model = Awkward(dtype).eval()
    load_model(model, result.model)
    points, labels = blobs(99, dtype=dtype).tensors
    assert (model(points).argmax(1) == labels).double().mean() == result.accuracy > 0.95
    assert (model[0][1].num_batches_tracked, model[2].num_batches_tracked) == (0, 3 * 7)


def test_a_private_run_learns_and_cannot_be_extended_past_its_budget(tmp_path):
    def task():
        return dppfl.TorchTask(lambda: nn.Linear(8, 3), blobs, blobs(99), learning_rate=0.1)

    privacy = {"epsilon": 8, "delta": 1e-5}
    assert run(task(), tmp_path, clients=4, rounds=4, privacy=privacy).accuracy > 0.85
    extended = run(task(), tmp_path, rounds=5, extend=True)
    assert extended.rounds_committed == 4
    assert "budget" in extended.ending


def test_an_empty_data_set_is_refused_before_a_run_exists(tmp_path):
    task = dppfl.TorchTask(lambda: nn.Linear(8, 3), lambda client: blobs(0, 20 - 10 * client))
    with pytest.raises(dppfl.InputError, match=r"client_dataset\(2\)` is empty"):
        run(task, tmp_path, clients=3)
    assert not list(tmp_path.iterdir())
