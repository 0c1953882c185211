"""Ordinary models and loops through the whole protocol, on CUDA if there is one."""

import pytest
import torch
from learning_support import field_bits
from safetensors.torch import load_model
from torch_zoo import ZOO, points

import dppfl
from dppfl.learning.torch.data.batches import move

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore")  # Deprecations of what people still use.


def plain_score(model, data, score=None, metric=None, collate=None, loss=None, **_):
    """As a user would compute it from the file, without dppfl."""
    if score is not None:
        return score(model, data)
    batch = move((collate or torch.utils.data.default_collate)(list(data)), DEVICE)
    if isinstance(batch, dict):
        outputs, targets = model(**batch).logits, batch["labels"]
    else:
        outputs, targets = model(*batch[:-1]), batch[-1]
    if metric is not None:
        return metric(outputs, targets)
    if targets.is_floating_point():
        return 1 - (outputs - targets).square().sum() / (targets - targets.mean(0)).square().sum()
    return (outputs.argmax(1) == targets).double().mean()


@pytest.mark.parametrize("name", ZOO)
def test_it_learns_and_the_saved_model_scores_what_was_reported(name, tmp_path):
    options = ZOO[name]()
    make_model, data = options.pop("make_model"), options.pop("data", points)
    validation = options.pop("validation", None) or data(99)
    if "fit" not in options and not isinstance(data(0), torch.utils.data.DataLoader):
        options["batch_size"] = 12
    task = dppfl.TorchTask(make_model, data, validation, **options)
    settings = {"clients": 3, "rounds": 2, "proximal_mu": 0.01, "deadlines": {"silence": 60}}
    result = dppfl.run(task, out=tmp_path / "run", progress=False, **settings)
    assert [len(each.clients) for each in result.rounds] == [3, 3]
    assert field_bits(result) == [31, 31]
    assert result.accuracy > task.evaluate(task.initial_weights())

    model = make_model()
    load_model(model, result.model)
    with torch.no_grad():
        reloaded = float(plain_score(model.to(DEVICE).eval(), validation, **options))
    assert reloaded == pytest.approx(result.accuracy, abs=1e-5)
