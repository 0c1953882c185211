"""What only real Fabric can show: what enters its blocks, and how the audit reads them."""

import json
from contextlib import aclosing

import pytest
from blake3 import blake3
from fabric_network import wait_for_height
from ledger_history import History, sealed

from dppfl.chaincode_adapter.fabric.blocks import FabricHistory, add_block, read_history
from dppfl.chaincode_adapter.fabric.gateway import FabricError, Gateway
from dppfl.chaincode_adapter.fabric.ledger import FabricLedger
from dppfl.schemas.wire.reasons import RefusedError

pytest_plugins = ["fabric_fixtures"]
pytestmark = pytest.mark.fabric


@pytest.fixture
async def gateway(fabric):
    gateway = Gateway(fabric.settings())
    yield gateway
    await gateway.close()


async def block_bytes(gateway):
    async with aclosing(gateway.blocks()) as blocks:
        return [block.SerializeToString() async for block in blocks]


@pytest.mark.parametrize("aggregation", ["chain", "chain+store", "digests"])
async def test_uploads_enter_blocks_only_when_asked_for(fabric, gateway, aggregation):
    async with sealed(fabric, aggregation=aggregation) as (history, ledger):
        upload = history.vectors.held[history.state.round.uploads["client-2"]].tobytes()
        await history.record(ledger, "commit")
    stored = aggregation == "chain+store"
    assert any(upload in block for block in await block_bytes(gateway)) == stored
    asked = ("upload", history.federation.hex(), "1", "client-2", "0")
    if stored:
        assert fabric.query(*asked, hex=True) == upload.hex()
    else:
        with pytest.raises(FabricError, match="has no upload"):
            fabric.query(*asked, hex=True)
    record = json.loads(fabric.query("round", history.federation.hex(), "1"))
    assert record["aggregation"] == aggregation
    assert (await read_history(fabric.settings(), history.federation)).rounds[1].how == aggregation


async def test_a_transaction_that_lost_a_race_is_no_part_of_the_history(fabric, gateway):
    history = History()
    ledger = FabricLedger(fabric.settings(), history.federation)
    await history.record(ledger, "genesis")
    # Both are endorsed and both enter a block, but only the first is valid.
    winner, loser = history.signed(history.open()), history.signed(history.open())
    await wait_for_height(fabric, history.federation, 1)
    endorsed = [
        await gateway.endorse("record", history.federation.hex(), transient={"decision": decision})
        for decision in (winner, loser)
    ]
    await gateway.commit(endorsed[0])
    with pytest.raises(FabricError, match="MVCC_READ_CONFLICT"):
        await gateway.commit(endorsed[1])
    await ledger.close()

    found = await read_history(fabric.settings(), history.federation)
    assert [placed.digest for placed in found.decisions[1:]] == [blake3(winner).digest()]
    assert found.decisions[1].transaction_id == endorsed[0].transaction_id


@pytest.mark.parametrize("damage", ["content", "header", "gap"])
async def test_altered_blocks_are_noticed(gateway, damage):
    blocks = [block async for block in gateway.blocks()]
    if damage == "content":
        blocks[1].data.data[0] += b"\0"
    elif damage == "header":
        blocks[2].header.previous_hash = bytes(32)
    else:
        del blocks[1]
    history = FabricHistory()
    with pytest.raises(RefusedError, match="broken_chain"):
        for block in blocks:
            add_block(history, block, "dppfl", bytes(32))
