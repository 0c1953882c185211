"""The rank test: what a coalition of members can solve for, given all that was ever sent.

Every vector is a sum of updates and of seeds' streams. The coalition subtracts the streams whose
seeds its keys open. Eliminating the other streams leaves the sums of updates that it can learn.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from dppfl.agents.jobs.vector_jobs import MaskUpdate
from dppfl.protocol.contract.state import State
from dppfl.protocol.secure_sum.field import Field
from dppfl.protocol.secure_sum.masks import BadEscrowError, MaskScope
from dppfl.protocol.secure_sum.vectors import Bytes
from dppfl.soak.invariants.ledger_checks import encoded
from dppfl.soak.invariants.names import ONLY_THE_SUM
from dppfl.soak.invariants.witness import RoundSecrets, Witness
from dppfl.soak.simulator.clock import demand

# Coefficients by unknown. A stream is named by its seed, and an update by its client.
Row = dict[Hashable, int]


def learnable(rows: Iterable[Row], known: set[bytes], prime: int) -> list[Row]:
    """A basis of the combinations of rows in which no unknown stream is left."""
    pivots: dict[Hashable, Row] = {}
    for given in rows:
        row = {name: value % prime for name, value in given.items() if value and name not in known}
        for pivot, other in pivots.items():  # No row holds an earlier row's pivot.
            if factor := row.get(pivot):
                for name, value in other.items():
                    row[name] = (row.get(name, 0) - factor * value) % prime
                row = {name: value for name, value in row.items() if value}
        if row:
            pivot = next((name for name in row if isinstance(name, bytes)), next(iter(row)))
            inverse = pow(row[pivot], -1, prime)
            pivots[pivot] = {name: value * inverse % prime for name, value in row.items()}
    return [row for pivot, row in pivots.items() if not isinstance(pivot, bytes)]


def check_round(
    witness: Witness, number: int, base: Sequence[float], committed: bool
) -> Counter[str]:
    """Returns how many coalitions were tried."""
    secrets, tried = witness.rounds[number], Counter[str]()
    if not secrets.uploads:
        return tried
    state, sealed = secrets.uploads[0][0].state, witness.seals.get(number)
    prime, threshold = state.encoding.field.prime, state.rules.threshold
    rows = [_upload_row(job, data, base) for job, data in secrets.uploads]
    # A sum that a member only vouched for, or never got to send, is taken as known too.
    rows += [dict(Counter(seeds)) for seeds in dict.fromkeys(j.seeds for j in secrets.mask_sums)]
    allowed: list[Row] = [dict.fromkeys(pool, 1) for pool in sealed.pools] if sealed else []
    opened = _opened_seeds(witness, secrets, state)

    def learnt_by(coalition: Sequence[str]) -> tuple[int, int]:
        """How many independent sums it learns, and how many of those it should not."""
        known = set().union(*(opened.get(member, ()) for member in coalition))
        learnt = learnable(rows, known, prime)
        return len(learnt), len(learnable(allowed + learnt, set(), prime)) - len(allowed)

    # A smaller coalition knows less than one of these.
    for coalition in itertools.combinations(state.charter.members, threshold - 1):
        tried["coalitions_below_threshold"] += 1
        count, beyond = learnt_by(coalition)
        who = f"in round {number}, {' with '.join(coalition)}"
        demand(not beyond, ONLY_THE_SUM, f"{who} can solve for more than the sealed sum")
        yields = count == len(allowed) or not committed or number in witness.spoilt
        demand(yields, ONLY_THE_SUM, f"{who} cannot even solve for the sealed sum")
    if not sealed or number in witness.spoilt or len(sealed.round.complete) == len(allowed):
        return tried
    tried["coalitions_at_threshold"] += 1
    problem = f"in round {number}, {threshold} members learn no more, so this test cannot fail"
    demand(learnt_by(sealed.round.members[:threshold])[1], ONLY_THE_SUM, problem)
    return tried


def _upload_row(job: MaskUpdate, data: Bytes, base: Sequence[float]) -> Row:
    """An upload's equation, once its bytes are shown to satisfy it."""
    state, field = job.state, job.state.encoding.field
    streams = Counter(job.added)
    streams.subtract(job.subtracted)
    total = encoded(state, base, job.local, state.round.entrants[job.client].weight)
    for seed, times in streams.items():
        stream = _stream(field, seed, len(total))
        total = [value + times * word for value, word in zip(total, stream, strict=True)]
    holds = [value % field.prime for value in total] == data.view(field.word).tolist()
    demand(holds, ONLY_THE_SUM, f"{job.client}'s upload is not its update under its streams")
    row: Row = {job.client: 1}
    row.update(streams.items())
    return row


def _stream(field: Field, seed: bytes, length: int, attempt: int = 0) -> list[int]:
    """The start of a seed's stream, computed as the protocol's text gives it."""
    counter = modes.CTR(attempt.to_bytes(4) + (2).to_bytes(12))
    zeros = bytes(length * field.word.itemsize)
    keystream = Cipher(algorithms.AES(seed), counter).encryptor().update(zeros)
    words: list[int] = (np.frombuffer(keystream, field.word) & field.prime).tolist()
    if field.prime in words:
        again = _stream(field, seed, length, attempt + 1)
        return [new if old == field.prime else old for old, new in zip(words, again, strict=True)]
    return words


def _opened_seeds(witness: Witness, secrets: RoundSecrets, state: State) -> dict[str, set[bytes]]:
    """The streams that each member's round key opens, among all the round's envelopes."""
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
    return opened
