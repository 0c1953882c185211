"""The built-in networks for MNIST. Both take standardised images of shape (batch, 1, 28, 28)."""

from torch import nn

from dppfl.learning.mnist_data import CLASSES, SIDE


def make_mlp() -> nn.Module:
    """The paper's fully connected network."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(SIDE * SIDE, 128), nn.ReLU(), nn.Linear(128, CLASSES)
    )
