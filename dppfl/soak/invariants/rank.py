"""The rank test: what a coalition of members can solve for, given all that was ever sent.

Every vector is a sum of updates and of seeds' streams, and so is every sketch, with pads on top.
The coalition subtracts what its keys, and the published round keys, open. Eliminating the other
streams and pads leaves the sums of updates that it can learn, or learn a sketch of.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from dppfl.agents.jobs.vector_jobs import MaskUpdate
from dppfl.protocol.contract.state import State
from dppfl.protocol.judging import linked_sets
from dppfl.protocol.secure_sum.masks import BadEscrowError, MaskScope
from dppfl.protocol.secure_sum.shares import shared_secret
from dppfl.protocol.secure_sum.vectors import Bytes
from dppfl.schemas.wire.envelope import LAST_WAVE
from dppfl.soak.invariants.elimination import Row, learnable
from dppfl.soak.invariants.names import ONLY_THE_SUM
from dppfl.soak.invariants.uploads import flaw_in, streams_of, unmasked
from dppfl.soak.invariants.witness import RoundSecrets, Witness
from dppfl.soak.simulator.clock import demand


def check_round(
    witness: Witness, number: int, base: Sequence[float], committed: bool
) -> Counter[str]:
    """Returns how many coalitions were tried."""
    secrets, tried = witness.rounds[number], Counter[str]()
    if not secrets.uploads:
        return tried
    state, sealed = secrets.uploads[0][0].state, witness.seals.get(number)
    prime, threshold = state.encoding.field.prime, state.rules.threshold
    rows = [_upload_row(job, data, base, secrets) for job, data in secrets.uploads]
    # A sum that a member only vouched for, or never got to send, is taken as known too.
    rows += [dict(Counter(seeds)) for seeds in dict.fromkeys(j.seeds for j in secrets.mask_sums)]
    rows += _proof_rows(secrets)
    allowed: list[Row] = [dict.fromkeys(pool, 1) for pool in sealed.pools] if sealed else []
    opened, public = _opened_seeds(witness, secrets, state), set(_published_shares(secrets))

    def learnt_by(coalition: Sequence[str]) -> tuple[int, int]:
        """How many independent sums it learns, and how many of those it should not."""
        known = public.union(*(opened.get(member, ()) for member in coalition))
        learnt = learnable(rows, known, prime)
        return len(learnt), len(learnable(allowed + learnt, set(), prime)) - len(allowed)

    # A smaller coalition knows less than one of these.
    for coalition in itertools.combinations(state.charter.members, threshold - 1):
        tried["coalitions_below_threshold"] += 1
        count, beyond = learnt_by(coalition)
        who = f"in round {number}, {' with '.join(coalition)}"
        demand(not beyond, ONLY_THE_SUM, f"{who} can solve for more than the sealed sum")
        yields = count == len(allowed) or not committed or secrets.is_spoilt
        demand(yields, ONLY_THE_SUM, f"{who} cannot even solve for the sealed sum")
    if not sealed or secrets.is_spoilt or len(sealed.round.complete) == len(allowed):
        return tried
    tried["coalitions_at_threshold"] += 1
    problem = f"in round {number}, {threshold} members learn no more, so this test cannot fail"
    demand(learnt_by(sealed.round.members[:threshold])[1], ONLY_THE_SUM, problem)
    return tried


def _upload_row(job: MaskUpdate, data: Bytes, base: Sequence[float], secrets: RoundSecrets) -> Row:
    """An upload's equation, once its bytes are shown to satisfy it."""
    if job.client not in secrets.liars:
        flaw = flaw_in(unmasked(job, data), job, job.local, base)
        demand(not flaw, ONLY_THE_SUM, f"{job.client}'s upload {flaw}")
    row: Row = {job.client: 1}
    row.update(streams_of(job).items())
    return row


def _pad(seed: bytes, wave: int) -> bytes:
    return seed + bytes([wave])


def _proof_rows(secrets: RoundSecrets) -> Iterator[Row]:
    """As if all waves had one sketch, which can only help the coalition."""
    for proof in secrets.proofs:
        row: Row = {_pad(seed, proof.state.round.wave): 1 for seed in proof.seeds}
        yield row | {proof.client: 1}
    distinct = {(j.state.round.wave, j.state.round.stage, j.holder_set): j for j in secrets.links}
    for (wave, _, holder_set), job in distinct.items():
        for clients in linked_sets(job.state):
            row = {}
            for name in clients:
                scope = MaskScope(job.state.charter.federation, job.state.round.number, name)
                row[scope.stream_seed(holder_set, job.seeds[name])] = 1
                row[_pad(job.seeds[name], wave)] = -1
            yield row


def _published_shares(secrets: RoundSecrets) -> Iterator[bytes]:
    """A published round key opens its client's shares with every mate, in every wave."""
    states = {job.state.round.wave: job.state for job, _ in secrets.uploads}
    for name, published in secrets.published_keys.items():
        key = X25519PrivateKey.from_private_bytes(published)
        for state in states.values():
            mates = set(state.group_of.get(name, ())) - {name}
            shared = {m: shared_secret(key, state.round.entrants[m].round_key) for m in mates}
            yield from itertools.chain(*state.wave.share_seeds(name, shared))


def _opened_seeds(witness: Witness, secrets: RoundSecrets, state: State) -> dict[str, set[bytes]]:
    """The streams and pads that each member's round key opens, among all the round's envelopes."""
    keys = {
        member: X25519PrivateKey.from_private_bytes(witness.round_keys[public])
        for member, public in state.round.member_keys.items()
        if public in witness.round_keys
    }
    opened: dict[str, set[bytes]] = {member: set() for member in keys}
    for ready in secrets.readies:
        scope, said = MaskScope(ready.federation, ready.round, ready.sender), ready.payload
        streams: dict[tuple[int, bytes], bytes] = {}
        for member, key in keys.items():
            envelope = said.envelopes[member]
            try:
                seeds = scope.open_envelope(
                    state.committee, member, key, envelope, said.seed_hashes
                )
            except BadEscrowError:
                continue
            for held in seeds.items():
                if held not in streams:
                    streams[held] = scope.stream_seed(*held)
                opened[member].add(streams[held])
                opened[member].update(_pad(held[1], wave) for wave in range(LAST_WAVE + 1))
    return opened
