"""Reputation, in decimal arithmetic: floating-point `exp` differs between machines."""

from collections.abc import Mapping
from decimal import ROUND_HALF_EVEN, Context, Decimal, localcontext

STARTING_REPUTATION = Decimal("0.5")
_PLACES = Decimal("1e-12")


def updated_reputations(
    reputation: Mapping[str, Decimal], accuracy: Mapping[str, Decimal], sensitivity: Decimal
) -> dict[str, Decimal]:
    """B ← sigmoid(α · B · (1 + Δ)), where Δ is a client's lead over the others' mean accuracy."""
    others = len(accuracy) - 1
    if others < 1:
        return {}
    with localcontext(Context(prec=34, rounding=ROUND_HALF_EVEN)):
        total = sum(accuracy[client] for client in sorted(accuracy))
        updated = {}
        for client, own in accuracy.items():
            lead = own - (total - own) / others
            exponent = sensitivity * reputation[client] * (1 + lead)
            updated[client] = (1 / (1 + (-exponent).exp())).quantize(_PLACES)
        return updated
