"""What the ledger says that a client has spent binds it, whatever becomes of its own files."""

import math
import shutil

import pytest
from audit_support import cli_json
from core_tasks import adding, run
from soak_support import Drill

import dppfl
from dppfl.learning.privacy.account import FILE_NAME, PrivacyAccount
from dppfl.schemas.settings.task import PrivacySettings
from dppfl.schemas.task import BudgetSpentError, PrivacyRecord
from dppfl.schemas.wire.events import Announcement
from dppfl.schemas.wire.reasons import RefusedError

BUDGET = PrivacySettings(epsilon=2, delta=1e-5)


def charge(account, updates_left):
    return account.charge(sample_rate=0.1, steps=10, updates_left=updates_left)


def record_of(account):
    return PrivacyRecord(account.epsilon(), BUDGET.delta, account.order())


@pytest.mark.parametrize("restored", ["nothing", "a backup", "an account of another order"])
def test_the_record_stands_in_for_the_account(tmp_path, restored):
    kept, other = PrivacyAccount(tmp_path / "kept", BUDGET), tmp_path / "other"
    charge(kept, 4)
    if restored == "a backup":
        shutil.copytree(tmp_path / "kept", other)
    elif restored != "nothing":
        charge(stranger := PrivacyAccount(other, PrivacySettings(epsilon=9, delta=1e-5)), 400)
        assert stranger.order() != kept.order()
    charge(kept, 3)
    account = PrivacyAccount(other, BUDGET, record_of(kept))
    for left in (2, 1):
        assert charge(account, left) == pytest.approx(charge(kept, left))
        assert account.epsilon() == pytest.approx(kept.epsilon())
    with pytest.raises(BudgetSpentError):
        charge(account, 1)


def test_an_account_that_is_ahead_of_the_ledger_counts(tmp_path):
    charge(account := PrivacyAccount(tmp_path, BUDGET), 2)
    behind = record_of(account)
    charge(account, 1)
    with pytest.raises(BudgetSpentError):
        charge(PrivacyAccount(tmp_path, BUDGET, behind), 1)


def test_a_record_without_its_order_needs_the_account(tmp_path):
    with pytest.raises(BudgetSpentError, match="Restore that file"):
        charge(PrivacyAccount(tmp_path, BUDGET, PrivacyRecord(1.5, 1e-5, None)), 1)


def private_task(**options):
    from released.tasks import torch_task

    return torch_task(epsilon=2, delta=1e-5, **options)


def test_clients_that_lose_their_accounts_get_no_second_budget(tmp_path):
    first = run(private_task(), tmp_path, clients=3, rounds=2)
    accounts = list(tmp_path.glob(f"run.private/*/client-*/{FILE_NAME}"))
    assert len(accounts) == 3
    for path in accounts:
        path.unlink()
    again = run(private_task(), tmp_path, clients=3, rounds=4, extend=True)
    assert (again.ending, again.rounds_committed) == ("budget_spent", 2)
    spent = cli_json("status", first.out)[1]["privacy_spent"]
    assert [epsilon for epsilon, _ in spent.values()] == pytest.approx([2] * 3)


def spending(spent):
    task = adding(lambda _: 1)
    task.privacy_spent = lambda _: spent
    return task


@pytest.mark.parametrize(
    ("first", "then", "words"),
    [((1, 1e-5), None, "would void that guarantee"), (None, (1, 1e-5), "no ε would cover")],
)
def test_a_clients_updates_are_all_private_or_none(tmp_path, first, then, words):
    run(spending(first), tmp_path)
    with pytest.raises(dppfl.RunError, match=f"(?s)1 of 2 rounds.*{words}"):
        run(spending(then), tmp_path, rounds=2, extend=True)


@pytest.mark.parametrize("spent", [(math.inf, 1e-5), (math.nan, 1e-5), (-1, 1e-5), (1, 2), (1,)])
def test_spending_that_cannot_be_announced_fails_with_its_cause(tmp_path, spent):
    with pytest.raises(dppfl.RunError, match=r"privacy_spent\(\) gave"):
        run(spending(spent), tmp_path)


def test_nobody_signs_what_readers_would_reject():
    signer = Drill().world.parties.signers["client-0"]
    announcement = Announcement(bytes(32), bytes(32), bytes(32), None, {}, 1, (math.inf, 0.0))
    with pytest.raises(RefusedError, match="privacy_spent"):
        signer.sign(announcement, round=1, sent_ms=0)
