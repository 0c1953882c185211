"""What must hold once a soak of real processes has ended. Each check yields what is wrong."""

import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import structlog

from dppfl.identity.agent_folder import AgentFolder
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import RoundRecord
from dppfl.schemas.wire.primitives import Role
from dppfl.schemas.wire.reasons import CHEATED, DropReason
from dppfl.schemas.wire.rules import ServerStep
from dppfl.soak.processes.pool import DPPFL, Process
from dppfl.soak.processes.task import PARAMETERS
from dppfl.storage.model_file import load_weights

_MIB = 2**20
_GROWTH_ALLOWED_BYTES = 8 * _MIB  # With a tenth of what a process held; allocators wander.

log = structlog.get_logger()


class ExpectedModel:
    """The tally, worked out from who was counted, and from no vector."""

    def __init__(self, clients: int) -> None:
        self.commits = 0
        self._tally = np.zeros(clients)
        self._was_shortened = False

    def round_closed(self, state: State) -> None:
        if (record := state.record) and record.outcome == "committed":
            self.commits += 1
            self._was_shortened |= bool(record.fit and record.fit.shortened)
            for name in record.counted:
                self._tally[state.roster.parties[name].index] += 1 / len(record.counted)

    def problems(self, state: State, folders: Path) -> Iterator[str]:
        if self.commits != state.standing.committed:
            yield f"{self.commits} rounds closed with a commit, not {state.standing.committed}"
        models = {
            name: load_weights(AgentFolder(folders / name).run.model)["tally"]
            for name, party in state.roster.parties.items()
            if party.role in (Role.CLIENT, Role.COMMITTER)
        }
        # The changes are whole numbers, so no field rounds them.
        is_exact_mean = state.rules.server == ServerStep() and not self._was_shortened
        expected = np.resize(self._tally, PARAMETERS) if is_exact_mean else models["committer"]
        for name, model in models.items():
            if not np.allclose(model, expected, rtol=0, atol=1e-9 * (1 + self.commits)):
                yield f"{name}'s model is not the sum of the rounds' means"


class Fairness:
    """Every process of a soak is honest, so none may be blamed, and none singled out."""

    def __init__(self, clients: Iterable[str]) -> None:
        self._alike = [frozenset(clients)]  # Those whom every seal so far has treated alike.
        self._counted: set[str] = set()
        self._blamed: list[str] = []

    def round_closed(self, record: RoundRecord) -> None:
        if record.failure:
            self._blamed.append(f"round {record.number}'s seal failed: {record.failure.words}")
        for name, reason in record.dropped.items():
            if reason in CHEATED or reason is DropReason.UNCONFIRMED_FAILURE:
                self._blamed.append(f"round {record.number} blames {name}: {reason.words}")
        self._counted.update(counted := frozenset(record.counted))
        halves = (half for each in self._alike for half in (each & counted, each - counted))
        self._alike = [half for half in halves if half]

    def blame_problems(self) -> Iterator[str]:
        yield from self._blamed

    def crowd_problems(self, crowd: int) -> Iterator[str]:
        for clients in self._alike:
            if len(clients) < crowd and clients <= self._counted:
                yield f"the rounds' sums single out {', '.join(sorted(clients))}"


def memory_problems(agents: Iterable[Process]) -> Iterator[str]:
    unjudged = []
    for agent in agents:
        if (memory := agent.memory()) is None:
            unjudged.append(agent.name)
            continue
        rounds, early, late = memory
        change = f"{early / _MIB:.1f} to {late / _MIB:.1f} MiB"
        log.info("memory", process=agent.name, rounds=rounds, resident=change)
        if late - early > _GROWTH_ALLOWED_BYTES + early / 10:
            yield f"{agent.name} grew from {change} in {rounds} rounds"
    if unjudged:
        log.info("these never lived long enough for their memory to be judged", processes=unjudged)


def audit_problems(folder: Path) -> Iterator[str]:
    audit = subprocess.run([*DPPFL, "audit", str(folder)], capture_output=True, text=True)
    if audit.returncode:
        yield f"dppfl audit exited with {audit.returncode}:\n{audit.stdout}{audit.stderr}"
    else:
        log.info("audited", verdict=audit.stdout.partition("\n")[0])
