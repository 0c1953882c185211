"""Fine-tune the head of an ImageNet ResNet-18 on scikit-learn's handwritten digits.

The backbone is frozen, so only the head's 5,130 parameters are masked and sent. It needs
`transformers`, which downloads the model (47 MB) from the Hugging Face hub.

python examples/pretrained_head.py
dppfl run --task examples/pretrained_head.py:make_task --clients 3 --rounds 5
"""

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import interpolate
from torch.utils.data import TensorDataset, random_split
from transformers import AutoModelForImageClassification

import dppfl


def make_model():
    model = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
    )
    model.base_model.requires_grad_(False)
    return model


def make_task(clients, seed=0):
    digits = load_digits()
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32).unsqueeze(1)
    images = interpolate(images, size=32, mode="bilinear").expand(-1, 3, -1, -1)
    dataset = TensorDataset(images, torch.tensor(digits.target))
    fractions = [0.1] + [0.9 / clients] * (clients - 1)
    fractions.append(1 - sum(fractions))  # torch refuses a total that rounds to over 1.
    validation, *sites = random_split(dataset, fractions, torch.Generator().manual_seed(seed))
    return dppfl.TorchTask(make_model, lambda index: sites[index], validation=validation)


if __name__ == "__main__":
    task = make_task(clients=3)
    result = dppfl.run(task, clients=3, rounds=5)
    print(f"validation accuracy: {task.evaluate(result.weights):.2%}")
