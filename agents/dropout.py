"""Injected dropouts: an agent that vanishes at a seeded point, and tells nobody."""

from collections.abc import Callable
from typing import Any

from blake3 import blake3

from dppfl.agents.base import Agent, Effect, Input, Intercept, Job, Publish
from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.envelope import pack
from dppfl.schemas.wire.events import Ready, Receipts, Upload
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import Role

# Given the state and an effect: has the agent vanished by the time of it?
Exit = Callable[[State, Effect], bool]


def _from_stage(stage: Stage) -> Exit:
    stages = list(Stage)
    return lambda state, _: stages.index(state.round.stage) >= stages.index(stage)


def _on_sending(kind: type[Any]) -> Exit:
    return lambda _, effect: isinstance(effect, Publish) and isinstance(effect.event.payload, kind)


def _after_sending(kind: type[Any]) -> Exit:
    sent = False

    def has_left(state: State, effect: Effect) -> bool:
        nonlocal sent
        before, sent = sent, sent or _on_sending(kind)(state, effect)
        return before

    return has_left


_CLIENT_EXITS: tuple[Callable[[], Exit], ...] = (
    lambda: _from_stage(Stage.READY),
    lambda: _after_sending(Ready),
    lambda: _on_sending(Upload),
    lambda: _after_sending(Upload),
)
_MEMBER_EXITS: tuple[Callable[[], Exit], ...] = (
    lambda: _on_sending(Receipts),
    lambda: _from_stage(Stage.UPLOAD),
    lambda: _from_stage(Stage.SEALED),
)


def injected_dropouts(of_clients: float, of_members: float) -> Intercept | None:
    chances = {Role.CLIENT: of_clients, Role.MEMBER: of_members}
    dropouts: dict[str, Dropout] = {}

    def intercept(agent: Agent, given: Input, effects: list[Effect]) -> list[Effect]:
        if agent.name not in dropouts:
            role = agent.state.roster.parties[agent.name].role
            dropouts[agent.name] = Dropout(agent.name, chances.get(role, 0))
        return dropouts[agent.name].filter(agent.state, effects)

    return intercept if of_clients or of_members else None


class Dropout:
    """Filters one agent's effects. It comes back for the next round."""

    def __init__(self, name: str, probability: float) -> None:
        self._name, self._probability = name, probability
        self._round = 0
        self._exit: Exit | None = None
        self._gone = False

    def filter(self, state: State, effects: list[Effect]) -> list[Effect]:
        if state.round.number != self._round:
            self._round, self._exit, self._gone = state.round.number, self._plan(state), False
        kept = []
        for effect in effects:
            self._gone = self._gone or (self._exit is not None and self._exit(state, effect))
            if not self._gone or not isinstance(effect, Publish | Job):
                kept.append(effect)
        return kept

    def _plan(self, state: State) -> Exit | None:
        members = state.charter.members
        if self._name in members:
            # With more gone than the committee can spare, a seal would wait for ever.
            leaving = [name for name in members if _draw(state, name, "leaves") < self._probability]
            leaving.sort(key=lambda name: _draw(state, name, "leaves"))
            leaves = self._name in leaving[: len(members) - state.rules.threshold]
        else:
            leaves = _draw(state, self._name, "leaves") < self._probability
        exits = _MEMBER_EXITS if self._name in members else _CLIENT_EXITS
        return exits[int(_draw(state, self._name, "where") * len(exits))]() if leaves else None


def _draw(state: State, name: str, purpose: str) -> float:
    material = pack(("dppfl dropout", state.rules.seed, state.round.number, name, purpose))
    return int.from_bytes(blake3(material).digest(6)) / 2**48
