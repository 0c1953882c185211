"""What kind of labels a data set has. One batch cannot tell, so all of it is read."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class Labels:
    binary: bool = False  # Every value is 0 or 1.
    signs: bool = False  # Every value is -1 or 1.
    class_axis: int | None = None  # Along which one-hot or soft labels add up to 1.
    wide: bool = False  # An example has several values.
    logits_last: bool = False  # The model's outputs are (batch, position, class).

    @classmethod
    def of(cls, batches: Iterable[object]) -> "Labels":
        binary, signs, wide, axes = True, True, False, [-1, 1]
        for targets in batches:
            if not isinstance(targets, Tensor):
                return cls()
            wide = targets.shape[1:].numel() > 1
            binary = binary and are_binary(targets)
            signs = signs and bool((targets.float().abs() == 1).all())
            axes = [axis for axis in axes if wide and _add_up_to_one(targets, axis)]
            if not (binary or signs or axes):
                break
        return cls(binary, signs, axes[0] if axes else None, wide)

    def beside(self, common: "Labels") -> "Labels":
        """A part of a multi-label data set may look one-hot, and a part of counts like 0 or 1."""
        if common.wide != self.wide or common.class_axis is not None:
            return self
        if common.binary:
            return replace(self, class_axis=None) if self.binary else self
        return replace(self, binary=False, signs=self.signs and common.signs)


def are_binary(targets: Tensor) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


def are_whole(targets: Tensor) -> bool:
    return not targets.is_floating_point() or targets.equal(targets.round())


def _add_up_to_one(targets: Tensor, axis: int) -> bool:
    error = (targets.float().sum(axis) - 1).abs()
    return targets.shape[axis] > 1 and bool((error < 0.011).all() and (targets >= 0).all())
