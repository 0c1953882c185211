"""Sees every secret, job and effect, and checks what can be checked as it happens."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from dppfl.agents.base import (
    Agent,
    Done,
    Effect,
    Entropy,
    Input,
    Job,
    Note,
    Publish,
    Remember,
    Submit,
)
from dppfl.agents.jobs.proof_jobs import Link, Prove
from dppfl.agents.jobs.task_jobs import Train, Trained
from dppfl.agents.jobs.vector_jobs import MaskUpdate, SumMasks
from dppfl.agents.member import Member
from dppfl.agents.node.outbox import RACES
from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.vectors import Bytes, MemoryVectors
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.soak.invariants import names as invariants
from dppfl.soak.simulator.clock import Clock, demand
from dppfl.soak.simulator.network import Ledger
from dppfl.soak.simulator.parties import Parties
from dppfl.soak.simulator.shared import parse_once

# As the protocol's text gives a proof: its first number, its size, and what is added to it.
_PADDED_BYTES, _PAD_OFFSET = 14, 2**104


@dataclass
class RoundSecrets:
    """All that parties made in one round, whether or not it reached the bus, and who lied."""

    readies: list[Event[events.Ready]] = field(default_factory=list)
    updates: dict[bytes, Model] = field(default_factory=dict)  # By announcement.
    uploads: list[tuple[MaskUpdate, Bytes]] = field(default_factory=list)
    headers: list[Event[events.Upload]] = field(default_factory=list)
    mask_sums: list[SumMasks] = field(default_factory=list)
    announced_keys: dict[str, bytes] = field(default_factory=dict)
    proofs: list[Prove] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    published_keys: dict[str, bytes] = field(default_factory=dict)  # Clients' round keys.
    heard_of: set[str] = field(default_factory=set)  # All who signed anything.
    liars: set[str] = field(default_factory=set)
    is_spoilt: bool = False  # Someone lied about a vector,
    has_false_sum: bool = False  # and that was a member.
    # What the ledger has recorded so far.
    fixed_waves: set[int] = field(default_factory=set)
    barred: set[str] = field(default_factory=set)
    is_reordered: bool = False  # An order has changed who may be grouped with whom.


class Witness:
    def __init__(self, clock: Clock, parties: Parties, ledger: Ledger) -> None:
        self.rounds: defaultdict[int, RoundSecrets] = defaultdict(RoundSecrets)
        self.drawn: defaultdict[str, list[bytes]] = defaultdict(list)  # Each party's randomness.
        self.round_keys: dict[bytes, bytes] = {}  # Members' private keys, by public key.
        self.written: list[bytes] = []  # What members put on disk.
        self.notes: list[str] = []
        self.entries: list[Event[events.Entry]] = []
        self.seals: dict[int, State] = {}
        self.lies: set[bytes] = set()
        self._clock, self._parties, self._ledger = clock, parties, ledger
        self.authentic: set[bytes] = set()
        self._heard: defaultdict[str, dict[bytes, Event[Any]]] = defaultdict(dict)
        self._heard_before: defaultdict[str, dict[bytes, Event[Any]]] = defaultdict(dict)
        self._rested: dict[str, tuple[int, bytes]] = {}
        self._covers: dict[bytes, bytes] = {}
        self._pads: dict[int, bytes] = {}
        self._given: dict[bytes, tuple[int, int, str]] = {}

    def entropy_for(self, name: str) -> Entropy:
        def draw(size: int) -> bytes:
            secret = self._parties.entropy(size)
            self.drawn[name].append(secret)
            if name in self._ledger.chain.state.charter.members:
                key = X25519PrivateKey.from_private_bytes(secret)
                self.round_keys[key.public_key().public_bytes_raw()] = secret
            return secret

        return draw

    def signed(self, event: Event[Any]) -> None:
        self.authentic.add(event.raw)

    def lied(self, told: list[Event[Any]], *, spoils: bool = True) -> None:
        for event in told:
            self.signed(event)
            self.lies.add(event.raw)
            secrets = self.rounds[event.round]
            if spoils and isinstance(event.payload, events.Upload | events.MaskSum):
                secrets.is_spoilt = True
                secrets.has_false_sum |= isinstance(event.payload, events.MaskSum)
            elif spoils and isinstance(event.payload, events.Ready):
                secrets.readies.append(event)

    def started(self, name: str) -> None:
        self._heard_before[name] |= self._heard.pop(name, {})

    def stepped(self, agent: Agent, given: Input, effects: list[Effect]) -> None:
        if isinstance(given, Event):
            self._heard_event(agent, given)
        for effect in effects:
            self._acted(agent, given, effect)

    def sending(self, event: Event[Any], state: State, memory: bytes) -> None:
        """`memory` is what its sender has on disk as the event leaves."""
        payload, sender = event.payload, event.sender
        if event.round == state.round.number and isinstance(payload, events.MemberKey):
            problem = f"{sender} announces a key that a crash would lose"
            demand(self.round_keys[payload.round_key] in memory, invariants.ONE_ANSWER, problem)

    def _heard_event(self, agent: Agent, event: Event[Any]) -> None:
        """Only an authentic, current event from a fitting role may reach an agent, and once."""
        payload, heard = event.payload, self._heard[agent.name]
        repeatable = isinstance(payload, decisions.Order | events.Heartbeat)
        if event.raw not in self.authentic:
            flaw = "that its sender never signed"
        elif self._parties.roles[event.sender] not in payload.roles:
            flaw = "from the wrong role"
        elif event.round != agent.state.round.number and not isinstance(payload, decisions.Order):
            flaw = f"of round {event.round}"
        elif event.digest in heard:
            flaw = "for the second time"
        else:
            if not repeatable:
                heard[event.digest] = event
            return
        kind = type(payload).__name__
        demand(False, invariants.BAD_EVENTS, f"{agent.name} was given a {kind} {flaw}")

    def refused(self, decision: Event[Any], refusal: RefusedError) -> None:
        kind = type(decision.payload).__name__
        self._clock.tell("ledger", f"refuses {kind}: {refusal.reason.words}")
        excused = decision.raw in self.lies or isinstance(decision.payload, decisions.Order)
        # A decision that an order overtook names the wrong clients, and is made again.
        excused = excused or self.rounds[decision.round].is_reordered
        problem = f"the contract refused an honest {kind}: {refusal}"
        demand(excused or refusal.reason in RACES, invariants.PROGRESS, problem)

    def _acted(self, agent: Agent, given: Input, effect: Effect) -> None:
        if isinstance(effect, Publish):
            self.signed(effect.event)
            self._published(agent, given, effect.event)
        elif isinstance(effect, Submit):
            self.signed(effect.decision)
        elif isinstance(effect, Remember):
            self.written.append(effect.memory)
        elif isinstance(effect, Note):
            self.notes.append(repr(effect))
        elif isinstance(effect, MaskUpdate):
            self._masking(effect)
        elif isinstance(effect, Train):
            now = self._ledger.chain.state.round
            is_open = now.number > effect.state.round.number or now.stage is not Stage.OPENING
            demand(is_open, invariants.FREE_WAIT, f"{agent.name} trains before the round opens")

    def at_rest(self, agent: Agent, memory: bytes, wakes_at: float) -> None:
        """Its node has no command left to give."""
        demand(wakes_at <= agent.deadline, invariants.PROGRESS, "a node has lost a timer")
        if isinstance(agent, Member):
            self._check_erased(agent, memory)

    def has_read_everything(self, agent: Agent) -> None:
        """After a restart, it must have been given again what it knew of the open round."""
        state, heard = agent.state, self._heard[agent.name]
        for digest, event in self._heard_before.pop(agent.name, {}).items():
            counts = not state.roster.parties[event.sender].revoked
            if counts and event.round == state.round.number and digest not in heard:
                problem = f"{agent.name} missed a {type(event.payload).__name__} after a restart"
                demand(False, invariants.PROGRESS, problem)

    def _check_erased(self, member: Member, memory: bytes) -> None:
        if self._rested.get(member.name) == (seen := (member.state.round.number, memory)):
            return
        self._rested[member.name] = seen
        for round in range(max(1, seen[0] - 8), seen[0]):
            key = self.round_keys.get(self.rounds[round].announced_keys.get(member.name, b""))
            problem = f"{member.name} still has its key of round {round} on disk"
            demand(key is None or key not in memory, invariants.NO_SECRETS, problem)

    def computed(self, job: Job, result: Any, vectors: MemoryVectors) -> None:
        secrets = self.rounds[job.state.round.number]
        if isinstance(job, MaskUpdate):
            secrets.uploads.append((job, vectors.held[result]))
        elif isinstance(job, SumMasks):
            secrets.mask_sums.append(job)
        elif isinstance(job, Link):
            secrets.links.append(job)
        elif isinstance(job, Prove) and result:
            secrets.proofs.append(job)
            self._check_pads(job, result)

    def _check_pads(self, job: Prove, proof: tuple[bytes, ...]) -> None:
        """A proof's first value has a pad of each holder set on it, which serves once."""
        scope, state = job.state.proof_scope(job.client), job.state
        pads = [scope.pads(seed, 1)[0] for seed in job.seeds]
        value = int.from_bytes(proof[0][:_PADDED_BYTES]) - _PAD_OFFSET - sum(pads)
        hidden = len(pads) == len(state.committee.holder_sets) and abs(value) < 2**61 < min(pads)
        demand(hidden, invariants.ONLY_THE_SUM, f"{job.client}'s proof lacks a pad")
        for pad in pads:
            once = self._pads.setdefault(pad, scope.challenge) == scope.challenge
            demand(once, invariants.ONE_MASK, f"one of {job.client}'s pads covers two sketches")

    def _published(self, agent: Agent, given: Input, event: Event[Any]) -> None:
        payload, secrets = event.payload, self.rounds[event.round]
        secrets.heard_of.add(agent.name)
        if isinstance(payload, events.Nonce):
            problem = f"{agent.name} shows its nonce before the uploads are fixed"
            demand(event.wave in secrets.fixed_waves, invariants.PROOF_ORDER, problem)
        elif isinstance(payload, events.RoundKey):
            problem = f"{agent.name} publishes its round key, and is not barred"
            demand(agent.name in secrets.barred, invariants.PROOF_ORDER, problem)
            secrets.published_keys[agent.name] = payload.key
        elif isinstance(payload, events.Ready):
            assert isinstance(given, Done) and isinstance(given.result, Trained)
            secrets.readies.append(event)
            secrets.updates[parse_once(payload.announcement).digest] = given.result.local
        elif isinstance(payload, events.Upload):
            secrets.headers.append(event)
        elif isinstance(payload, events.Entry):
            self.entries.append(event)
        elif isinstance(payload, events.MemberKey):
            secrets.announced_keys[agent.name] = payload.round_key
        elif isinstance(payload, events.MaskSum):
            assert isinstance(given, Done) and isinstance(given.job, SumMasks)
            sealed = self.seals.get(event.round)
            recorded = sealed is not None and sealed.round.seal == payload.seal
            problem = f"{agent.name} answers a seal that is not on the ledger"
            demand(recorded, invariants.ONE_ANSWER, problem)
            assert sealed is not None
            whole = len(given.job.seeds) == len(sealed.pools[payload.pool])
            demand(whole, invariants.ONE_ANSWER, f"{agent.name} answers for another set")

    def _masking(self, job: MaskUpdate) -> None:
        client, now = job.client, job.state.round
        update = job.local.data.tobytes()
        for seed in job.added:
            once = self._covers.setdefault(seed, update) == update
            demand(once, invariants.ONE_MASK, f"one of {client}'s streams covers two updates")
        mates = len(job.state.group_of[client]) - 1
        streams = len(job.state.committee.holder_sets) + mates
        apart = len(set(job.subtracted) ^ set(job.added)) == streams
        demand(apart, invariants.ONE_MASK, f"{client} has not one stream for each set and mate")
        use = (now.number, now.wave, client)
        for seed in job.subtracted:
            fresh = self._given.setdefault(seed, use) == use
            demand(fresh, invariants.ONE_MASK, f"{client} gives the same share in two waves")
