"""The sum of records' gradients, each cut down to a bound on its norm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# For each parameter a matrix, with one row for each record.
GradientRows = list[Tensor]

# A single pass over millions of values rounds so much that the norm comes out too small.
_BLOCK = 2**14


def as_rows(gradient: Tensor, records: int) -> Tensor:
    return gradient.detach().to_dense().reshape(records, -1).to(_wide(gradient))


def norms_of(rows: GradientRows) -> Tensor:
    pieces = []
    for matrix in rows:
        if whole := matrix.shape[1] // _BLOCK * _BLOCK:
            pieces.append(matrix[:, :whole].reshape(len(matrix), -1, _BLOCK).norm(dim=2))
        pieces.append(matrix[:, whole:].norm(dim=1, keepdim=True))
    norms: Tensor = torch.cat(pieces, dim=1).norm(dim=1)
    return norms


class ClippedSum:
    def __init__(self, parameters: Sequence[nn.Parameter], clip_norm: float) -> None:
        self._clip_norm = clip_norm
        self.totals = [each.new_zeros(each.numel(), dtype=_wide(each)) for each in parameters]
        self.not_finite = 0

    def add(self, rows: GradientRows) -> None:
        """A record whose gradient is not finite counts as nothing: failing would reveal it."""
        norms = norms_of(rows)
        scales = (self._clip_norm / norms).clamp(max=1)
        if not (finite := norms.isfinite()).all():
            rows, scales = self._without_overflow(rows, scales, finite)
        for total, matrix in zip(self.totals, rows, strict=True):
            total.addmv_(matrix.T, scales.to(total.dtype))

    def _without_overflow(
        self, rows: GradientRows, scales: Tensor, finite: Tensor
    ) -> tuple[GradientRows, Tensor]:
        """Finite values may be too large to square. Their direction still counts."""
        peaks = [matrix.abs().amax(dim=1) for matrix in rows if matrix.numel()]
        divisors = torch.stack(peaks).amax(dim=0).where(~finite, 1)
        rows = [(matrix / divisors[:, None]).to(matrix.dtype) for matrix in rows]
        scales = scales.where(finite, self._clip_norm / norms_of(rows))
        kept = divisors.isfinite()
        self.not_finite += int((~kept).sum())
        return [matrix[kept] for matrix in rows], scales[kept]


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
