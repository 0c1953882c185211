"""A channel in memory, on which the real chaincode and `FabricLedger` run without Fabric.

It keeps the rules that the chaincode is written against: a transaction does not read its own
writes, a refused one writes nothing, and one whose reads have been overwritten is invalid. It
stands in for the gateway, the peers, the orderer and the shim, so it shows nothing about those.
"""

import asyncio
import secrets

from dppfl.chaincode_adapter.fabric.chaincode import Chaincode
from dppfl.chaincode_adapter.fabric.gateway import Endorsed, Event, FabricError
from dppfl.chaincode_adapter.fabric.ledger import FabricLedger
from dppfl.chaincode_adapter.fabric.shim import ChaincodeError
from dppfl.schemas.settings.fabric import FabricSettings

# As on the launcher's network.
ORGANISATIONS = {"org1": "Org1MSP", "org2": "Org2MSP", "auditor": "AuditorMSP"}
WRITERS = frozenset({"Org1MSP", "Org2MSP"})


class MemoryTransaction:
    def __init__(self, channel, organisation, arguments, transient):
        self.id = secrets.token_hex(32)
        self.organisation = organisation
        self.arguments = [argument.encode() for argument in arguments]
        self.transient = dict(transient or {})
        self.event = None
        self.reads, self.writes = {}, {}
        self._channel = channel

    def get(self, key):
        self.reads[key] = self._channel.versions.get(key)
        return self._channel.values.get(key) or None

    def put(self, key, value):
        self.writes[key] = value


class MemoryChannel:
    """`ledger`, `gateway` and `query` are those of `fabric_network.Network`."""

    def __init__(self):
        self.values = {}
        self.versions = {}  # For each key, the transaction that last wrote it.
        self.valid = []
        self.grown = asyncio.Event()

    def ledger(self, federation, party="org1"):
        unused = {"peer": "127.0.0.1:1", "tls_ca": "unused", "msp": "unused"}
        settings = FabricSettings(organisation=ORGANISATIONS[party], **unused)
        ledger = FabricLedger(settings, federation)
        ledger._gateway = self.gateway(party)
        return ledger

    def gateway(self, party="org1"):
        return MemoryGateway(self, ORGANISATIONS[party])

    def query(self, *arguments, hex=False):
        _, result = self.simulate(ORGANISATIONS["org1"], arguments)
        return result.hex() if hex else result.decode()

    def simulate(self, organisation, arguments, transient=None):
        transaction = MemoryTransaction(self, organisation, arguments, transient)
        try:
            return transaction, Chaincode(WRITERS)(transaction)
        except ChaincodeError as error:
            message = f"chaincode response {error.status}, {error}"
            raise FabricError(message, {organisation: error}) from None

    def commit(self, transaction):
        if any(self.versions.get(key) != seen for key, seen in transaction.reads.items()):
            raise FabricError("marked the transaction MVCC_READ_CONFLICT", may_be_a_race=True)
        self.values |= transaction.writes
        self.versions |= dict.fromkeys(transaction.writes, transaction.id)
        self.valid.append(transaction)
        self.grown.set()
        self.grown = asyncio.Event()


class MemoryGateway:
    def __init__(self, channel, organisation):
        self._channel, self._organisation = channel, organisation
        self._endorsed = {}

    async def close(self):
        pass

    async def evaluate(self, *arguments, transient=None):
        return self._channel.simulate(self._organisation, arguments, transient)[1]

    async def endorse(self, *arguments, transient):
        transaction, result = self._channel.simulate(self._organisation, arguments, transient)
        self._endorsed[transaction.id] = transaction
        return Endorsed(transaction.id, result, b"")

    async def commit(self, endorsed, wait_s=None):
        await asyncio.sleep(0)  # So that calls made at once are all endorsed first, and race.
        self._channel.commit(self._endorsed.pop(endorsed.transaction_id))

    async def events(self, after_transaction_id):
        valid = self._channel.valid
        position = [transaction.id for transaction in valid].index(after_transaction_id)
        while True:
            position += 1
            while position == len(valid):
                await self._channel.grown.wait()
            if event := valid[position].event:
                yield Event(*event, valid[position].id)
