"""The figures of docs/accuracy.md. Each line of output is one run's last round.

python benchmarks/accuracy.py {mlp,cnn,privacy} --data MNIST_FOLDER [--seeds 0 1]
python benchmarks/accuracy.py {examples,resnet}
"""

import argparse
import resource
import runpy
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from plain_averaging import average_rounds
from public_record import audited_rounds, upload_size
from safetensors.torch import load_model
from torch.utils.data import TensorDataset

import dppfl
from dppfl.learning.load import load_task
from dppfl.learning.mnist.data import read_sample
from dppfl.schemas.settings.task import TaskSettings

HERE = Path(__file__).parent


def run(label, task=None, inspect=None, **settings):
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        result = dppfl.run(
            task, out=Path(folder, "run"), progress=False, deadlines={"silence": 120}, **settings
        )
        print(
            f"{label}: {result.accuracy:.2%}, {time.process_time() - started:.0f} CPU s", flush=True
        )
        sealed = (each for each in audited_rounds(result.out) if each.round.uploads)
        for size, rounds in Counter(map(upload_size, sealed)).items():
            print(f"  {size:.2f} bytes a parameter in {rounds} rounds", flush=True)
        if inspect:
            inspect(result)
    return result


def mlp(data, seed):
    size = {"clients": 20, "rounds": 40, "seed": seed}
    result = run(f"MLP, seed {seed}", data=data, **size)
    reached = [each.number for each in result.rounds if each.accuracy >= 0.978]
    print(f"  first at 97.8% in round {min(reached, default=None)}")
    task = load_task(TaskSettings(data=data), clients=20, seed=seed)
    print(f"  without the protocol: {task.test_score(average_rounds(task, **size)):.2%}")


def cnn(data, seed):
    run(f"CNN, seed {seed}", config=HERE / "mnist_cnn.toml", data=data, seed=seed)


def privacy(data, seed):
    for epsilon in (1, 3, 8):
        budget = {"epsilon": epsilon, "delta": 1e-5}
        run(f"ε = {epsilon}, seed {seed}", data=data, seed=seed, rounds=5, privacy=budget)


def examples(_, seed):
    for file, name, clients, rounds in (
        ("torch_cnn", "make_task", 5, 10),
        ("numpy_model", "Digits", 5, 10),
        ("pretrained_head", "make_task", 3, 5),
    ):
        task = runpy.run_path(str(HERE.parent / "examples" / f"{file}.py"))[name](clients)
        size = {"clients": clients, "rounds": rounds, "seed": seed}
        run(file, task, **size)
        print(f"  without the protocol: {task.evaluate(average_rounds(task, **size)):.2%}")


def resnet(_, seed):
    from transformers import ResNetConfig, ResNetForImageClassification

    def make_model():
        shape = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
        return ResNetForImageClassification(ResNetConfig(num_channels=1, num_labels=10, **shape))

    digits = read_sample()
    images = torch.tensor(digits.train_images / 255, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.train_labels).long()
    *sites, validation = map(TensorDataset, images.split(700), labels.split(700))

    def reload(result):
        print(
            f"  peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"
        )
        model = make_model().eval()
        load_model(model, result.model)
        right = model(validation.tensors[0]).logits.argmax(1) == validation.tensors[1]
        print(f"  reloaded in plain torch: {right.double().mean():.2%}")

    task = dppfl.TorchTask(make_model, sites, validation)
    run(task.describe(), task, reload, clients=10, rounds=3, seed=seed)


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (mlp, cnn, privacy, examples, resnet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--data", help="a folder of MNIST's IDX files; else the bundled sample")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        experiments[arguments.experiment](arguments.data, seed)
