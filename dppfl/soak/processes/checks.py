"""What must hold once a soak of real processes has ended. Each check yields what is wrong."""

import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import structlog

from dppfl.identity.agent_folder import AgentFolder
from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.primitives import Role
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

    def round_closed(self, state: State) -> None:
        if state.record and state.record.outcome == "committed":
            self.commits += 1
            for name in state.record.counted:
                self._tally[state.roster.parties[name].index] += 1 / len(state.record.counted)

    def problems(self, state: State, folders: Path) -> Iterator[str]:
        if self.commits != state.standing.committed:
            yield f"{self.commits} rounds closed with a commit, not {state.standing.committed}"
        models = {
            name: load_weights(AgentFolder(folders / name).run.model)["tally"]
            for name, party in state.roster.parties.items()
            if party.role in (Role.CLIENT, Role.COMMITTER)
        }
        is_exact_mean = state.rules.server == ServerStep() and state.rules.field == "standard"
        expected = np.resize(self._tally, PARAMETERS) if is_exact_mean else models["committer"]
        for name, model in models.items():
            if not np.allclose(model, expected, rtol=0, atol=1e-9 * (1 + self.commits)):
                yield f"{name}'s model is not the sum of the rounds' means"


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
