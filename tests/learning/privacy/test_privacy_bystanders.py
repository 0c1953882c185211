"""An announcement's lengths tell of its update, so a client pays even if it then sits out."""

import pytest
from audit_support import Run
from core_tasks import adding
from learning_support import blobs, run, states_of
from torch import nn

import dppfl
from dppfl.agents.client import Client
from dppfl.learning.privacy.account import PrivacyAccount
from dppfl.protocol.contract.values import UNPROTECTED
from dppfl.protocol.model import Model
from dppfl.protocol.model.sizes import sizes_of
from dppfl.schemas.settings.task import PrivacySettings
from dppfl.schemas.task import BudgetSpentError
from dppfl.schemas.wire.decisions import Group, Skip
from dppfl.schemas.wire.envelope import parse

BUDGET = PrivacySettings(epsilon=2, delta=1e-5)


class Absences(dppfl.TorchTask):
    """Private training, which fails at no cost for these pairs of a round and a client."""

    def __init__(self, *absences):
        super().__init__(lambda: nn.Linear(8, 3), blobs, epsilon=2, delta=1e-5, batch_size=100)
        self.absences, self.noised = absences, {}

    def train(self, weights, context):
        if (context.round, context.client) in self.absences:
            raise OSError("the data is out of reach")
        trained = self.noised[context.round, context.client] = super().train(weights, context)
        return trained


def on_disk(folder, client):
    (own,) = folder.glob(f"run.private/*/{client}")
    return PrivacyAccount(own, BUDGET).epsilon()


def first(kind, result):
    """The first decision of this kind, and the ledger's state after it."""
    steps = zip(Run.at(result.out).decisions(), states_of(result), strict=True)
    return next((event.payload, state) for event, state in steps if type(event.payload) is kind)


def test_a_client_pays_before_it_announces_and_is_never_refunded(tmp_path, monkeypatch):
    announce, paid = Client._announce, {}

    def checked(client, trained):
        paid[client.name] = (on_disk(tmp_path, client.name), trained.privacy_spent[0])
        announce(client, trained)

    monkeypatch.setattr(Client, "_announce", checked)
    result = run(task := Absences((1, 0)), tmp_path, clients=9, rounds=1)
    group, state = first(Group, result)
    bystanders = {event.sender: event.payload for event in map(parse, group.bystanders)}
    assert [group.dropped[name] for name in bystanders] == ["cohort_incomplete"] * 2
    assert state.standing.privacy_spent.keys() == paid.keys() >= bystanders.keys()
    for name, (epsilon, _) in state.standing.privacy_spent.items():
        assert (*paid[name], on_disk(tmp_path, name)) == (epsilon,) * 3
        assert epsilon == pytest.approx(2) and state.privacy_order(name) > 1

    base = Model.of(state.layout, task.initial_weights())
    for name, said in bystanders.items():
        noised = task.noised[1, state.roster.parties[name].index]
        assert said.sizes == sizes_of(Model.of(state.layout, noised), base)


def test_a_skipped_round_records_what_its_clients_spent(tmp_path):
    result = run(Absences((1, 0)), tmp_path, clients=4, rounds=2)
    assert [each.committed for each in result.rounds] == [False, True, True]
    _, state = first(Skip, result)
    spent = state.standing.privacy_spent
    assert sorted(spent) == ["client-1", "client-2", "client-3"]
    for name, (epsilon, _) in spent.items():
        assert 0 < epsilon < on_disk(tmp_path, name) <= 2
        assert state.privacy_order(name) > 1


def test_a_skipped_last_round_leaves_nothing_to_repeat_it_with(tmp_path):
    result = run(Absences((2, 0)), tmp_path, clients=4, rounds=2)
    assert (result.ending, result.rounds_committed) == ("budget_spent", 1)
    assert result.model.exists()


def spent_after_one_round(*clients):
    def change(context):
        if context.round > 1 and context.client in clients:
            raise BudgetSpentError("nothing is left")
        return 1

    task = adding(change)
    task.privacy_spent = lambda context: (context.round / 10, 1e-5)
    return task


@pytest.mark.parametrize(("clients", "spent"), [(4, [0]), (9, range(7))])
def test_spent_budgets_that_leave_no_lawful_seal_end_the_run_at_once(tmp_path, clients, spent):
    result = run(spent_after_one_round(*spent), tmp_path, clients=clients, rounds=3)
    assert (result.ending, len(result.rounds)) == ("budget_spent", 2)
    assert (result.weights["w"] == 1).all()


def test_a_run_goes_on_without_a_spent_clients_cohort(tmp_path):
    result = run(spent_after_one_round(0), tmp_path, clients=9, rounds=5)
    assert (result.ending, [len(r.clients) for r in result.rounds]) == ("finished", [9, 6, 6, 6, 6])


def test_lengths_announced_without_privacy_mark_a_bystander_unprotected(tmp_path):
    task = adding(lambda context: 1e6 if context.client == 0 else 1)
    group, state = first(Group, run(task, tmp_path, clients=9, rounds=1))
    assert (group.dropped["client-0"], state.privacy_order("client-0")) == ("outlier", UNPROTECTED)
