"""What a run says of the crowd rule's price is true, whatever its size and its rules."""

import itertools
import re

import pytest
from msgspec.structs import replace
from report_support import patient_run

from dppfl.protocol.contract import admission
from dppfl.protocol.contract.state import written
from dppfl.report.crowds import price_of_the_crowd
from dppfl.schemas.wire.primitives import Role


@pytest.fixture(scope="module")
def founded(tmp_path_factory):
    states = []
    run = patient_run(tmp_path_factory.mktemp("crowds") / "run", clients=3, rounds=1)
    run.audit(on_round=lambda audited: states.append(audited.state))
    return states[0]


def federation(founded, sizes, **rules):
    """With cohorts of these sizes."""
    names = (f"client-{index}" for index in itertools.count())
    cohorts = tuple(tuple(itertools.islice(names, size)) for size in sizes)
    client = founded.roster.parties["client-0"]
    parties = {n: p for n, p in founded.roster.parties.items() if p.role is not Role.CLIENT}
    parties |= {name: client for cohort in cohorts for name in cohort}
    charter = replace(founded.charter, rules=replace(founded.rules, **rules))
    kept = cohorts if charter.rules.keeps_crowds or charter.rules.cohort_size else ()
    roster = replace(founded.roster, parties=parties, cohorts=kept)
    return written(founded, {"charter": charter, "roster": roster})


def needed_in(state):
    return [n for n in state.clients if not admission.can_seal(state, set(state.clients) - {n})]


def later_cohorts(clients, crowd, quorum):
    """The sizes of the cohorts that lawful seals can lead to."""
    found, waiting = set(), [(clients,)]
    while waiting:
        sizes = waiting.pop()
        for index, size in enumerate(sizes):
            for rest in range(crowd, size - crowd + 1) if clients - crowd >= quorum else ():
                split = tuple(sorted((*sizes[:index], *sizes[index + 1 :], size - rest, rest)))
                if clients - rest >= quorum and split not in found:
                    found.add(split)
                    waiting.append(split)
    return found


@pytest.mark.parametrize("crowd", [2, 3, 4])
def test_the_price_is_what_the_contract_charges(founded, crowd):
    for clients in range(max(3, crowd), 14):
        for least in (None, *range(3, clients + 1)):
            rules = {"crowd": crowd, "min_clients": least}
            state = federation(founded, [clients], **rules)
            said = price_of_the_crowd(state)
            needs_all = len(needed_in(state)) == clients
            assert (f"needs all {clients} " in said) == needs_all, said

            counts = set()
            for sizes in later_cohorts(clients, crowd, state.quorum):
                later = federation(founded, sizes, **rules)
                counts.add(len(needed := needed_in(later)))
                assert ("every round needs" in price_of_the_crowd(later)) == bool(needed)
            assert ("may then need" in said) == any(counts), (clients, least, said)
            if number := re.search(r"a particular (\d+)", said):
                assert counts == {int(number[1])}

            without = federation(founded, [clients], crowd=1, min_clients=least).quorum
            assert (f"any {without} would do" in said) == (without < clients)


def test_the_gate_and_a_crowd_of_one_promise_only_what_they_keep(founded):
    assert "can reveal a client's update" in price_of_the_crowd(federation(founded, [9], crowd=1))
    clipped = federation(founded, [9], crowd=3, clip_ratio=2)
    assert "nobody but those whom clip_ratio shortens" in price_of_the_crowd(clipped)
    for crowd in (1, 3):
        one, three = (
            price_of_the_crowd(federation(founded, sizes, crowd=crowd, cohort_size=4))
            for sizes in ([7], [4, 4, 4])
        )
        assert "needs all 7" in one and "the rest of its cohort sits the round out" in three
        assert "crowd = 1" not in one + three
