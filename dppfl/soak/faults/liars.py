"""Senders that misbehave: enrolled ones that lie, and an outsider who can write to the bus."""

from dataclasses import replace as changed
from typing import Any

import numpy as np
from msgspec.structs import replace

from dppfl.agents.node.chunks import chunk_record
from dppfl.agents.node.commands import Send
from dppfl.identity.authority import new_key
from dppfl.protocol.contract.state import State
from dppfl.protocol.secure_sum.vectors import VectorWriter, write_whole
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.envelope import Event, Signer
from dppfl.schemas.wire.reasons import DropReason, SkipReason
from dppfl.schemas.wire.topics import Topic
from dppfl.soak.invariants.audit_check import flipped
from dppfl.soak.simulator.host import Host, World
from dppfl.soak.simulator.shared import parse_once

Message = tuple[Event[Any], list[bytes]]  # An event, and the chunks that follow it.
Lies = dict[str, list[Message]]  # By name, what to send in an honest message's place.
FLOOD = 70


class Liar:
    """Stands between an honest agent and the bus, for one round, and holds the agent's key."""

    def __init__(self, world: World, host: Host) -> None:
        self._world, self._host, self._dice = world, host, world.clock.dice

    def __call__(self, honest: Send) -> list[bytes]:
        told = self._instead_of((honest.event, honest.records[1:]))
        return [record for event, chunks in told for record in (event.raw, *chunks)]

    def _instead_of(self, honest: Message) -> list[Message]:
        assert self._host.agent is not None
        self._event, state = honest[0], self._host.agent.state
        match honest[0].payload:
            case events.Ready() if self._dice.random() < 0.5:  # Or it would seldom get to upload.
                lies = self._about_escrow(honest)
            case events.Upload() | events.MaskSum():
                lies = self._about_a_vector(honest, state)
            case events.MemberKey():
                lies = {"second_key": self._both(honest, round_key=self._dice.randbytes(32))}
            case events.Receipts(acknowledged):
                accused = {self._dice.choice(state.clients): DropReason.BAD_ENVELOPE}
                lies = {
                    "false_complaint": [self._but(complaints=accused)],
                    "withheld_receipt": [self._but(acknowledged=acknowledged[1:])],
                }
            case decisions.Decision():
                lies = self._about_a_decision(honest, state)
            case _:
                return [honest]
        name = self._dice.choice(sorted(lies))
        self._world.conditions.struck[f"lie_{name}"] += 1
        self._world.clock.tell(self._host.name, f"lies: {name.replace('_', ' ')}")
        self._world.witness.lied([event for event, _ in lies[name] if event is not honest[0]])
        return lies[name]

    def _signed(self, payload: Any, later_ms: int = 0) -> Event[Any]:
        event = self._event
        return self._world.parties.signers[event.sender].sign(
            payload, round=event.round, wave=event.wave, sent_ms=event.sent_ms + later_ms
        )

    def _but(self, **changes: Any) -> Message:
        return self._signed(replace(self._event.payload, **changes)), []

    def _either_first(self, *messages: Message) -> list[Message]:
        return self._dice.sample(messages, len(messages))

    def _both(self, honest: Message, **changes: Any) -> list[Message]:
        return self._either_first(honest, self._but(**changes))

    def _about_escrow(self, honest: Message) -> Lies:
        ready = honest[0].payload
        victim = self._dice.choice(sorted(ready.envelopes))
        announced = parse_once(ready.announcement).payload
        other = self._signed(replace(announced, round_key=self._dice.randbytes(32)), 1)
        misled = self._signed(replace(announced, model=bytes(32)))
        copies = self._dice.choice((5, 5, 5, FLOOD))
        return {
            "bad_envelope": [self._but(envelopes=ready.envelopes | {victim: bytes(112)})],
            "false_commitment": [self._but(seed_hashes=ready.seed_hashes[::-1])],
            "wrong_model": [self._but(announcement=misled.raw)],
            "second_announcement": self._both(honest, announcement=other.raw),
            "flood": [
                self._but(announcement=self._signed(announced, n).raw) for n in range(copies)
            ],
        }

    def _about_a_vector(self, honest: Message, state: State) -> Lies:
        event, chunks = honest
        field, size = state.encoding.field, state.vector_bytes
        noise = np.frombuffer(self._dice.randbytes(size), field.word) % field.prime

        def chunks_of(vector: Any, words: Any) -> list[bytes]:
            signer = self._world.parties.signers[event.sender]
            return [chunk_record(signer, vector, 0, words.view(np.uint8))] if chunks else []

        def bringing(words: Any) -> Message:
            vector = write_whole(VectorWriter(event.round, event.sender, words.nbytes), words)
            return self._but(vector=vector)[0], chunks_of(vector, words)

        lies = {
            "false_vector": [bringing(noise)],
            "second_vector": self._either_first(honest, bringing(noise)),
            "vector_outside_field": [bringing(noise | field.prime)],
            "short_vector": [bringing(noise[1:])],
        }
        if chunks:
            resent = self._signed(event.payload, 1)
            lies["corrupt_vector"] = [(resent, chunks_of(event.payload.vector, noise))]
            lies["withheld_vector"] = [(resent, [])]
        return lies

    def _about_a_decision(self, honest: Message, state: State) -> Lies:
        """A second decision for the same step. The honest one goes too, so the round can end."""
        decision = honest[0].payload
        lies = {"second_decision": [honest, (self._signed(decision, 1), [])]}
        if not isinstance(decision, decisions.Open):
            skip: Message = self._signed(decisions.Skip(SkipReason.TOO_FEW_CLIENTS, {})), []
            late = isinstance(decision, decisions.Seal)
            lies["skip"] = [honest, skip] if late else self._either_first(honest, skip)
        if isinstance(decision, decisions.Group | decisions.Regroup):
            lies["false_groups"] = [self._but(groups=(sum(decision.groups, ()),)), honest]
        if isinstance(decision, decisions.Group):
            lies["missing_receipts"] = [self._but(receipts=decision.receipts[1:]), honest]
        if isinstance(decision, decisions.Seal) and decision.uploads:
            others = self._other_seals(decision, state)
            lies |= {name: [other, honest] for name, other in others.items()}
            if len(decision.groups[-1]) < state.quorum:  # It is refused, so any lie can follow.
                lies = {name: [others["seal_of_one_group"], *lie] for name, lie in lies.items()}
        return lies

    def _other_seals(self, seal: decisions.Seal, state: State) -> dict[str, Message]:
        uploads = {parse_once(raw).sender: raw for raw in seal.uploads}

        def sealing(groups: Any) -> Message:
            kept = {name for group in groups for name in group}
            gone = {name: DropReason.TOO_SLOW for name in state.group_of if name not in kept}
            signed = tuple(raw for name, raw in uploads.items() if name in kept)
            return self._but(groups=groups, uploads=signed, dropped=seal.dropped | gone)

        *rest, last = seal.groups
        return {
            "smaller_seal": sealing(tuple(rest)),
            "seal_of_one_group": sealing((last,)),
            "seal_of_broken_group": sealing((*rest, last[1:])),
            "seal_with_client_twice": self._but(
                groups=(*seal.groups, last), uploads=(*seal.uploads, seal.uploads[-1])
            ),
        }


class Outsider:
    """Follows an event on the bus with one that must change nothing."""

    def __init__(self, world: World) -> None:
        self._world, self._dice = world, world.clock.dice
        self._key = new_key(self._dice.randbytes)
        self._recent: list[tuple[Topic, bytes]] = []

    def see(self, topic: Topic, raw: bytes) -> None:
        world = self._world
        if not world.conditions.faults.forgery:
            return
        self._recent = [*self._recent[-200:], (topic, raw)]
        if world.clock.chance(world.conditions.faults.forgery):
            trick = self._dice.choice(
                ("replayed", "replayed", "bit_flipped", "cut_short", "misfiled", "forged",
                 "foreign", "wrong_role", "dead_heartbeat")
            )  # fmt: skip
            world.conditions.struck[f"event_{trick}"] += 1
            world.clock.after(world.conditions.hop(), self._send, trick, topic, raw)

    def _send(self, trick: str, topic: Topic, raw: bytes) -> None:
        world, dice, event = self._world, self._dice, parse_once(raw)
        signer = world.parties.signers[event.sender]

        def signed_by(author: Signer, payload: Any = event.payload) -> Event[Any]:
            sent_ms = event.sent_ms + 1
            return author.sign(payload, round=event.round, wave=event.wave, sent_ms=sent_ms)

        world.clock.tell("outsider", f"{trick.replace('_', ' ')}: {type(event.payload).__name__}")
        match trick:
            case "replayed":
                topic, raw = dice.choice(self._recent)
            case "bit_flipped":
                raw = flipped(raw, dice.randrange(8 * len(raw)))
            case "cut_short":
                raw = raw[: dice.randrange(len(raw))]
            case "misfiled":
                topic = dice.choice([other for other in world.broker.logs if other is not topic])
            case "forged":
                raw = signed_by(changed(signer, key=self._key)).raw
            case "foreign":
                raw = signed_by(changed(signer, federation=bytes(32))).raw
            case "wrong_role":
                author = "member-0" if event.sender.startswith("client") else "client-0"
                misplaced = signed_by(world.parties.signers[author])
                world.witness.lied([misplaced], spoils=False)
                raw = misplaced.raw
            case "dead_heartbeat":
                world.broker.beat(signed_by(changed(signer, key=self._key), events.Heartbeat()).raw)
                return
        world.broker.append(topic, str(dice.random()), raw)
