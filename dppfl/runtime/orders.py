"""The operator's orders: checked against the ledger, signed, sent, and awaited."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from dppfl.agents.node.chunks import records_for
from dppfl.bus.interface import Bus
from dppfl.identity.agent_folder import authority_in, operator_folder
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.runtime.clock import unix_ms
from dppfl.runtime.connect import remote_bus
from dppfl.runtime.local import folder as local_folder
from dppfl.runtime.reading import LedgerReader, load_bookmark
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.reading import parse_settings
from dppfl.schemas.wire.decisions import Order
from dppfl.schemas.wire.envelope import Event, Signer
from dppfl.schemas.wire.primitives import OPERATOR
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.files import exclusive, make_private_folder
from dppfl.storage.run_folder import RunFolder
from dppfl.storage.vector_folder import VectorFolder

RECORDING_WAIT_S = 10.0
_POLL_S = 0.1


def give_order(
    path: Path,
    draft: Callable[[State, int], Order | None],
    *,
    private: str | None = None,
    before_sending: Callable[[], None] = lambda: None,
) -> str:
    """Send the order that `draft` makes of the state and a number. Returns what became of it."""

    async def give() -> str:
        async with _open_as_operator(path, private) as (bus, reader, signer):
            for attempt in itertools.count():
                await reader.chain()
                chain = await reader.with_waiting_orders()
                number = chain.state.standing.orders + 1
                if (drafted := draft(chain.state, number)) is None:
                    return "Nothing was ordered."
                order = signer.sign(drafted, round=0, sent_ms=unix_ms())
                if refusal := _refusal(chain, order):
                    raise InputError(f"the ledger would refuse this order: {refusal}")
                if attempt == 0:
                    before_sending()
                records = records_for(signer, order, VectorFolder(path))
                await bus.publish(Topic.OPERATOR, OPERATOR, list(records))
                if RunFolder(path).settings.is_file():
                    return f"Order {number} takes effect with `dppfl run --out {path}`."
                if fate := await _fate(reader, order):
                    break
            return f"Order {number} {fate}."

    try:
        return asyncio.run(give())
    except OSError as error:
        raise RunError(f"cannot give the order: {error}") from None


def _refusal(chain: Chain, order: Event[Order]) -> RefusedError | None:
    try:
        chain.extended(order.raw, Verifier())
    except RefusedError as refusal:
        return refusal
    return None


async def _fate(reader: LedgerReader, order: Event[Order]) -> str | None:
    """None if the rounds have overtaken the order, so that it must be drafted again."""
    give_up, number = time.monotonic() + RECORDING_WAIT_S, order.payload.sequence
    while (recorded := (chain := await reader.chain()).state.standing.orders) < number:
        if recorded == number - 1 and _refusal(chain, order):
            return None
        if time.monotonic() > give_up:
            return "waits on the bus, and is recorded once the committer runs"
        await asyncio.sleep(_POLL_S)
    return "is on the ledger"


@contextlib.asynccontextmanager
async def _open_as_operator(
    path: Path, private: str | None
) -> AsyncIterator[tuple[Bus, LedgerReader, Signer]]:
    if (run := RunFolder(path)).settings.is_file():
        with exclusive(path):
            saved = parse_settings(local_folder.saved_settings(run))
            federation = local_folder.reopen(RunFolder(path.resolve()), private)
            async with federation.open_bus(saved) as bus:
                reader = LedgerReader(bus, Chain.begin(federation.genesis))
                yield bus, reader, federation.signers[OPERATOR]
        return
    if private is not None:
        raise InputError(f"--private is for the folder of a `dppfl run`, and {path} is none")
    folder = operator_folder(path)
    signer, settings = authority_in(folder).signer, folder.command_settings()
    with exclusive(folder.root):
        async with remote_bus(settings.bus, folder.federation, settings.broker) as bus:
            make_private_folder(folder.private.root)
            bookmark = load_bookmark(folder.private.bookmark, folder.genesis)
            reader = LedgerReader(bus, bookmark.chain, bookmark.positions)
            folder.private.bookmark.write_bytes(bookmark.at(await reader.chain()))
            yield bus, reader, signer
