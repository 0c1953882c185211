"""Repeatable training that leaves the program's own random generators as they were."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# The global generators belong to the process, so runs in several threads take turns.
ONE_AT_A_TIME = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed every global generator that a model or a transform may draw from."""
    accelerators = [] if device.type == "cpu" else [device]
    with ONE_AT_A_TIME, torch.random.fork_rng(accelerators, device_type=device.type):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
