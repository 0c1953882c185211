"""The committer's check of the coordinator's findings, which the contract sees only by digest."""

from typing import Any

from dppfl.agents.jobs.proof_jobs import CheckFindings
from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.decisions import Findings, Judge
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.phases import Stage


class SecondOpinion:
    """Holds one round's findings until their evidence has come, and the ledger is at their step."""

    def __init__(self) -> None:
        self._evidence: dict[bytes, Event[Any]] = {}
        self._waiting: list[tuple[Event[Findings], set[bytes]]] = []  # With what each still lacks.

    def take(self, event: Event[Any]) -> None:
        if isinstance(event.payload, Findings):
            self._waiting.append((event, set(event.payload.evidence).difference(self._evidence)))
            return
        self._evidence[event.digest] = event
        for _, lacking in self._waiting:
            lacking.discard(event.digest)

    def checks_due(self, state: State) -> list[CheckFindings]:
        checks, waiting, self._waiting = [], self._waiting, []
        for findings, lacking in waiting:
            stage = Stage.PROVING if isinstance(findings.payload, Judge) else Stage.TRACING
            if lacking or (stage, findings.wave) != (state.round.stage, state.round.wave):
                self._waiting.append((findings, lacking))
                continue
            evidence = tuple(self._evidence[digest] for digest in findings.payload.evidence)
            checks.append(CheckFindings(state, evidence, findings))
        return checks
