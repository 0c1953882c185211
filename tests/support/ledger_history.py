"""Signs a federation's decisions step by step, with no agents, for tests of ledgers.

A ledger cannot tell masked uploads from random field elements, so that is what these are.
"""

import os
from contextlib import asynccontextmanager

import numpy as np
from msgspec.structs import replace

from dppfl.identity.authority import Authority, new_key
from dppfl.protocol.contract import closing_rules, round_rules
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.secure_sum.vectors import MemoryVectors, write_whole
from dppfl.runtime.founding import standard_parties
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.envelope import Signer
from dppfl.schemas.wire.primitives import OPERATOR, Role, TensorSpec
from dppfl.schemas.wire.reasons import DropReason, SkipReason
from dppfl.schemas.wire.rules import Deadlines, Rules

STEPS = ("open", "group", "seal", "commit")


class History:
    """Each step's method returns a payload; `signed` signs it, and `accept` moves on."""

    def __init__(self, clients=4, parameters=10, **rules):
        roles = standard_parties(clients, members=3)
        self.clients = [name for name, role in roles.items() if role is Role.CLIENT]
        self.members = [name for name, role in roles.items() if role is Role.MEMBER]
        self._authority = authority = Authority.create(new_key())
        keys = {name: new_key() for name in roles}
        self._issued = [
            authority.issue(name, roles[name], keys[name].public_key()) for name in keys
        ]
        self.federation = authority.signer.federation
        self._signers = {name: Signer(self.federation, name, keys[name]) for name in keys}
        self._signers[OPERATOR] = authority.signer
        self._parameters, self._rules = parameters, Rules(**{"field": "standard"} | rules)
        self._random = np.random.default_rng(list(self.federation))
        self.vectors = MemoryVectors()
        self.chain = None
        self.accepted = []

    @property
    def state(self):
        return self.chain.state

    def signed(self, payload, by=None, sent_ms=0):
        signer = self._signers[by or payload.roles[0]]
        return signer.sign(payload, round=self._round, sent_ms=sent_ms).raw

    def accept(self, decision):
        self.chain = (
            self.chain.extended(decision, Verifier()) if self.chain else Chain.begin(decision)
        )
        self.accepted.append(decision)
        return decision

    def next(self, step):
        return self.accept(self.signed(getattr(self, step)()))

    async def record(self, ledger, *steps):
        return [await ledger.submit(self.next(step), self.vectors) for step in steps]

    def genesis(self):
        return decisions.Genesis(
            authority=self._authority.certificate,
            certificates=tuple(self._issued),
            cohorts=(),
            rules=self._rules,
            rounds=1000,
            deadlines=Deadlines(),
            tensors=(TensorSpec("w", "float64", (self._parameters,)),),
            model=self.store("committer", np.zeros(self._parameters)),
            frozen=None,
            metadata="",
        )

    def open(self):
        keys = [self.signed(events.MemberKey(os.urandom(32)), name) for name in self.members]
        return decisions.Open(self.state.model_digest, tuple(keys))

    def group(self):
        announced = [
            self._signers[name].sign(self._announcement(), round=self._round, sent_ms=0)
            for name in self.clients
        ]
        receipts = events.Receipts(tuple(event.digest for event in announced), {})
        return decisions.Group(
            members=tuple(self.members),
            announcements=tuple(event.raw for event in announced),
            receipts=tuple(self.signed(receipts, name) for name in self.members),
            groups=round_rules.groups_for(self.state, {name: {} for name in self.clients}),
            dropped={},
        )

    def skip(self):
        return decisions.Skip(SkipReason.TOO_FEW_CLIENTS, {})

    def seal(self):
        uploads = [
            self.signed(events.Upload(entrant.announcement, self._noise(name)), name)
            for name, entrant in self.state.round.entrants.items()
        ]
        return decisions.Seal(uploads=tuple(uploads), dropped={}, groups=self.state.round.waves[0])

    def commit(self, wrong_at=None):
        """With `wrong_at`, the claimed sum is off by one in that coordinate."""
        state, prime = self.state, self.state.encoding.field.prime
        publishers = [holders[0] for holders in state.committee.holder_sets]
        said = [
            events.MaskSum(state.round.seal, 0, index, self._noise(name), published=True)
            for index, name in enumerate(publishers)
        ]
        total = np.zeros(state.vector_bytes // 8, np.uint64)
        for upload in state.round.uploads.values():
            total = (total + self.vectors.held[upload].view(np.uint64)) % prime
        for mask_sum in said:
            total = (total + (prime - self.vectors.held[mask_sum.vector].view(np.uint64))) % prime
        if wrong_at is not None:
            total[wrong_at] ^= 1
        return decisions.Commit(
            seal=state.round.seal,
            mask_sums=tuple(map(self.signed, said, publishers)),
            sums=(self.store("committer", total),),
            gate=None,
            model=self.store("committer", self._random.random(self._parameters)),
            moments=None,
            reputations=closing_rules.new_reputations(state),
            score=None,
            test_score=None,
        )

    def store(self, owner, values):
        return write_whole(self.vectors.create(self._round, owner, values.nbytes), values)

    @property
    def _round(self):
        return self.state.round.number if self.chain else 0

    def _announcement(self):
        accuracy = float(self._random.random())
        model = self.state.model_digest
        return events.Announcement(model, os.urandom(32), os.urandom(32), accuracy, {}, 1)

    def _noise(self, owner):
        prime, length = self.state.encoding.field.prime, self.state.vector_bytes // 8
        return self.store(owner, self._random.integers(prime, size=length, dtype=np.uint64))


class CrowdHistory(History):
    """With the crowd rule, but no lengths or proofs, so that uploads may still be noise."""

    def __init__(self, clients=9, crowd=3, **options):
        super().__init__(clients, crowd=crowd, **options)

    def genesis(self):
        return replace(super().genesis(), cohorts=(tuple(self.clients),))

    def seal_of(self, groups, absent):
        """A seal of these groups, lawful or not, in a wave that `absent` has left."""
        entrants = self.state.round.entrants
        uploads = [
            self.signed(events.Upload(entrants[name].announcement, self._noise(name)), name)
            for group in groups
            for name in group
        ]
        dropped = {absent: DropReason.LEFT_BEFORE_UPLOAD}
        return decisions.Seal(uploads=tuple(uploads), dropped=dropped, groups=tuple(groups))


def states_after(signed):
    """The ledger's state after each of a federation's decisions."""
    chain = None
    for decision in signed:
        chain = chain.extended(decision, Verifier()) if chain else Chain.begin(decision)
        yield chain.state


@asynccontextmanager
async def ledger_on(channel, federation):
    ledger = channel.ledger(federation)
    try:
        yield ledger
    finally:
        await ledger.close()


@asynccontextmanager
async def sealed(channel, **options):
    """A history and its ledger on a Fabric channel, with the first round ready to commit."""
    history = History(**options)
    async with ledger_on(channel, history.federation) as ledger:
        await history.record(ledger, "genesis", "open", "group", "seal")
        yield history, ledger
