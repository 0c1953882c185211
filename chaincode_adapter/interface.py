"""What every ledger offers: it runs the contract on decisions, and keeps those it accepts."""

from collections.abc import AsyncGenerator
from typing import Protocol

from dppfl.protocol.secure_sum.vectors import VectorSource


class LedgerUnavailableError(Exception):
    """The ledger did not answer, so the outcome is unknown. Submitting again is safe."""


class Ledger(Protocol):
    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def submit(self, decision: bytes, vectors: VectorSource) -> int:
        """Record a signed decision and return its height. The genesis has height 0.

        A decision that is already recorded returns its old height. One that the contract refuses
        raises `RefusedError`. `vectors` holds every vector that the decision rests on.
        """

    async def height(self) -> int:
        """How many decisions are recorded."""

    def decisions(self, start: int) -> AsyncGenerator[bytes, None]:
        """Follow the recorded decisions for ever, from the one at height `start`."""
