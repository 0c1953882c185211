"""The audit must pass a run's log in any order across topics, and fail a changed one."""

import itertools
import random

from dppfl.agents.node.chunks import is_chunk
from dppfl.audit.replay.rounds import replay
from dppfl.audit.trust import Trust
from dppfl.audit.verdict import Outcome
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Entry
from dppfl.schemas.wire.topics import Topic
from dppfl.soak.invariants.names import AUDITABLE
from dppfl.soak.simulator.clock import demand
from dppfl.soak.simulator.host import World
from dppfl.soak.simulator.shared import parse_once

Records = list[tuple[Topic, bytes]]
_CARRIED = ("member_keys", "receipts", "uploads", "nonces", "mask_sums")


def check_audit(world: World) -> str:
    """Returns the change that was tried."""
    dice, chain, vectors = world.clock.dice, world.ledger.chain, world.broker.vectors
    records = _shuffled(world, dice)
    verdict = replay(records, vectors)
    problem = verdict.failure or verdict.missing or verdict.unfinished
    demand(verdict.outcome is Outcome.PASS, AUDITABLE, f"the audit does not pass: {problem}")
    whole = verdict.chain is not None and verdict.chain.head == chain.head
    recomputed = len(verdict.recomputed) == chain.state.standing.committed
    demand(whole and recomputed, AUDITABLE, "the audit leaves rounds out")

    height = dice.randrange(1, chain.height)
    entries = [event for event in world.witness.entries if event.payload.height >= height]
    change = dice.choice(("entry_changed", "named_event_changed", "tail_cut"))
    if change == "tail_cut":
        records = _cut(records, entries)
        due = {Outcome.INCOMPLETE}
        if world.ledger.chains[height - 1].state.standing.ending:  # It is the log of a shorter run.
            due.add(Outcome.PASS)
    else:
        targets = {event.raw for event in entries if event.payload.height == height}
        decision = parse_once(world.ledger.log.records[height]).payload
        carried = [raw for field in _CARRIED for raw in getattr(decision, field, ())]
        if evidence := set(getattr(decision, "evidence", ())):
            on_topic = (raw for topic, raw in records if topic is Topic.PROOF)
            signed = (raw for raw in on_topic if raw in world.witness.authentic)
            carried = [raw for raw in signed if parse_once(raw).digest in evidence]
        if change == "named_event_changed" and carried:
            targets = {dice.choice(carried)}
        bit = dice.randrange(8 * min(map(len, targets)))
        records = [(topic, flipped(raw, bit) if raw in targets else raw) for topic, raw in records]
        due = {Outcome.FAIL}
        # At a topic's end, a damaged record cannot be told from junk after a cut.
        if world.ledger.chains[height - 1].state.round.number >= chain.state.round.number - 1:
            due.add(Outcome.INCOMPLETE)
    trust = Trust()
    if dice.random() < 0.4:
        trust, due = Trust(checkpoint=entries[-1]), {Outcome.FAIL}
    outcome = replay(records, vectors, trust=trust).outcome
    problem = f"the verdict is {outcome} after this at entry {height}: {change.replace('_', ' ')}"
    demand(outcome in due, AUDITABLE, problem)
    return change


def flipped(raw: bytes, bit: int) -> bytes:
    return (int.from_bytes(raw) ^ 1 << bit).to_bytes(len(raw))


def _shuffled(world: World, dice: random.Random) -> Records:
    """All events, with each partition's in their own order."""
    logs = world.broker.partitions(world.broker.logs)
    unread = [iter(log.records) for log in logs]
    turns = [index for index, log in enumerate(logs) for _ in log.records]
    dice.shuffle(turns)
    records = ((logs[index].topic, next(unread[index])) for index in turns)
    return [(topic, record) for topic, record in records if not is_chunk(record)]


def _cut(records: Records, lost: list[Event[Entry]]) -> Records:
    raws = {event.raw for event in lost}
    ledger = (record for record in records if record[0] is Topic.LEDGER)
    kept = itertools.takewhile(lambda record: record[1] not in raws, ledger)
    return [*kept, *(record for record in records if record[0] is not Topic.LEDGER)]
