"""`dppfl amend` does what it says and no more, whenever its order reaches the ledger."""

import contextlib
import dataclasses

import pytest
from deployments import cli, init
from ledger_history import STEPS, History
from msgspec.structs import replace

from dppfl.agents.base import Now, Submit
from dppfl.agents.committer import Committer
from dppfl.bus.disk import DiskBus, read_records, topic_path
from dppfl.runtime import orders
from dppfl.runtime.reading import LedgerReader
from dppfl.schemas.wire.decisions import Skip
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.primitives import OPERATOR
from dppfl.schemas.wire.reasons import Ending, RefusedError, SkipReason
from dppfl.schemas.wire.topics import Topic


class Run(History):
    """A ledger after one commit, whose committer reads the operator's orders only when told to."""

    def __init__(self, folder):
        super().__init__(patience=2, max_skips=1)
        self.operator, self.log = init(folder, "kafka://127.0.0.1:9092"), folder / "log"
        self.next("genesis")
        self.play(score=0.9)

    def play(self, score):
        for step in STEPS[self.state.round.stage != "opening" : -1]:
            self.next(step)
        self.accept(self.signed(replace(self.commit(), score=score)))

    def end(self, ending):
        """From within a round."""
        if ending is Ending.FINISHED:
            standing = self.state.standing
            self.chain = replace_standing(self.chain, rounds=standing.committed + 1)
            self.play(1.0)
        elif ending is Ending.STOPPED_EARLY:
            self.chain = replace_standing(self.chain, rounds_since_best=1)
            self.play(0.1)
        else:
            spent = ending is Ending.BUDGET_SPENT
            reason = SkipReason.BUDGET_SPENT if spent else SkipReason.TOO_FEW_CLIENTS
            self.accept(self.signed(Skip(reason, {})))
        assert self.state.standing.ending is ending

    @contextlib.asynccontextmanager
    async def open_as_operator(self, *_):
        bus = DiskBus(self.log)
        await bus.start()
        try:
            yield bus, LedgerReader(bus, self.chain), self._signers[OPERATOR]
        finally:
            await bus.close()

    def amend(self, *options, code=0):
        return cli("amend", self.operator, *options, code=code)

    def record_orders(self):
        committer = Committer(self._signers["committer"], self.chain, None)
        path = topic_path(self.log, Topic.OPERATOR)
        records = read_records(path, Topic.OPERATOR) if path.exists() else ()
        inputs = [self.chain, *(parse(record.value) for record in records)]
        for given in inputs:
            for effect in committer.step(given, Now(0, 0)):
                if isinstance(effect, Submit):
                    with contextlib.suppress(RefusedError):
                        self.accept(effect.decision.raw)
                        inputs.append(self.chain)
        return self.state.standing


def replace_standing(chain, **changes):
    state = dataclasses.replace(chain.state, standing=replace(chain.state.standing, **changes))
    return dataclasses.replace(chain, state=state)


@pytest.fixture
def run(tmp_path, monkeypatch):
    made = Run(tmp_path)
    made.next("open")
    monkeypatch.setattr(orders, "_open_as_operator", made.open_as_operator)
    monkeypatch.setattr(orders, "RECORDING_WAIT_S", 0)
    return made


ENDINGS = [Ending.FINISHED, Ending.STOPPED_EARLY, Ending.BUDGET_SPENT, Ending.TOO_MANY_SKIPS]


@pytest.mark.parametrize("ending", ENDINGS)
def test_stop_leaves_an_ended_run_as_it_is(run, ending):
    run.end(ending)
    before = run.state.standing
    assert "stays ended" in run.amend("--stop")
    assert run.record_orders() == before
    assert "stays ended" in run.amend("--stop", "--deadline", "silence=3")
    assert run.record_orders().ending is ending


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("options", [("--stop",), ("--deadline", "silence=3")])
def test_an_order_that_the_end_overtakes_does_not_reopen_the_run(run, ending, options):
    assert "waits on the bus" in run.amend(*options)
    run.end(ending)
    standing = run.record_orders()
    assert (standing.ending, standing.orders) == (ending, 1)


@pytest.mark.parametrize("late", [0, 1])
def test_stop_ends_the_run_with_the_round_that_is_under_way(run, late):
    run.amend("--stop")
    for _ in range(late):
        run.play(1.0)
        run.next("open")
    assert run.record_orders().ending is None
    run.play(2.0)
    assert (run.state.standing.ending, run.state.standing.committed) == (Ending.FINISHED, 2 + late)


def test_stop_undoes_more_rounds_that_still_wait(run):
    run.end(Ending.STOPPED_EARLY)
    assert "goes on once its agents start" in run.amend("--rounds", 9)
    run.amend("--stop")
    standing = run.record_orders()
    assert standing.ending and (standing.rounds, standing.orders) == (standing.committed, 2)


@pytest.mark.parametrize("ending", ENDINGS[:-1])
@pytest.mark.parametrize("options", [(), ("--deadline", "silence=3")])
def test_only_more_rounds_reopen_a_run_that_ended_well(run, ending, options):
    run.end(ending)
    if options:
        assert "goes on" not in run.amend(*options)
    else:
        assert "add --rounds" in run.amend(*options, code=2)
    assert run.record_orders().ending is ending
    run.amend(*options, "--rounds", 1000)
    assert run.record_orders().ending is None


@pytest.mark.parametrize("options", [(), ("--deadline", "silence=3")])
def test_any_amendment_lets_a_failed_run_go_on(run, options):
    run.end(Ending.TOO_MANY_SKIPS)
    assert "goes on once its agents start" in run.amend(*options)
    standing = run.record_orders()
    assert (standing.ending, standing.rounds) == (None, 1000)


def test_patience_is_not_reset_unasked(run):
    run.amend("--deadline", "silence=3")
    assert run.record_orders().deadlines.silence == 3
    run.play(0.1)
    assert "Nothing was ordered" in run.amend()
    run.amend("--deadline", "silence=4")
    standing = run.record_orders()
    assert (standing.deadlines.silence, standing.rounds_since_best) == (4, 1)


def test_a_deadline_is_given_once(run):
    twice = ("--deadline", "silence=3", "--deadline", "silence=4")
    assert "`silence` is given two" in run.amend(*twice, code=2)
    assert "--deadline takes KEY=VALUE" in run.amend("--deadline", "30", code=2)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--proofs",), "founded without proofs"),
        (("--outlier-ratio", 50), "announce no lengths"),
        (("--outlier-ratio", 1), "inf turns the rule off"),
        (("--outlier-ratio", "nan"), "`outlier_ratio`"),
    ],
)
def test_a_safeguard_that_cannot_be_is_refused(run, options, complaint):
    assert complaint in run.amend(*options, code=2)
    assert run.record_orders().orders == 0


@pytest.fixture
def guarded(run):
    """The same run, as if it had been founded with lengths and with proofs in reserve."""
    charter = replace(run.state.charter, rules=replace(run.state.rules, proofs="auto"))
    run.chain = dataclasses.replace(
        run.chain, state=dataclasses.replace(run.state, charter=charter)
    )
    return run


def test_safeguards_change_nothing_else_and_are_not_ordered_twice(guarded):
    before = guarded.state.standing
    guarded.amend("--outlier-ratio", 50, "--proofs")
    assert "already" in guarded.amend("--outlier-ratio", 50, "--proofs")
    assert guarded.record_orders() == replace(before, outlier_ratio=50, proofs_on=True, orders=1)
    guarded.amend("--outlier-ratio", "inf")
    standing = guarded.record_orders()
    assert (standing.outlier_ratio, standing.proofs_on) == (float("inf"), True)


@pytest.mark.parametrize("ending", [Ending.BUDGET_SPENT, Ending.TOO_MANY_SKIPS])
def test_a_safeguard_reopens_only_a_run_that_has_failed(guarded, ending):
    guarded.end(ending)
    guarded.amend("--proofs")
    standing = guarded.record_orders()
    assert (standing.proofs_on, standing.ending) == (True, None if ending.failed else ending)


def test_a_wrong_deadline_keeps_the_safeguard_back_too(guarded):
    assert "silence" in guarded.amend("--proofs", "--deadline", "silence=0", code=2)
    assert guarded.record_orders().orders == 0
