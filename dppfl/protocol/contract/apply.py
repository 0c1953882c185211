"""The one contract: from stored values and a signed decision to writes, or a refusal.

The embedded ledger, the Fabric chaincode, every agent's view of the ledger and the audit all call
`apply`. It uses no clock and no randomness, and never reads its own writes.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace

from dppfl.protocol.contract import closing_rules, operator_rules, proof_rules, round_rules
from dppfl.protocol.contract.state import State, Writes
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.secure_sum.sums import Pool
from dppfl.protocol.secure_sum.vectors import VectorError, VectorSource, digest_of
from dppfl.schemas.wire import decisions
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require

_RULES: dict[type, Callable[[State, Event[Any], Verifier], Writes]] = {
    decisions.Open: round_rules.open_round,
    decisions.Group: round_rules.group,
    decisions.Fix: proof_rules.fix,
    decisions.Challenge: proof_rules.challenge,
    decisions.Judge: proof_rules.judge,
    decisions.Trace: proof_rules.trace,
    decisions.Regroup: round_rules.regroup,
    decisions.Seal: round_rules.seal,
    decisions.Skip: closing_rules.skip,
    decisions.Commit: closing_rules.commit,
    decisions.Halt: closing_rules.halt,
    decisions.Abandon: closing_rules.abandon,
    decisions.Amend: operator_rules.amend,
    decisions.Retime: operator_rules.retime,
    decisions.Stop: operator_rules.stop,
    decisions.Safeguard: operator_rules.safeguard,
    decisions.Enrol: operator_rules.enrol,
    decisions.Revoke: operator_rules.revoke,
}


def apply(
    state: State | None, decision: bytes, verifier: Verifier, vectors: VectorSource | None = None
) -> Writes:
    """The values to store, by key, or `RefusedError`. Given the vectors, it checks S = Z − R."""
    event = verifier.parse(decision)
    payload = event.payload
    if state is None:
        require(isinstance(payload, decisions.Genesis), Refusal.WRONG_STEP, "no genesis yet")
        return operator_rules.genesis(event)
    verifier.authenticate(state, event)
    rule = _RULES.get(type(payload))
    if rule is None:
        raise RefusedError(Refusal.WRONG_STEP, f"{type(payload).__name__} cannot be recorded now")
    if isinstance(payload, decisions.Order):
        due = state.standing.orders + 1
        require(payload.sequence == due, Refusal.WRONG_STEP, f"the next order is number {due}")
        writes = rule(state, event, verifier)
        return writes | {"standing": replace(writes.get("standing", state.standing), orders=due)}
    writes = rule(state, event, verifier)
    if vectors is not None and isinstance(payload, decisions.Commit):
        check_sums(state, payload, verifier, vectors, range(payload.sums[0].chunks))
    return writes


def pools_in(state: State, commit: decisions.Commit, verifier: Verifier) -> list[Pool]:
    """The vectors that a commit rests on. `apply` must have accepted it in this state."""
    mask_sums = closing_rules.mask_sums_in(state, verifier, commit.mask_sums)
    return closing_rules.pools_of(state, mask_sums)


def check_sums(
    state: State,
    commit: decisions.Commit,
    verifier: Verifier,
    vectors: VectorSource,
    chunks: Iterable[int],
) -> None:
    """Require S = Z − R in the given chunks. `vectors` checks each against its sealed digest."""
    pools = pools_in(state, commit, verifier)
    for chunk in chunks:
        for pool, claimed in zip(pools, commit.sums, strict=True):
            try:
                total = pool.unmask(state.encoding.field, vectors, chunk)
            except VectorError as error:
                raise RefusedError(Refusal.BAD_VECTOR, str(error)) from None
            matches = digest_of(total.view(np.uint8)) == claimed.chunk_digest(chunk)
            require(matches, Refusal.WRONG_SUM, f"S is not Z − R in chunk {chunk}")
