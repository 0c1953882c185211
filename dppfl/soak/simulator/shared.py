"""Pure work that every simulated process would repeat, done once for all of them."""

from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any

from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.wire.envelope import Event, parse

_REMEMBERED = 8192


@dataclass(frozen=True)
class SharedChain(Chain):
    """Runs the contract once for each decision that follows it."""

    _next: dict[bytes, "SharedChain"] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, chain: Chain) -> "SharedChain":
        return cls(chain.height, chain.head, chain.state)

    def extended(self, decision: bytes, verifier: Verifier) -> "SharedChain":
        if decision not in self._next:
            self._next[decision] = self.of(super().extended(decision, verifier))
        return self._next[decision]


@dataclass(frozen=True)
class _SharedEvent(Event[Any]):
    _verdicts: dict[bytes, bool] = field(default_factory=dict, repr=False, compare=False)

    def is_signed_by(self, public_key: bytes) -> bool:
        if public_key not in self._verdicts:
            self._verdicts[public_key] = super().is_signed_by(public_key)
        return self._verdicts[public_key]


_EVENT_FIELDS = [each.name for each in fields(Event)]


@lru_cache(maxsize=_REMEMBERED)
def parse_once(raw: bytes) -> Event[Any]:
    event = parse(raw)
    return _SharedEvent(*[getattr(event, name) for name in _EVENT_FIELDS])


class SharedVerifier(Verifier):
    """Decodes each record, and checks its signature under each key, once."""

    def parse(self, raw: bytes) -> Event[Any]:
        return parse_once(raw)
