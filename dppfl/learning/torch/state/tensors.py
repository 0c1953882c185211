"""Which of a torch model's tensors travel, and their passage to and from NumPy."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dppfl.learning.torch.state.parts import Values
from dppfl.learning.torch.state.snapshot import Snapshot, is_dense
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Weights

WARM_UP = "run one batch through the model in `make_model`"


def to_numpy(tensor: Tensor, *, copy: bool = True) -> NDArray[Any]:
    """In row-major order. NumPy has no bfloat16 of its own, so its bits are carried."""
    local = tensor.detach().to("cpu", copy=copy, memory_format=torch.contiguous_format)
    if local.dtype == torch.bfloat16:
        return np.asarray(local.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return local.numpy()


def to_torch(array: NDArray[Any]) -> Tensor:
    """A copy, since a model's own loading code may keep what it is given."""
    array = np.array(array, order="C")
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class ModelState:
    """Sorts a model's state into what is federated and what is frozen, and keeps it pristine.

    A tensor with several names (tied weights) appears once, under its first name, which is the
    form that safetensors' `load_model` reads. A part of the model whose parameters are all frozen
    keeps its buffers too: its BatchNorm layers stay in evaluation mode. What the model shares with
    the rest of the program, and must not take for its own, is named in `outside`.
    """

    def __init__(self, model: nn.Module, outside: Iterable[object] = ()) -> None:
        self.model, self._outside = model, list(outside)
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
        self.federated: list[str] = []
        self.buffers: list[str] = []
        self.frozen: list[str] = []
        self.first_names: dict[str, str] = {}  # For each name in the state dict.
        self._sort_tensors()
        self._record()
        self.initial = {name: _view(self.originals[name]) for name in self.federated}

    @contextmanager
    def working(self, weights: Mapping[str, NDArray[Any]]) -> Iterator[nn.Module]:
        """The model as it was made, with these weights. Nothing done to it outlasts the block."""
        with self.pristine.applied():
            self._load(weights, self.federated)
            yield self.model

    def weights(self) -> Weights:
        tensors, originals = self.tensors(), self.originals
        return {name: to_numpy(tensors[name].to(originals[name].dtype)) for name in self.federated}

    def frozen_weights(self) -> Weights:
        return {name: _view(self.originals[name]) for name in self.frozen}

    def replace_frozen(self, weights: Mapping[str, NDArray[Any]]) -> None:
        with self.pristine.applied():
            self._load(weights, self.frozen)
            self._record()
        self.pristine.restore()

    def start_training(self) -> None:
        self.model.train()
        for layer in self._still_layers:
            layer.eval()
            # Nearly every training loop calls model.train() itself.
            vars(layer)["train"] = partial(_stay_as_it_is, layer)

    def tensors(self) -> dict[str, Tensor]:
        # Looked up each time, since a layer may replace a buffer rather than write into it.
        return self.model.state_dict(keep_vars=True)

    def _sort_tensors(self) -> None:
        parameters = {id(parameter) for parameter in self.model.parameters()}
        still = {id(buffer) for part in _frozen_parts(self.model) for buffer in part.buffers()}
        places: dict[object, str] = {}
        for name, tensor in self.tensors().items():
            _require_plain_tensor(name, tensor)
            place = (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride())
            self.first_names[name] = places.setdefault(place, name)
            if self.first_names[name] != name:
                continue
            if id(tensor) in parameters:
                (self.federated if tensor.requires_grad else self.frozen).append(name)
            elif id(tensor) in still or not can_be_averaged(tensor):
                self.frozen.append(name)
            else:
                self.federated.append(name)
                self.buffers.append(name)

    def _record(self) -> None:
        self.pristine = Snapshot({"": self.model}, outside=self._outside)
        copies = {id(p.target): p.saved for p in self.pristine.parts if isinstance(p, Values)}
        self.originals: dict[str, Tensor] = {
            name: copies[id(tensor)] if id(tensor) in copies else to_torch(to_numpy(tensor))
            for name, tensor in self.tensors().items()
        }

    def _load(self, weights: Mapping[str, NDArray[Any]], names: list[str]) -> None:
        """As a user would load the final file, so that the model's own loading code runs."""
        for name in names:
            if name not in weights or weights[name].shape != self.originals[name].shape:
                raise InputError(
                    f"the weights do not fit the model, which has a tensor {name!r} "
                    f"of shape {tuple(self.originals[name].shape)}"
                )
        self.model.load_state_dict({name: to_torch(weights[name]) for name in names}, strict=False)


def can_be_averaged(buffer: Tensor) -> bool:
    """Attention masks, of booleans or of infinities, cannot."""
    return buffer.dtype != torch.bool and not buffer.is_complex() and bool(buffer.isfinite().all())


def _view(original: Tensor) -> NDArray[Any]:
    array = to_numpy(original, copy=False)
    array.flags.writeable = False
    return array


def _stay_as_it_is(layer: nn.Module, mode: bool = True) -> nn.Module:
    return layer


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    trains = [parameter.requires_grad for parameter in module.parameters()]
    if any(trains):
        for child in module.children():
            yield from _frozen_parts(child)
    elif trains:
        yield module


def _require_plain_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputError(
            f"the model's state {name!r} is a {type(value).__name__}, and a model file holds only "
            "tensors: keep it in a buffer, or let `get_extra_state` return one tensor"
        )
    if nn.parameter.is_lazy(value):
        raise InputError(f"{name!r} has no shape yet: {WARM_UP}")
    if not is_dense(value):
        raise InputError(
            f"the model's state {name!r} is not a dense tensor: make it one, or register it as a "
            "buffer with persistent=False if it is neither learnt nor drawn at random"
        )
    if value.is_complex() and value.requires_grad:
        raise InputError(
            f"the parameter {name!r} is complex, and only real numbers are sent: keep it as "
            "torch.view_as_real(...), and use torch.view_as_complex(...) in `forward`"
        )
