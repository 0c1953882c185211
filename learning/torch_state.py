"""Which of a torch model's tensors travel, and their passage to and from NumPy."""

from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Weights


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """A copy in row-major order. NumPy has no bfloat16 of its own, so its bits are carried."""
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if copy.dtype == torch.bfloat16:
        return np.asarray(copy.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return copy.numpy()


def to_torch(array: NDArray[Any]) -> Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class ModelState:
    """Sorts a model's state into what is federated and what is frozen.

    A tensor with several names (tied weights) appears once, under its first name, which is the
    form that safetensors' `load_model` reads. A part of the model whose parameters are all frozen
    keeps its buffers too: its BatchNorm layers stay in evaluation mode.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self.trainable:
            raise InputError("the model has nothing to train: no parameter requires a gradient")
        self.device = self.trainable[0].device
        # Inputs meet the first layer first, so they take its type.
        self.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
        self._still_layers = [
            layer
            for part in _frozen_parts(model)
            for layer in part.modules()
            if any(True for _ in layer.buffers(recurse=False)) and not any(layer.children())
        ]
        still = {id(buffer) for part in _frozen_parts(model) for buffer in part.buffers()}

        self.federated: list[str] = []
        self.buffers: list[str] = []
        self.frozen: list[str] = []
        self._constants: dict[str, Tensor] = {}
        seen = set()
        for name, tensor in self._tensors().items():
            _require_plain_tensor(name, tensor)
            place = (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride())
            if place in seen:
                continue
            seen.add(place)
            if isinstance(tensor, nn.Parameter):
                (self.federated if tensor.requires_grad else self.frozen).append(name)
            elif id(tensor) in still or not _can_be_averaged(tensor):
                self.frozen.append(name)
                self._constants[name] = tensor.clone()
            else:
                self.federated.append(name)
                self.buffers.append(name)
        self.initial = self.read(self.federated)

    def read(self, names: list[str]) -> Weights:
        tensors = self._tensors()
        return {name: to_numpy(tensors[name]) for name in names}

    def load(self, weights: Mapping[str, NDArray[Any]]) -> None:
        tensors = self._tensors()
        with torch.no_grad():
            for name in self.federated:
                if name not in weights or weights[name].shape != tensors[name].shape:
                    raise InputError(
                        f"the weights do not fit the model, which has a tensor {name!r} "
                        f"of shape {tuple(tensors[name].shape)}"
                    )
                tensors[name].copy_(to_torch(weights[name]))

    def start_training(self) -> None:
        self.model.train()
        for layer in self._still_layers:
            layer.eval()

    def require_constants_unchanged(self) -> None:
        """A change that is not sent would leave the clients with different models, unnoticed."""
        tensors = self._tensors()
        changed = [
            name
            for name, constant in self._constants.items()
            if not torch.allclose(tensors[name], constant, rtol=0, atol=0, equal_nan=True)
        ]
        for name in changed:
            tensors[name].copy_(self._constants[name])
        if changed:
            raise InputError(
                f"training changed the buffer {changed[0]!r}, which is not federated: it is "
                "boolean, is not finite, or lies in a layer whose parameters are all frozen"
            )

    def _tensors(self) -> dict[str, Tensor]:
        # Looked up each time, since a layer may replace a buffer rather than write into it.
        return self.model.state_dict(keep_vars=True)


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    trains = [parameter.requires_grad for parameter in module.parameters()]
    if any(trains):
        for child in module.children():
            yield from _frozen_parts(child)
    elif trains:
        yield module


def _can_be_averaged(buffer: Tensor) -> bool:
    """Attention masks, of booleans or of infinities, cannot."""
    return buffer.dtype != torch.bool and bool(buffer.isfinite().all())


def _require_plain_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise InputError(f"the model's state {name!r} is not a dense tensor")
    if nn.parameter.is_lazy(value):
        raise InputError(f"{name!r} has no shape yet: run one batch through it in `make_model`")
