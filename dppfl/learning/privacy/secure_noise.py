"""Randomness for differential privacy, from OpenSSL's cryptographic generator.

torch's own generators can be predicted from their output, and the run's seed is public.
"""

import math
import ssl

import numpy as np
import torch
from torch import Tensor

# The low bits of a single floating-point Gaussian can betray the value that it was added to.
# A sum of four does not (Holohan and Braghin, 2021), and Opacus's secure mode does the same.
_PAIRS = 2
_BLOCK = 2**15


def uniform(count: int) -> Tensor:
    """Doubles in [0, 1), each of 53 random bits."""
    words = np.frombuffer(ssl.RAND_bytes(8 * count), np.uint64)
    return torch.from_numpy((words >> 11).view(np.int64) * 2.0**-53)


def gaussian(count: int) -> Tensor:
    """Doubles from the standard normal distribution."""
    noise = torch.empty(count, dtype=torch.float64)
    for block in torch.split(noise, _BLOCK):
        # Box and Muller's transform makes two independent samples of each two uniform ones.
        radius, angle = uniform(2 * _PAIRS * len(block)).view(2, _PAIRS, len(block))
        radius, angle = torch.log1p(-radius).mul_(-2).sqrt_(), angle.mul_(2 * math.pi)
        torch.sum(radius * (angle.cos() + angle.sin()), dim=0, out=block)
    return noise.div_(math.sqrt(2 * _PAIRS))


def poisson_sample(count: int, rate: float) -> Tensor:
    """The indices of a batch that holds each of `count` records with probability `rate`."""
    return (uniform(count) < rate).nonzero().flatten()
