"""One client's spending of differential privacy, kept on disk.

The account is a Rényi filter (Feldman and Zrnic, 2021). Its order is fixed before the first
update. The budget (ε, δ) then amounts to a total of Rényi divergence at that order, and the
guarantee holds however each update's noise is chosen, as long as the charges stay within the total.
So each update takes an equal part of what is left for the rounds that remain, and a round that was
skipped costs a little more noise later instead of ending the run early.
"""

import math
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated

import msgspec
from opacus.accountants.analysis.rdp import compute_rdp

from dppfl.schemas import formats
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.task import PrivacySettings
from dppfl.schemas.task import BudgetSpentError, PrivacyRecord
from dppfl.storage.files import make_private_folder, write_atomically

FILE_NAME = "privacy-account.json"
ORDERS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
NOISE_RANGE = (0.05, 1e5)  # As a multiple of the clipping norm.
# An update that is left less than this part of the total would be noise alone.
LEAST_PART = 1e-7


class _Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: Annotated[int, msgspec.Meta(ge=1, le=formats.PRIVACY_ACCOUNT)]
    order: int
    divergence: float
    updates: int


_account = partial(_Stored, formats.PRIVACY_ACCOUNT)


class PrivacyAccount:
    def __init__(
        self, folder: Path, budget: PrivacySettings, recorded: PrivacyRecord | None = None
    ) -> None:
        """The ledger's record binds the client too: its file may be lost, or from a backup."""
        self._path = folder / FILE_NAME
        self._budget, self._recorded = budget, recorded

    def order(self) -> int | None:
        stored = self._read()
        return None if stored is None else stored.order

    def epsilon(self) -> float:
        """What has been spent, at the budget's δ."""
        stored = self._read()
        if stored is None:
            return 0.0
        return stored.divergence + conversion_cost(stored.order, self._budget.delta)

    def charge(self, *, sample_rate: float, steps: int, updates_left: int) -> float:
        """Pay for one update of `steps` steps, durably, and return the noise that it must have."""
        stored = self._read()
        if stored is None:
            stored = _account(best_order(self._budget, sample_rate, steps * updates_left), 0.0, 0)
        total = _total_divergence(self._budget, stored.order)
        left = total - stored.divergence
        noise = None
        if left > max(total, 0) * LEAST_PART:
            noise = _least_noise(left / updates_left, stored.order, sample_rate, steps)
        if noise is None:
            raise BudgetSpentError(
                f"the privacy budget of ε = {self._budget.epsilon:g} is spent: "
                f"this client has used ε = {self.epsilon():.4g}"
                + (f", and its account lists {stored.updates} updates" if stored.updates else "")
            )
        divergence = stored.divergence + _divergence(noise, stored.order, sample_rate, steps)
        self._write(_account(stored.order, divergence, stored.updates + 1))
        return noise

    def _read(self) -> _Stored | None:
        stored, recorded = self._read_file(), self._recorded
        if recorded is None:
            return stored
        order = recorded.order or (stored and stored.order)
        if not order:
            # Spending at one order says nothing of another, so none can be shown to be left.
            raise BudgetSpentError(
                f"the ledger says that this client has spent ε = {recorded.epsilon:.4g}, and "
                f"its account {self._path} is lost. Restore that file"
            )
        divergence = recorded.epsilon - conversion_cost(order, recorded.delta)
        if stored is None or stored.order != order:
            return _account(order, divergence, 0)
        return _account(order, max(divergence, stored.divergence), stored.updates)

    def _read_file(self) -> _Stored | None:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_Stored)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise RunError(
                f"the privacy account {self._path} is damaged ({error}), so what this client "
                "has spent is unknown, and it sends nothing"
            ) from error

    def _write(self, stored: _Stored) -> None:
        make_private_folder(self._path.parent)
        write_atomically(self._path, msgspec.json.encode(stored))


def conversion_cost(order: int, delta: float) -> float:
    """ε is the Rényi divergence plus this (Balle and others, 2020; Opacus uses the same)."""
    return max(0, math.log1p(-1 / order) - (math.log(delta) + math.log(order)) / (order - 1))


@lru_cache(maxsize=1024)
def best_order(budget: PrivacySettings, sample_rate: float, steps: int) -> int:
    """The order at which the budget buys these steps with the least noise."""
    best: tuple[float, int] | None = None
    for order in ORDERS:
        noise = _least_noise(_total_divergence(budget, order), order, sample_rate, steps)
        if best is not None and (noise is None or noise > best[0]):
            break  # The noise falls and then rises, and high orders are slow to compute.
        if noise is not None:
            best = (noise, order)
    if best is None:
        raise InputError(f"`epsilon` = {budget.epsilon:g} is too small to train with")
    return best[1]


def _total_divergence(budget: PrivacySettings, order: int) -> float:
    # The margin keeps rounding from carrying the sum past ε.
    return budget.epsilon * (1 - 1e-9) - conversion_cost(order, budget.delta)


@lru_cache(maxsize=1024)
def _least_noise(allowance: float, order: int, sample_rate: float, steps: int) -> float | None:
    too_little, enough = NOISE_RANGE
    if allowance <= 0 or _divergence(enough, order, sample_rate, steps) > allowance:
        return None
    for _ in range(44):
        noise = math.sqrt(too_little * enough)
        if _divergence(noise, order, sample_rate, steps) <= allowance:
            enough = noise
        else:
            too_little = noise
    return enough


def _divergence(noise: float, order: int, sample_rate: float, steps: int) -> float:
    return float(compute_rdp(q=sample_rate, noise_multiplier=noise, steps=steps, orders=[order])[0])
