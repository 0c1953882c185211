"""The built-in networks for MNIST. Both take standardised images of shape (batch, 1, 28, 28)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from dppfl.learning.mnist.data import CLASSES, SIDE

PIXEL_MEAN, PIXEL_DEVIATION = 0.1307, 0.3081

MAX_TURN = math.radians(12)
MAX_STRETCH = 0.1  # Of each entry of the matrix, so it shears too.
MAX_SHIFT = 2 / (SIDE / 2)  # Two pixels, where the image spans -1 to 1.
LABEL_SMOOTHING = 0.1


def make_mlp() -> nn.Module:
    """The paper's fully connected network."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(SIDE * SIDE, 128), nn.ReLU(), nn.Linear(128, CLASSES)
    )


def make_cnn() -> nn.Module:
    """Six convolutions. The first has a stride, which keeps the rest cheap enough for a CPU."""
    model = nn.Sequential(
        _block(nn.Conv2d(1, 32, 5, stride=2, padding=2, bias=False)),
        _block(nn.Conv2d(32, 32, 3, padding=1, bias=False)),
        _block(nn.Conv2d(32, 64, 3, padding=1, bias=False), nn.MaxPool2d(2)),
        _block(nn.Conv2d(64, 64, 3, padding=1, bias=False)),
        _block(nn.Conv2d(64, 128, 3, bias=False)),
        _block(nn.Conv2d(128, 128, 3, bias=False)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, CLASSES),
    )
    return model.to(memory_format=torch.channels_last)


def cnn_step(model: nn.Module, batch: tuple[Tensor, Tensor], *, bfloat16: bool) -> Tensor:
    images, labels = batch
    images = distort(images)
    with torch.autocast(images.device.type, torch.bfloat16, enabled=bfloat16):
        return functional.cross_entropy(model(images), labels, label_smoothing=LABEL_SMOOTHING)


def distort(images: Tensor) -> Tensor:
    """Turn, stretch and shift each image a little, at random."""

    def up_to(limit: float, *shape: int) -> Tensor:
        return images.new_empty(len(images), *shape).uniform_(-limit, limit)

    angle = up_to(MAX_TURN)
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)
    linear = turn + turn @ up_to(MAX_STRETCH, 2, 2)
    affine = torch.cat([linear, up_to(MAX_SHIFT, 2, 1)], dim=2)
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _block(convolution: nn.Conv2d, *pooling: nn.Module) -> nn.Module:
    return nn.Sequential(
        convolution, *pooling, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(inplace=True)
    )
