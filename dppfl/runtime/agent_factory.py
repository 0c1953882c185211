"""Building the agent that a certificate's role calls for."""

import os
from collections.abc import Mapping

from dppfl.agents.base import Agent
from dppfl.agents.client import Client
from dppfl.agents.committer import Committer
from dppfl.agents.coordinator import Coordinator
from dppfl.agents.member import Member
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.task import Task
from dppfl.schemas.wire.envelope import Signer
from dppfl.schemas.wire.primitives import Role
from dppfl.storage.private_folder import MemoryFile, PrivateFolder


def make_agent(
    signer: Signer,
    role: Role,
    chain: Chain,
    verifier: Verifier,
    *,
    private: PrivateFolder,
    task: Task | None = None,
    willingness: Mapping[str, int] | None = None,
) -> Agent:
    """Secrets come from the operating system."""
    if role is Role.COORDINATOR:
        return Coordinator(signer, chain, verifier)
    if role is Role.COMMITTER:
        return Committer(signer, chain, task)
    own_folder = private.of_agent(signer.name)
    if role is Role.MEMBER:
        return Member(signer, chain, verifier, os.urandom, MemoryFile(own_folder).read())
    assert role is Role.CLIENT and task is not None
    return Client(signer, chain, task, os.urandom, willingness, own_folder)
