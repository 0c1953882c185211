"""A small CNN on scikit-learn's handwritten digits, split among five clients.

python examples/torch_cnn.py
dppfl run --task examples/torch_cnn.py:make_task --clients 5 --rounds 10
"""

import torch
from safetensors.torch import load_model
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import dppfl


def make_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def make_task(clients, seed=0):
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    dataset = TensorDataset(images, torch.tensor(digits.target))
    fractions = [0.2] + [0.8 / clients] * (clients - 1)
    fractions.append(1 - sum(fractions))  # torch refuses a total that rounds to over 1.
    validation, *sites = random_split(dataset, fractions, torch.Generator().manual_seed(seed))
    return dppfl.TorchTask(make_model, lambda index: sites[index], validation=validation)


if __name__ == "__main__":
    task = make_task(clients=5)
    result = dppfl.run(task, clients=5, rounds=10)
    print(f"validation accuracy: {task.evaluate(result.weights):.2%}")

    model = make_model()
    load_model(model, result.model)  # From here on it is plain torch.
