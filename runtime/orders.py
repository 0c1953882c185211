"""The operator's orders: checked against the ledger, signed, sent, and awaited."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from dppfl.bus.disk import DiskBus
from dppfl.bus.interface import Bus
from dppfl.bus.run_folder import RunFolder
from dppfl.bus.vector_folder import VectorFolder
from dppfl.protocol.chain import Chain
from dppfl.protocol.state import State
from dppfl.protocol.statements import Verifier
from dppfl.runtime import local_folder
from dppfl.runtime.agent_folder import AgentFolder, is_agent_folder
from dppfl.runtime.clock import unix_ms
from dppfl.runtime.courier import records_for
from dppfl.runtime.enrolment import authority_in
from dppfl.runtime.private import exclusive
from dppfl.runtime.reading import LedgerReader, remote_bus
from dppfl.schemas.decisions import Order
from dppfl.schemas.envelope import Signer
from dppfl.schemas.errors import InputError
from dppfl.schemas.primitives import OPERATOR
from dppfl.schemas.reasons import RefusedError
from dppfl.schemas.settings import parse_settings
from dppfl.schemas.topics import Topic

RECORDING_WAIT_S = 10.0
_POLL_S = 0.1


def operator_folder(path: Path) -> AgentFolder:
    """The folder that `dppfl init` made stands for the operator's folder within it."""
    return AgentFolder(path / OPERATOR if is_agent_folder(path / OPERATOR) else path)


def give_order(
    path: Path,
    draft: Callable[[State, int], Order],
    *,
    private: str | None = None,
    before_sending: Callable[[], None] = lambda: None,
) -> str:
    """Send the order that `draft` makes of the state and a number. Returns what became of it."""

    async def give() -> str:
        async with _desk(path, private) as (bus, genesis, signer):
            reader = LedgerReader(bus, Chain.begin(genesis))
            await reader.chain()
            chain = await reader.with_waiting_orders()
            number = chain.state.standing.orders + 1
            order = signer.sign(draft(chain.state, number), round=0, sent_ms=unix_ms())
            try:
                chain.extended(order.raw, Verifier())
            except RefusedError as refusal:
                raise InputError(f"the ledger would refuse this order: {refusal}") from None
            before_sending()
            records = records_for(signer, order, VectorFolder(path))
            await bus.publish(Topic.OPERATOR, OPERATOR, list(records))
            if RunFolder(path).settings.is_file():
                return f"Order {number} takes effect with `dppfl run --out {path}`."
            give_up = time.monotonic() + RECORDING_WAIT_S
            while (await reader.chain()).state.standing.orders < number:
                if time.monotonic() > give_up:
                    return (
                        f"Order {number} waits on the bus, and is recorded once the committer runs."
                    )
                await asyncio.sleep(_POLL_S)
            return f"Order {number} is on the ledger."

    return asyncio.run(give())


@contextlib.asynccontextmanager
async def _desk(path: Path, private: str | None) -> AsyncIterator[tuple[Bus, bytes, Signer]]:
    run = RunFolder(path)
    if not run.settings.is_file():
        folder = operator_folder(path)
        signer, settings = authority_in(folder).signer, folder.command_settings()
        with exclusive(folder.root):
            async with remote_bus(settings.bus, folder.federation, settings.broker) as bus:
                yield bus, folder.genesis, signer
        return
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(exclusive(path))
        saved = parse_settings(local_folder.saved_settings(run))
        federation = local_folder.reopen(RunFolder(path.resolve()), private)
        signer = federation.signers[OPERATOR]
        if saved.bus:
            bus = await stack.enter_async_context(
                remote_bus(saved.bus, signer.federation, saved.broker)
            )
        else:
            bus = DiskBus(run.log)
            stack.push_async_callback(bus.close)
            await bus.start()
        yield bus, federation.genesis, signer
