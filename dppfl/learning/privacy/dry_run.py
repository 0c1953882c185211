"""The dry run before private training, which also chooses how records' gradients are computed.

The guarantee rests on that computation, not on these samples. They find models that would be safe
but would not learn what their authors meant, and state that cannot be undone. A refusal would
reveal a record that caused it, so one odd record among sound ones is not enough for one.
"""

import logging
import math
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.data import Dataset, default_collate

from dppfl.learning.privacy.checks import REFUSAL
from dppfl.learning.privacy.clipping import norms_of
from dppfl.learning.privacy.gradients import Method, Objective, RecordGradients, agree, describe
from dppfl.learning.privacy.outside_state import OutsideState
from dppfl.learning.privacy.rewind import discarding_changes
from dppfl.learning.privacy.vmap import stackable_groups
from dppfl.learning.torch.data.batches import count_examples
from dppfl.learning.torch.seeding import seeded
from dppfl.learning.torch.state.tensors import ModelState, to_numpy
from dppfl.learning.torch.training.objectives import forward
from dppfl.schemas.errors import InputError

TRIED_RECORDS = 12
MOST_FAILURES = 3
ROUNDING = 1e-5  # A gradient that should be zero may have this norm.

log = logging.getLogger(__name__)


class DryRun:
    """Tries a spread of a client's records, at the model's weights and at perturbed ones."""

    def __init__(self, state: ModelState, objective: Objective, data: Dataset[Any]) -> None:
        self._state, self._objective, self._data = state, objective, data
        self._outside = OutsideState(state, objective)
        count = count_examples(data)
        tried = min(count, TRIED_RECORDS)
        self._indices = [place * (count - 1) // max(1, tried - 1) for place in range(tried)]

    def run(self) -> tuple[Method, list[Any]]:
        """The method that suits the model, and the examples that it worked for."""
        state, objective = self._state, self._objective
        with seeded(0, state.device):
            method, examples = self._working_method()
            # In 16 bits, rounding would differ too much with the number of records at once.
            mappable = objective.step is None and all(p.element_size() > 2 for p in state.trainable)
            for perturbed in (False, True):
                with discarding_changes(state.model), self._outside.undone():
                    if perturbed:
                        _perturb(state.trainable)
                    self._require_no_carried_state(method, examples)
                    self._require_no_learning_in_forward(method, examples)
                    if objective.step is None and objective.batching.collate is None:
                        self._require_separate_outputs(examples)
                    mappable = mappable and self._maps_like_autograd(method, examples)
        return replace(method, side_by_side=mappable), examples

    def _working_method(self) -> tuple[Method, list[Any]]:
        objective, method = self._objective, Method()
        examples, errors = self._usable(method)
        if not examples and objective.step is None and objective.batching.collate is None:
            examples, others = self._usable(method := Method(twice=True))
            errors = others if examples else errors
        if not examples or len(errors) > MOST_FAILURES:
            raise InputError(
                f"{REFUSAL}: each record goes through it as a batch of one, and {len(errors)} of "
                f"{len(self._indices)} that were tried fail with {describe(errors[0])}. If the "
                "cause is squeeze(), name its axis, as in squeeze(-1)"
            ) from errors[0]
        return method, examples

    def _usable(self, method: Method) -> tuple[list[Any], list[Exception]]:
        """First come the examples that can show a change: their gradient is finite and not zero."""
        telling: list[Any] = []
        others: list[Any] = []
        errors = []
        with self._gradients(method) as gradients:
            for index in self._indices:
                try:
                    example = self._data[index]
                    norm = self._norm(gradients, example)
                    (telling if ROUNDING < norm < math.inf else others).append(example)
                except Exception as error:
                    errors.append(error)
        if others and not gradients.reached_model:
            raise InputError(
                f"{REFUSAL}: no gradient reaches it from a batch of one record. Compute the loss "
                "from its outputs, without detach(), and without comparing records"
            )
        if others and not telling:
            self._require_no_comparing(method, others)
            log.warning("each record tried alone has a gradient that is zero or not finite")
        return telling + others, errors

    def _norm(self, gradients: RecordGradients, *examples: Any) -> float:
        with self._outside.undone():
            return float(norms_of(gradients.of_examples(*examples)))

    def _require_no_comparing(self, method: Method, idle: list[Any]) -> None:
        """Records that teach nothing alone, but do together, would train on noise only."""
        together = 0.0
        with self._gradients(method) as gradients, suppress(Exception):
            together = self._norm(gradients, *idle)
        if 2 * ROUNDING * len(idle) < together < math.inf:
            raise InputError(
                f"{REFUSAL}: it learns only by comparing records, as with a contrastive or a Cox "
                "loss, and each record goes through it alone. Use a loss of one record"
            )

    def _require_no_learning_in_forward(self, method: Method, examples: list[Any]) -> None:
        """Such changes are undone. A mask or a clamp, the same for every record, loses nothing."""
        state, afters = self._state, []
        for example in examples[:4]:
            with (
                self._gradients(method) as gradients,
                suppress(Exception),
                seeded(0, state.device),
                gradients.passing(gradients.collated(example)),
            ):
                afters.append(self._digests())
        for name, before in self._digests().items():
            found = [after.get(name) for after in afters]
            if len(set(found)) > 2 or (
                name in state.buffers and len(found) - found.count(before) > 1
            ):
                kind = "buffer" if name in dict(state.model.named_buffers()) else "parameter"
                raise InputError(
                    f"{REFUSAL}: training changes its {kind} {name!r}, without noise. Set it "
                    "beforehand from public data, or let only the optimiser change it"
                )

    def _require_no_carried_state(self, method: Method, examples: list[Any]) -> None:
        with (
            self._outside.without_effect(method, examples[:2]),
            self._gradients(method) as gradients,
        ):
            for example in examples:
                with suppress(Exception):
                    gradients.of_examples(example)

    def _require_separate_outputs(self, examples: list[Any]) -> None:
        """Alone, a record would meet another function than it does among others in scoring."""
        pairs = list(zip(examples, reversed(examples), strict=True))[: min(3, len(examples) // 2)]
        if sum(self._mixes(*pair) for pair in pairs) > 1:
            raise InputError(
                f"{REFUSAL}: its output for one record depends on the others in the batch. "
                "Normalise each record by itself or by constants, and check `batch_first`"
            )

    def _mixes(self, example: Any, neighbour: Any) -> bool:
        """A recurrent layer that runs along the batch mixes in one direction only."""
        first = self._output([example, example])
        others = (self._output([example, neighbour]), self._output([neighbour, example]))
        return any(self._mostly_differ(first, second) for second in others)

    def _mostly_differ(self, first: Tensor | None, second: Tensor | None) -> bool:
        if first is None or second is None or first.shape != second.shape:
            return False
        rounding = torch.finfo(self._state.dtype or first.dtype).eps ** 0.5
        margin = rounding * float(first.abs().nan_to_num(0, 0, 0).max())
        same = torch.isclose(first, second, rtol=0, atol=margin, equal_nan=True)
        # The unchanged record's outputs are half of them, along whichever axis.
        return int(same.sum()) < same.numel() // 2

    def _output(self, examples: list[Any]) -> Tensor | None:
        state = self._state
        with discarding_changes(state.model), suppress(Exception), seeded(0, state.device):
            state.model.eval()
            batch = default_collate(examples)
            batch = self._objective.batching.placed(batch, state)
            leaves = pytree.tree_leaves(forward(state.model, batch)[0])
            return next(x for x in leaves if isinstance(x, Tensor) and x.numel() > 1).detach()
        return None

    def _maps_like_autograd(self, method: Method, examples: list[Any]) -> bool:
        with suppress(Exception):
            with self._gradients(method) as gradients:
                batches = [gradients.collated(example) for example in examples]
                # The tried records may all differ in length, so each is paired with itself too.
                groups = stackable_groups(batches)
                groups = [
                    (each * 2)[: min(gradients.at_once, max(2, len(each)))] for each in groups
                ]
                gradients.side_by_side(groups[0])
            with discarding_changes(self._state.model):
                self._state.model.eval()  # vmap and plain autograd draw dropout differently.
                with self._gradients(method) as gradients:
                    return all(self._same_both_ways(gradients, group) for group in groups)
        return False

    def _same_both_ways(self, gradients: RecordGradients, batches: list[Any]) -> bool:
        with seeded(0, self._state.device):
            rows = gradients.side_by_side(batches, "same")
        for place, batch in enumerate(batches):
            with seeded(0, self._state.device):
                alone = gradients.alone(pytree.tree_map(torch.clone, batch))
            if not agree(alone, [each[place : place + 1] for each in rows], self._state.dtype):
                return False
        return True

    def _digests(self) -> dict[str, int]:
        tensors = self._state.tensors().items()
        return {name: zlib.crc32(to_numpy(each, copy=False).tobytes()) for name, each in tensors}

    def _gradients(self, method: Method) -> RecordGradients:
        return RecordGradients(self._state, self._objective, method)


def _perturb(parameters: list[nn.Parameter]) -> None:
    """A layer of zeros hides what lies before it, until it has trained a little."""
    for parameter in parameters:
        size = 0.1 * float(parameter.detach().abs().float().mean()) or 0.05
        parameter.detach().add_(torch.randn_like(parameter), alpha=size)
