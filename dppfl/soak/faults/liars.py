"""Enrolled parties that sign what they should not."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from dppfl.agents.node.chunks import chunk_record
from dppfl.agents.node.commands import Send
from dppfl.protocol.contract.state import State
from dppfl.protocol.secure_sum.vectors import VectorWriter, write_whole
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.reasons import DropReason, SkipReason
from dppfl.soak.faults.cheats import FORGED_REASONS
from dppfl.soak.faults.false_decisions import false_decisions
from dppfl.soak.simulator.host import Host, World
from dppfl.soak.simulator.shared import parse_once

Message = tuple[Event[Any], list[bytes]]  # An event, and the chunks that follow it.
Lies = dict[str, list[Message]]  # By name, what to send in an honest message's place.
FLOOD = 70
_CANDOUR = 0.4  # A party that lied at every step would seldom get to the later ones.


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
        payload = honest[0].payload
        is_late = isinstance(payload, events.RoundKey | events.MaskSum | decisions.Seal)
        # A cheat has its own plan, up to the point where it is found out.
        if (self._host.cheat and not is_late) or self._dice.random() < _CANDOUR / (1 + is_late):
            return [honest]
        match payload:
            case events.Ready():
                lies = self._about_escrow(honest)
            case events.Upload() | events.MaskSum():
                lies = self._about_a_vector(honest, state)
            case events.MemberKey():
                lies = {"second_key": self._both(honest, round_key=self._dice.randbytes(32))}
            case events.Receipts(acknowledged):
                client = self._dice.choice(state.clients or [self._host.name])
                named = self._but(complaints={client: DropReason.BAD_PROOF})
                lies = {
                    "false_complaint": [self._but(complaints={client: DropReason.BAD_ENVELOPE})],
                    "complaint_of_cheating": [named, honest],
                    "withheld_receipt": [self._but(acknowledged=acknowledged[1:])],
                }
            case decisions.Decision() if honest[0].round == state.round.number:
                lies = self._about_a_decision(honest, state)
            case _:
                lies = self._about_proofs(honest)
        if not lies:
            return [honest]
        name = self._dice.choice(sorted(lies))
        self._world.conditions.struck[f"lie_{name}"] += 1
        self._world.clock.tell(self._host.name, f"lies: {name.replace('_', ' ')}")
        self._world.witness.lied([event for event, _ in lies[name] if event is not honest[0]])
        self._world.witness.rounds[self._event.round].liars.add(self._host.name)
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
            "forged_reason": [
                (self._signed(events.Decline(self._dice.choice(FORGED_REASONS))), []),
                honest,
            ],
            "flood": [
                self._but(announcement=self._signed(announced, n).raw) for n in range(copies)
            ],
        }

    def _about_a_vector(self, honest: Message, state: State) -> Lies:
        event, chunks = honest
        field, size = state.encoding.field, event.payload.vector.size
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

    def _about_proofs(self, honest: Message) -> Lies:
        match honest[0].payload:
            case events.Nonce():
                wrong = self._but(value=self._dice.randbytes(32))
                return {"wrong_nonce": [wrong], "second_nonce": [wrong, honest]}
            case events.Proof(parts):
                other = tuple(map(self._garbled, parts))
                return {"second_proof": self._both(honest, parts=other)}
            case events.RoundKey():
                wrong = self._but(key=self._dice.randbytes(32))
                return {"wrong_round_key": [wrong], "withheld_round_key": []}
            case events.Vouchers(given) if given:
                (digest, vouchers), *rest = self._dice.sample(given, len(given))
                false = (digest, tuple(map(self._garbled, vouchers)))
                return {
                    "false_voucher": [self._but(given=(false, *rest))],
                    "missing_voucher": [self._but(given=((digest, ()), *rest))],
                    "withheld_vouchers": [],
                }
            case events.Links(links=links):
                return {
                    "false_link": [self._but(links=tuple(map(self._garbled, links)))],
                    "missing_link": [self._but(links=links[:-1])],
                    "second_link": self._both(honest, links=tuple(map(self._garbled, links))),
                }
        return {}

    def _garbled(self, data: bytes) -> bytes:
        """Never the same twice, since liars do not collude."""
        return data[:8] + self._dice.randbytes(3) + data[11:]

    def _about_a_decision(self, honest: Message, state: State) -> Lies:
        """A second decision for the same step. The honest one goes too, so the round can end."""
        event, decision = honest[0], honest[0].payload
        lies = {"second_decision": [honest, (self._signed(decision, 1), [])]}
        if not isinstance(decision, decisions.Open):
            skip: Message = self._signed(decisions.Skip(SkipReason.TOO_FEW_CLIENTS, {})), []
            late = isinstance(decision, decisions.Seal)
            lies["skip"] = [honest, skip] if late else self._either_first(honest, skip)
        sent = self._world.witness.rounds[event.round].headers
        headers = {upload.sender: upload.raw for upload in sent if upload.wave == event.wave}
        for name, false in false_decisions(decision, state, headers, self._dice).items():
            lies[name] = [(self._signed(false, 2), []), honest]
        if "seal_of_one_group" in lies and len(decision.groups[-1]) < state.quorum:
            refused = lies["seal_of_one_group"][0]  # So any lie can follow it.
            lies = {name: [refused, *lie] for name, lie in lies.items()}
        return lies
