"""What the node must do, and the simulator's random worlds seldom or never ask of it."""

import numpy as np
from soak_support import Drill

from dppfl.agents.base import Publish, Submit
from dppfl.agents.node import commands
from dppfl.agents.node.chunks import Assembler, chunk_record
from dppfl.agents.node.outbox import RECORDS_AT_ONCE, Outbox
from dppfl.protocol.secure_sum.vectors import read_whole, write_whole
from dppfl.schemas.limits import CHUNK_BYTES
from dppfl.schemas.wire.decisions import Commit, Open, Retime, Revoke
from dppfl.schemas.wire.events import NewModel, Upload
from dppfl.schemas.wire.reasons import DropReason
from dppfl.schemas.wire.topics import Record, Topic
from dppfl.soak.simulator.disk import CachedVectors

CHUNKS = 2 * RECORDS_AT_ONCE + 1


class Sender:
    """An outbox with a long vector in it, and a decision behind that."""

    def __init__(self):
        world, self.vectors = Drill().world, CachedVectors()
        self.state, signer = world.ledger.chain.state, world.parties.signers["committer"]
        self.data = np.random.default_rng(0).integers(256, size=CHUNKS * CHUNK_BYTES - 4, dtype="B")
        self.ref = write_whole(self.vectors.create(1, signer.name, len(self.data)), self.data)
        self.asked, self.closed = [], False
        self.outbox = Outbox(signer, self.vectors, lambda _: self.closed, self.asked.append)
        self.outbox.put(Publish(signer.sign(NewModel(self.ref), round=1, sent_ms=0)))
        self.outbox.put(Submit(world.parties.genesis))


def test_a_long_vector_leaves_a_batch_at_a_time_and_arrives_whole():
    sender, arrived = Sender(), CachedVectors()
    assembler, partition = Assembler(arrived, None), (Topic.COMMIT, 0)
    assembler.expect(sender.ref, partition)
    for size in (RECORDS_AT_ONCE, RECORDS_AT_ONCE, 2):
        [send], sender.asked[:] = sender.asked, []
        assert len(send.records) == size
        for record in send.records:
            assembler.take(Record(partition, 0, 0, record), sender.state)
        sender.outbox.delivered()
    assert np.array_equal(read_whole(arrived, sender.ref), sender.data)
    assert [type(command) for command in sender.asked] == [commands.SubmitDecision]


def test_the_rest_of_a_vector_is_not_sent_once_its_round_has_closed():
    sender = Sender()
    sender.closed = True
    sender.vectors.held.clear()
    sender.outbox.delivered()
    assert [type(command) for command in sender.asked] == [commands.Send, commands.SubmitDecision]


def test_an_order_that_waits_for_an_earlier_one_outlasts_a_round_and_a_restart():
    drill = Drill(rounds=3)
    world = drill.world

    def send(order):
        event = world.parties.signers["operator"].sign(order, round=0, sent_ms=0)
        world.witness.signed(event)
        world.broker.publish(Topic.OPERATOR, "operator", event.raw)

    drill.when(Open, lambda: send(Revoke(2, "client-0", alone=True)))
    drill.when(Commit, lambda: drill.restart("committer"), after=0.5)
    drill.when(Commit, lambda: send(Retime(1, world.scenario.deadlines)), after=0.6)
    drill.run()
    assert world.ledger.chain.state.roster.parties["client-0"].revoked


def test_a_chunk_that_its_owner_signed_and_is_wrong_condemns_the_upload():
    drill = Drill()
    signer = drill.world.parties.signers["client-0"]

    def spoil(send):
        payload = send.event.payload
        if not isinstance(payload, Upload) or send.event.round > 1:
            return send.records
        zeros = np.zeros(payload.vector.size, np.uint8)
        return [send.event.raw, chunk_record(signer, payload.vector, 0, zeros)]

    drill.clock.after(0, lambda: setattr(drill.hosts["client-0"], "lie", spoil))
    assert drill.records()[0].dropped["client-0"] is DropReason.BAD_UPLOAD
