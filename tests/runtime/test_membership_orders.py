"""`dppfl enrol` and `revoke` keep crowds, say what they do, and are never lost in silence."""

import contextlib

import pytest
from deployments import cli, init
from ledger_history import STEPS, History
from msgspec.structs import replace

from dppfl.bus.disk import read_records, topic_path
from dppfl.protocol.contract.chain import NO_HEAD, Chain, link
from dppfl.runtime import orders
from dppfl.runtime.connect import disk_bus
from dppfl.runtime.reading import LedgerReader
from dppfl.schemas.wire.decisions import Retime
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.events import Entry
from dppfl.schemas.wire.primitives import OPERATOR
from dppfl.schemas.wire.reasons import DropReason, Ending, RefusedError
from dppfl.schemas.wire.rules import Deadlines
from dppfl.schemas.wire.topics import Topic

BUS = "kafka://127.0.0.1:9092"  # Nothing here connects to it.


class Federation(History):
    """Six clients with a crowd of two. `meanwhile` happens while an order is on its way."""

    def __init__(self, folder):
        super().__init__(clients=6, crowd=2)
        self.operator, self.log = init(folder, BUS), folder / "log"
        self.meanwhile, self.committer_runs = [], True
        self._orders_read = self._relayed = 0
        self._head = NO_HEAD
        self.accept(self.signed(replace(self.genesis(), cohorts=(tuple(self.clients),))))

    def play(self, *steps):
        for step in steps or STEPS:
            self.next(step)

    def seal_without(self, client):
        """Splits the cohort into that client's group and the others."""
        whole, broken = self.seal(), self.state.group_of[client]
        uploads = tuple(raw for raw in whole.uploads if parse(raw).sender not in broken)
        groups = tuple(group for group in whole.groups if group != broken)
        dropped = {client: DropReason.LEFT_BEFORE_UPLOAD}
        self.accept(self.signed(replace(whole, uploads=uploads, groups=groups, dropped=dropped)))

    def revoke(self, *arguments, code=0):
        return cli("revoke", self.operator, *arguments, code=code)

    @property
    def revoked(self):
        return {name for name, party in self.state.roster.parties.items() if party.revoked}

    def record_orders(self):
        records = list(read_records(topic_path(self.log, Topic.OPERATOR), Topic.OPERATOR))
        for record in records[self._orders_read :]:
            with contextlib.suppress(RefusedError):
                self.accept(record.value)
        self._orders_read = len(records)

    @contextlib.asynccontextmanager
    async def open_as_operator(self, *_):
        async with disk_bus(self.log) as bus:
            publish = bus.publish

            async def relay():
                for decision in self.accepted[self._relayed :]:
                    entry = self.signed(Entry(self._relayed, self._head, decision))
                    await publish(Topic.LEDGER, "committer", [entry])
                    self._head = link(self._head, self._relayed, decision)
                    self._relayed += 1

            async def publish_and_go_on(*order):
                await publish(*order)
                while self.meanwhile:
                    self.meanwhile.pop(0)()
                if self.committer_runs:
                    self.record_orders()
                await relay()

            await relay()
            bus.publish = publish_and_go_on
            yield bus, LedgerReader(bus, Chain.begin(self.accepted[0])), self._signers[OPERATOR]


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    monkeypatch.setattr(orders, "RECORDING_WAIT_S", 0)


@pytest.fixture
def fed(tmp_path, monkeypatch):
    made = Federation(tmp_path)
    monkeypatch.setattr(orders, "_open_as_operator", made.open_as_operator)
    return made


def test_a_lone_leaver_is_refused_with_the_ways_out(fed):
    fed.play()
    refusal = fed.revoke("client-0", code=2)
    assert "client-0 would leave in a number below 2" in refusal
    assert f"revoke 2 to 4 of, or all of the cohort {', '.join(fed.clients)}" in refusal
    assert "--alone, which exposes client-0 for good" in refusal
    assert fed.revoke("client-0", "client-1", "client-0") == "Order 1 is on the ledger.\n"
    assert (fed.revoked, fed.state.roster.exposed) == ({"client-0", "client-1"}, ())
    assert "revokes client-1 already" in fed.revoke("client-1", "client-2", code=2)
    assert "'member-0' is not an enrolled client" in fed.revoke("client-2", "member-0", code=2)


def test_alone_names_the_mate_that_it_exposes_too(fed):
    fed.play(*STEPS, "open", "group")
    cohort = sorted(fed.state.group_of["client-0"])
    fed.seal_without("client-0")
    *leavers, stayer = cohort
    assert stayer in fed.revoke(*leavers, code=2)
    told = fed.revoke(*leavers, "--alone")
    assert stayer in fed.state.roster.exposed
    assert f"It exposes {', '.join(fed.state.roster.exposed)}:" in told


def test_alone_says_if_it_was_not_needed(fed):
    assert "It exposes nobody." in fed.revoke("client-0", "--alone")


@pytest.mark.parametrize(("steps", "when"), [((), "ends:"), (("open",), "ends with the round")])
def test_a_revocation_says_that_it_ends_the_run(fed, steps, when):
    fed.play(*STEPS, *steps)
    assert f"The run {when}" in fed.revoke(*fed.clients[:4])
    if steps:
        fed.next("skip")
    assert fed.state.standing.ending is Ending.TOO_FEW_CLIENTS_LEFT
    assert "`dppfl enrol` first" in cli("amend", fed.operator, code=2)


def test_a_revocation_names_the_client_that_it_strands(fed):
    fed.play("open", "group")
    *leavers, stayer = fed.state.group_of["client-0"]
    fed.seal_without("client-0")
    assert f"{stayer}. They sit out until `dppfl enrol` adds 1 more" in fed.revoke(*leavers)


def test_an_order_that_a_seal_overtakes_is_refused_aloud(fed):
    fed.play("open", "group")
    fed.meanwhile.append(lambda: fed.next("seal"))
    assert "client-0 would leave" in fed.revoke("client-0", code=2)
    assert not fed.revoked


def test_alone_tells_what_it_did_and_not_what_its_draft_would_have(fed):
    fed.play("open", "group")
    fed.meanwhile.append(lambda: fed.next("seal"))
    assert "It exposes client-0:" in fed.revoke("client-0", "--alone")


def test_an_order_whose_number_another_takes_is_drafted_again(fed):
    fed.meanwhile.append(lambda: fed.accept(fed.signed(Retime(1, Deadlines()))))
    assert "Order 2 is on the ledger" in fed.revoke("client-0")
    assert fed.revoked == {"client-0"}


def test_an_order_that_is_overtaken_while_it_waits_is_reported_by_the_next(fed):
    fed.play("open", "group")
    fed.committer_runs = False
    assert "the ledger may refuse it" in fed.revoke("client-0")
    fed.next("seal")
    fed.committer_runs = True
    told = fed.revoke("client-1", "client-2")
    assert "(revoke) was overtaken" in told and "Order 1 is on the ledger" in told
    assert fed.revoked == {"client-1", "client-2"}


def test_an_order_behind_one_that_is_overtaken_takes_its_number(fed):
    fed.play("open", "group")
    fed.committer_runs = False
    fed.revoke("client-0")
    fed.committer_runs = True
    fed.meanwhile.append(lambda: fed.next("seal"))
    told = fed.revoke("client-1", "client-2")
    assert "(revoke) was overtaken" in told and "Order 1 is on the ledger" in told
    assert fed.revoked == {"client-1", "client-2"}


@pytest.fixture
def unstarted(tmp_path, monkeypatch):
    """Founds a federation whose orders wait in a file."""
    monkeypatch.setattr(orders, "remote_bus", lambda *_: disk_bus(tmp_path / "log"))
    return lambda *options: init(tmp_path, BUS, *options)


def test_newcomers_come_as_a_crowd_or_alone(unstarted):
    root = unstarted("--clients", 9)
    two = ("--name", "ash", "--name", "elm")
    refusal = cli("enrol", root, *two, code=2)
    assert "ash, elm would join as a cohort of fewer than 3" in refusal
    assert "at least 3 clients" in refusal and "--alone" in refusal
    assert not (root / "ash").exists()
    assert "expose" not in cli("enrol", root, *two, "--name", "oak")
    assert "It exposes yew:" in cli("enrol", root, "--name", "yew", "--alone")


def test_an_ended_run_is_told_how_it_goes_on_with_newcomers(unstarted):
    root = unstarted()
    assert "The run ends" in cli("revoke", root, "client-0")
    assert "stays stopped" in cli("revoke", root, "client-1")
    assert "Enrol more" in cli("enrol", root, "--name", "ash", code=2)
    assert "goes on after `dppfl amend`" in cli("enrol", root, "--name", "elm", "--name", "oak")
    assert "goes on once its agents start" in cli("amend", root)


def test_without_crowds_clients_come_and_go_singly(unstarted):
    root = unstarted("--set", "crowd=1")
    assert "no effect, since crowd is 1" in cli("revoke", root, "client-0", "--alone", code=2)
    assert "Only 2 clients remain" in cli("revoke", root, "client-0")
    assert "remain" not in cli("enrol", root, "--name", "ash")
