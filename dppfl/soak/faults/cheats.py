"""A client whose software is wrong: it follows the protocol, but with false results."""

import math
from dataclasses import replace as changed
from typing import Any

import numpy as np
from msgspec.structs import replace

from dppfl.agents.base import Job
from dppfl.agents.jobs.proof_jobs import Prove
from dppfl.agents.jobs.task_jobs import SatOut, Train, Trained
from dppfl.agents.jobs.vector_jobs import MaskUpdate
from dppfl.protocol.contract.entrants import update_of
from dppfl.protocol.secure_sum.proofs import MAX_BOUND, Proof
from dppfl.protocol.secure_sum.sums import ZERO_COORDINATES
from dppfl.protocol.secure_sum.vectors import write_whole
from dppfl.schemas.settings.scenario import CheatKind
from dppfl.schemas.wire.events import GREATEST_EXPONENT, LEAST_EXPONENT, Size
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import GIVEN_BY_A_CLIENT, DropReason
from dppfl.soak.simulator.host import WITHHELD, Host, World

TIMES_TOO_LONG = 3
_TIMES_THAT_PASS = 1.3  # A proof's limit is √(7/4) times the bound.
FORGED_REASONS = sorted(set(DropReason) - GIVEN_BY_A_CLIENT)


class Cheat:
    """Stands between a client and its jobs."""

    def __init__(self, world: World, host: Host, kind: CheatKind) -> None:
        self._world, self._host, self._dice, self._kind = world, host, world.clock.dice, kind

    def __call__(self, job: Job, honest: Any) -> Any:
        if isinstance(honest, Trained):
            assert isinstance(job, Train)
            result = self._trained(job, honest)
        elif isinstance(job, MaskUpdate):
            result = self._uploaded(job, honest)
        elif isinstance(job, Prove) and honest:
            result = self._proved(job, honest)
        else:
            return honest
        if result is not honest:
            self._world.conditions.struck[f"cheat_{self._kind}"] += 1
            self._world.clock.tell(self._host.name, f"cheats: {self._kind.replace('_', ' ')}")
            secrets = self._world.witness.rounds[job.state.round.number]
            secrets.liars.add(self._host.name)
            secrets.is_spoilt |= isinstance(job, MaskUpdate)
        return result

    def _trained(self, job: Train, honest: Trained) -> Any:
        match self._kind:
            case "no_announcement":
                return WITHHELD
            case "forged_reason":
                return SatOut(self._dice.choice(FORGED_REASONS), "it cheats")
            case "no_change":
                tiny = self._dice.choice((None, Size(2 * LEAST_EXPONENT, *[LEAST_EXPONENT] * 2)))
                sizes = (tiny,) * len(honest.sizes)
                return changed(honest, local=self._host.model(job.state), sizes=sizes)
            case "false_length" | "false_peak" | "false_step" if any(honest.sizes):
                return changed(honest, sizes=tuple(s and self._falsified(s) for s in honest.sizes))
        return honest

    def _falsified(self, size: Size) -> Size:
        if self._kind == "false_length":
            longer = (size.length + 1, size.length + 12, size.length + 60, 2 * GREATEST_EXPONENT)
            return replace(size, length=self._dice.choice(longer))
        extreme = self._dice.choice((LEAST_EXPONENT, GREATEST_EXPONENT))
        return replace(size, **{self._kind.removeprefix("false_"): extreme})

    def _uploaded(self, job: MaskUpdate, honest: VectorRef) -> Any:
        field, store = job.state.encoding.field, self._host.vectors
        words = store.held[honest].view(field.word).tolist()
        match self._kind:
            case "no_upload":
                return WITHHELD
            case "wrong_mask":
                errors = [self._dice.randrange(field.prime) for _ in words]
            case "wrong_zero_coordinate":
                errors = [0] * len(words)
                errors[-self._dice.randint(1, ZERO_COORDINATES)] = 1
            case "too_long" | "too_long_with_its_proof" | "just_too_long" | "far_too_long":
                errors = [new - old for old, new in zip(*self._lengthened(job), strict=True)]
            case _:
                return honest
        if not any(errors):
            return honest
        sent = [(word + error) % field.prime for word, error in zip(words, errors, strict=True)]
        return write_whole(
            store.create(honest.round, honest.owner, honest.size), np.array(sent, field.word)
        )

    def _lengthened(self, job: MaskUpdate | Prove) -> tuple[list[int], list[int]]:
        """The encoded update as it should be, and with its parameters too long."""
        state = job.state
        encode = update_of(state, job.client, job.local, self._host.model(state))
        values = [*map(int, encode(0, state.layout.parameters)), *[0] * ZERO_COORDINATES]
        count = state.layout.tensors[0].length
        length, bounds = math.hypot(*values[:count]), state.round.entrants[job.client].bounds
        if self._kind == "far_too_long":
            return values, [state.encoding.field.prime * 9 // 20] * count + values[count:]
        if self._kind == "just_too_long" and bounds and length:
            return values, [int(_TIMES_THAT_PASS * bounds[0]), *[0] * (count - 1), *values[count:]]
        times = TIMES_TOO_LONG * (bounds[0] / length if bounds and length else 1)
        return values, [round(times * value) for value in values[:count]] + values[count:]

    def _proved(self, job: Prove, honest: Proof) -> Any:
        match self._kind:
            case "no_proof":
                return WITHHELD
            case "malformed_proof":
                first, *rest = honest
                garbled = (first[1:], b"\xff" * len(first), bytes(len(first)))
                return self._dice.choice([(*rest,), *((part, *rest) for part in garbled)])
            case "too_long_with_its_proof" | "just_too_long":
                state, field = job.state, job.state.encoding.field
                true, sent = self._lengthened(job)
                words = np.array([value % field.prime for value in sent], field.word)
                sketched = state.sketch.of(lambda _: words)
                bounds = list(state.round.entrants[job.client].bounds)
                if self._kind != "just_too_long":
                    bounds[0] = min((TIMES_TOO_LONG + 1) * bounds[0], MAX_BOUND)
                proof = state.proof_scope(job.client).prove(field, sketched, bounds, job.seeds)
                return honest if sent == true else proof
        return honest
