"""Whatever a client sends, the committer must get all that the coordinator takes."""

from collections import Counter

import numpy as np
from ledger_history import History
from msgspec.structs import replace
from soak_support import Drill

from dppfl.agents.node.allowance import CLIENT_EVENTS_PER_ROUND
from dppfl.agents.node.chunks import Assembler, chunk_record
from dppfl.agents.node.intake import Intake
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.wire.events import Proof
from dppfl.schemas.wire.topics import Record, Topic
from dppfl.storage.vector_folder import VectorFolder


def founded():
    history = History()
    history.next("genesis")
    return history, history._signers["client-0"]


def proofs(signer, round, count):
    return [signer.sign(Proof(()), round=round, sent_ms=n).raw for n in range(count)]


def test_a_flood_in_one_partition_takes_nothing_from_another():
    history, signer = founded()
    *flood, one_more = proofs(signer, 1, CLIENT_EVENTS_PER_ROUND + 1)
    door = Intake(history.chain, Verifier())
    assert all(door.screen(Topic.PROOF, raw, 0) for raw in flood)
    assert door.screen(Topic.PROOF, one_more, 0) is None
    assert door.screen(Topic.PROOF, one_more, 1)


def test_only_the_coordinators_node_is_strict():
    drill = Drill()
    drill.run()
    strict = [name for name, host in drill.hosts.items() if host.node.intake.allowance.is_strict]
    assert strict == ["coordinator"]


def test_events_too_early_for_the_coordinator_spend_their_rounds_allowance():
    history, signer = founded()
    door = Intake(history.chain, Verifier())
    door.allowance.is_strict = True
    early, in_time = proofs(signer, 3, 2)
    assert door.screen(Topic.PROOF, early) is None
    for step in ("open", "skip") * 2:
        door.follow(history.next(step))
    assert door.screen(Topic.PROOF, in_time) is None
    assert door.screen(Topic.PROOF, *proofs(history._signers["client-1"], 3, 1))
    for step in ("open", "skip"):
        door.follow(history.next(step))
    assert door.screen(Topic.PROOF, *proofs(signer, 4, 1))


def test_a_header_of_the_wrong_size_does_not_shadow_the_right_one(tmp_path):
    history, signer = founded()
    data, partition = np.arange(56, dtype=np.uint8), (Topic.UPLOAD, 0)
    vector = history.store("client-0", data)
    assembler = Assembler(VectorFolder(tmp_path), Counter())
    assembler.expect(replace(vector, size=112), partition)
    assembler.expect(vector, partition)
    record = Record(partition, 0, 1, chunk_record(signer, vector, 0, data))
    assert assembler.take(record, history.state) == vector


def test_the_coordinator_takes_no_proof_that_was_too_early_for_a_committer_one_entry_behind():
    history, signer = founded()
    coordinator, committer = Intake(history.chain, Verifier()), Intake(history.chain, Verifier())
    coordinator.allowance.is_strict = True
    opening = history.next("open")
    committer.follow(opening)
    coordinator.follow(opening)
    coordinator.follow(history.next("skip"))
    [early] = proofs(signer, 3, 1)
    assert committer.screen(Topic.PROOF, early) is None
    assert coordinator.screen(Topic.PROOF, early) is None
