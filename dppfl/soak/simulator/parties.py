"""A simulated federation's parties, their keys, and its genesis."""

import random
from datetime import UTC, datetime

from dppfl.identity.authority import Authority, new_key
from dppfl.protocol.secure_sum.vectors import MemoryVectors
from dppfl.runtime import founding
from dppfl.schemas.settings.scenario import Scenario
from dppfl.schemas.wire.envelope import Signer, parse
from dppfl.schemas.wire.primitives import OPERATOR, Role
from dppfl.soak.simulator.task import RandomTask

_FOUNDED = datetime(2026, 1, 1, tzinfo=UTC)
FOUNDED_MS = int(_FOUNDED.timestamp() * 1000)


class Parties:
    """Its keys follow from the seed, so they protect nothing outside the simulator."""

    def __init__(self, scenario: Scenario, seed: int, task: RandomTask) -> None:
        self.entropy = random.Random(f"secrets {seed}").randbytes
        self._authority = Authority.create(new_key(self.entropy), _FOUNDED)
        self.signers = {OPERATOR: self._authority.signer}
        self.roles = {OPERATOR: Role.OPERATOR}
        self.initial = MemoryVectors()
        parties = founding.standard_parties(scenario.clients, scenario.rules.members)
        genesis = founding.make_genesis(
            self._authority,
            [self.certify(name, role) for name, role in parties.items()],
            founding.StartingModel.of(task),
            self.initial,
            scenario,
            FOUNDED_MS,
        )
        self.genesis = parse(genesis)

    def certify(self, name: str, role: Role) -> bytes:
        key = new_key(self.entropy)
        self.signers[name] = Signer(self.signers[OPERATOR].federation, name, key)
        self.roles[name] = role
        return self._authority.issue(name, role, key.public_key(), _FOUNDED)
