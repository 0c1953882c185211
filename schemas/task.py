"""What dppfl asks of a user's training code."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeGuard, TypeVar

from numpy.typing import NDArray

from dppfl.schemas.settings.task import PrivacySettings

Weights = dict[str, NDArray[Any]]
Extra = TypeVar("Extra")


@dataclass(frozen=True)
class PrivacyRecord:
    """What the ledger says that a client has spent."""

    epsilon: float
    delta: float
    order: int | None  # Of its Rényi account, if the ledger has it.


@dataclass(frozen=True)
class Context:
    """Who trains, and when."""

    client: int  # From 0, in order of enrolment.
    clients: int  # All ever enrolled, the revoked too.
    round: int  # From 1. Skipped rounds have numbers too.
    committed: int  # Rounds committed so far: the clock for a learning-rate schedule.
    rounds: int  # Rounds that the run is to commit.
    seed: int  # Below 2**32. Follows from the run's seed, the client and the round.
    proximal_mu: float = 0.0  # FedProx: add mu/2 * |local - global|^2 to the loss.
    private_folder: Path | None = None  # The client's own, for state that outlives a restart.
    privacy_recorded: PrivacyRecord | None = None


class Task(Protocol):
    """The two methods that every task has. The protocols below are optional extras."""

    def initial_weights(self) -> Weights: ...

    def train(self, weights: Weights, context: Context, /) -> Weights:
        """Return the locally trained weights. `weights` is a copy that may be changed."""


def offers(task: object, extra: Callable[..., Extra]) -> TypeGuard[Extra]:
    """Whether a task has the one method of a protocol below.

    `isinstance` is slow on Python 3.11, and from 3.12 misses what `__getattr__` hands on.
    """
    return getattr(task, _method_of(extra), None) is not None


@cache
def _method_of(extra: object) -> str:
    [name] = (name for name in vars(extra) if not name.startswith("_"))
    return name


class Evaluates(Task, Protocol):
    def evaluate(self, weights: Weights, /) -> float | None:
        """Score on the common validation set; higher is better. Reputation uses 0 to 1."""


class ReportsTestScore(Protocol):
    def test_score(self, weights: Weights, /) -> float | None:
        """Score on test data. It is reported, and steers nothing."""


class GatesCohorts(Task, Protocol):
    def holdout_score(self, weights: Weights, /) -> float | None:
        """Score on validation data that clients do not hold."""


class CountsSamples(Protocol):
    def samples(self, client: int, /) -> int:
        """The size of a client's data set, for weighting by samples."""


class NamesBuffers(Protocol):
    def buffers(self) -> Collection[str]:
        """Tensors that are plainly averaged, never stepped by a server optimiser."""


class HasFrozenWeights(Protocol):
    def frozen_weights(self) -> Mapping[str, NDArray[Any]]:
        """Tensors that never train. They are never sent, but join the final model file."""


class TakesFrozenWeights(Protocol):
    def use_frozen_weights(self, weights: Mapping[str, NDArray[Any]], /) -> None:
        """Put these in place of the frozen tensors, from which they differ by rounding alone."""


class NamesScore(Protocol):
    def score_name(self) -> str:
        """What the scores measure, such as "accuracy" or "R²". Asked once, at the founding."""


class TakesSeed(Protocol):
    def use_seed(self, seed: int, /) -> None:
        """Build the model and the data from the run's seed, unless the task has its own."""


class HasSettings(Protocol):
    def settings(self) -> Mapping[str, str | float | bool | None]:
        """What shapes the training. A run that resumes must find the same."""


class HasMetadata(Protocol):
    def metadata(self) -> str:
        """Public text for the ledger and the model file, such as a table's schema."""


class DescribesItself(Protocol):
    def describe(self) -> str:
        """One line on the model and data, shown when a run starts."""


class SpendsPrivacy(Protocol):
    def privacy_spent(self, context: Context, /) -> tuple[float, float] | None:
        """The client's (epsilon, delta) so far, the update just trained included."""


class KeepsPrivacyAccount(Protocol):
    def privacy_order(self, context: Context, /) -> int | None:
        """The account's Rényi order. With it, the ledger's record can replace a lost account."""


class TakesPrivacy(Protocol):
    def use_privacy(self, settings: PrivacySettings, /) -> None:
        """Train with differential privacy from now on, or raise InputError with the reason."""


class ChecksClients(Protocol):
    def check_client(self, client: int, /) -> None:
        """Raise InputError if this client cannot train."""


class BudgetSpentError(Exception):
    """Raised by `train` when another update would pass the client's privacy budget."""
