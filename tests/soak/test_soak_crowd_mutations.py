"""Removes each rule of the crowd, and of the announced lengths. The simulator must then fail."""

import math
from dataclasses import replace as changed

import pytest
from msgspec.structs import replace
from soak_removals import Removals, cheating, never_refuse, wrap

from dppfl.agents.coordinator import escrow
from dppfl.agents.coordinator import open as opening
from dppfl.agents.coordinator.ready import ReadyRunner
from dppfl.protocol import outliers
from dppfl.protocol.cohorts import Partition
from dppfl.protocol.contract import admission, closing_rules, entrants, round_rules
from dppfl.protocol.contract import apply as contract
from dppfl.protocol.model import encoding, sizes, update
from dppfl.protocol.secure_sum.field import COMPACT, STANDARD
from dppfl.schemas.wire.decisions import Group, Safeguard, Skip
from dppfl.schemas.wire.events import Announcement
from dppfl.schemas.wire.reasons import Refusal
from dppfl.schemas.wire.rules import Rules
from dppfl.soak.invariants import names as broken

removes = Removals()
DROPOUTS = {"clients": 9, "rounds": 5, "dropout": 0.12, "deadlines": {"silence": 2}}
ORDERS = {"clients": 9, "rounds": 8, "proofs": "never", "faults": {"orders": 1}}
ODD = {"rounds": 4, "proofs": "never", "faults": {"odd_update": 0.5}}
AWAY = {"fault": "crash", "agent": "client-0", "round": 1, "phase": "train", "seconds": 60}


# Cohorts that only split


@removes(broken.CROWD, **DROPOUTS)
def a_crowd_sits_out_with_an_absent_client(patch):
    patch.setattr(Partition, "_piece_of", lambda partition, cohort, units: units)


@removes(broken.CROWD, **DROPOUTS | {"clients": 12, "crowd": 4, "dropout": 0.3})
def a_sealed_part_of_a_cohort_is_a_crowd(patch):
    patch.setattr(Partition, "is_short", lambda partition, names: len(names) < 2)


@removes(broken.CROWD, **DROPOUTS)
def a_seal_splits_its_cohorts(patch):
    patch.setattr(Partition, "split_by", lambda partition, sealed: partition)


@removes(broken.EXACT_SUM, weighting="samples")
def a_count_is_fixed_at_its_first_seal(patch):
    def counts(original, state, announced):
        return original(changed(state, roster=replace(state.roster, counts={})), announced)

    wrap(patch, entrants, "_counts", counts)


@removes(broken.ONE_SEAL, clients=31, rounds=1, dropout=0.85, crowd=2, proofs="never")
def a_seal_has_a_tenth_of_the_clients(patch):
    patch.setattr(Rules, "quorum", lambda rules, enrolled: 3)


@removes(broken.CROWD, **ODD)
def a_lone_changer_sits_out(patch):
    patch.setattr(admission, "_odd_ones", lambda *_: [])


@removes(broken.CROWD, **ORDERS)
def newcomers_come_as_a_crowd(patch):
    wrap(patch, Partition, "with_newcomers", lambda f, *given, alone: f(*given, alone=True))


@removes(broken.CROWD, **ORDERS)
def leavers_go_as_a_crowd(patch):
    patch.setattr(Partition, "_require_crowds", lambda *_: None)


@removes(broken.CROWD, **ORDERS)
def an_order_lists_whom_it_exposes(patch):
    def taking_in(original, partition, names):
        return changed(original(partition, names), exposed=partition.exposed)

    wrap(patch, Partition, "_taking_in", taking_in)


@removes(
    broken.CROWD, **ORDERS | DROPOUTS | {"clients": 7, "crowd": 3, "rounds": 12, "dropout": 0.2}
)
def the_exposed_hide_nobody(patch):
    patch.setattr(Partition, "heads", lambda partition, names: len(list(names)))


# Waiting, and giving up


@removes(broken.FREE_WAIT, clients=4, script=[AWAY])
def a_round_waits_for_a_lawful_seal(patch):
    def look(original, runner, now):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(admission, "can_seal", lambda *_: True)
            return original(runner, now)

    wrap(patch, opening.OpenRunner, "_look", look)


@removes(broken.FREE_WAIT, **ORDERS | {"clients": 3, "rounds": 3, "script": [AWAY]})
def a_wait_spends_no_skip(patch):
    def skip(state, event, verifier):
        writes = closing_rules.skip(state, event, verifier)
        skips = state.standing.skips_in_a_row + 1
        return writes | {"standing": replace(writes["standing"], skips_in_a_row=skips)}

    patch.setitem(contract._RULES, Skip, skip)


@removes(broken.PROGRESS, **ORDERS | {"clients": 3, "rounds": 3})
def a_run_ends_when_too_few_are_left(patch):
    patch.setattr(admission, "ended_if_too_few", lambda state, standing: standing)


@removes(
    broken.PROGRESS, faults=cheating("no_announcement"), clients=5, deadlines={"silence": 1000}
)
def the_wait_for_announcements_has_an_end(patch):
    patch.delattr(ReadyRunner, "is_over")


@removes(broken.SPENDING, **DROPOUTS)
def bystanders_pay_for_their_announcements(patch):
    def group(state, event, verifier):
        writes = round_rules.group(state, event, verifier)
        grouped = verifier.one_each(state, event.payload.announcements, Announcement)
        said = {name: announcement.payload for name, announcement in grouped.items()}
        return writes | {"standing": round_rules.with_spending(state, said)}

    patch.setitem(contract._RULES, Group, group)


@removes(broken.SPENDING, clients=4, script=[AWAY | {"agent": "client-1"}])
def a_skipped_round_records_its_spending(patch):
    patch.setattr(escrow, "Skip", lambda reason, dropped, charged: Skip(reason, dropped))


# Lengths


@removes(broken.LENGTHS, **ODD)
def an_outlier_sits_out(patch):
    patch.setattr(admission, "_is_outlier", lambda *_: False)


@removes(broken.LENGTHS, **ODD | {"faults": {"odd_update": 0.3, "lying": 0.1}, "outlier_ratio": 8})
def the_contract_checks_who_is_eligible(patch):
    def group(state, event, verifier):
        is_by_the_rule = all(len(group) <= 3 for group in event.payload.groups)
        with pytest.MonkeyPatch.context() as inner:
            if is_by_the_rule:
                never_refuse(inner, Refusal.WRONG_GROUPING, round_rules)
            return round_rules.group(state, event, verifier)

    patch.setitem(contract._RULES, Group, group)


@removes(broken.LENGTHS, **ODD)
def lengths_are_compared_with_the_median(patch):
    patch.setattr(outliers.statistics, "median_low", max)


@removes(broken.LENGTHS, **ODD | {"rounds": 10, "faults": {"odd_update": 0.5, "orders": 1}})
def an_order_sets_the_outlier_ratio(patch):
    patch.setitem(contract._RULES, Safeguard, lambda *_: {})


@removes(broken.LENGTHS, clip_ratio=1)
def a_long_update_is_shortened(patch):
    wrap(patch, entrants, "shortening", lambda f, ratios, clip_ratio: f(ratios, None))


@removes(broken.LENGTHS, rounds=1)
def a_length_is_rounded_up(patch):
    patch.setattr(sizes, "_MARGIN", 2**-0.5)


# The field and its scales


@removes(broken.FIELD_FITS, faults=cheating("false_peak"))
def a_peak_counts_as_at_most_its_length(patch):
    def finest_scale(original, field, terms, part, values):
        believed = field.bits - 4 - max(term.sizes[part].peak for term in terms)
        return min(original(field, terms, part, values), believed)

    wrap(patch, encoding, "_finest_scale", finest_scale)


@removes(broken.FIELD_FITS, rounds=1)
def a_scale_leaves_room_for_four_bounds(patch):
    patch.setattr(encoding, "_BOUNDS_TO_SPARE", 0)


@removes(broken.FIELD_FITS, rounds=1)
def the_narrow_field_is_used_where_it_suffices(patch):
    patch.setattr(encoding, "_coarsest_scale", lambda *_: math.inf)


@removes(broken.FIELD_FITS, faults=cheating("false_step"))
def every_client_gets_its_step(patch):
    patch.setattr(encoding, "_coarsest_scale", lambda *_: -math.inf)


@removes(broken.FIELD_FITS, rounds=1)
def float64_takes_the_wide_field(patch):
    patch.setattr(encoding, "fields_allowed", lambda *_: (COMPACT, STANDARD))


@removes(broken.FIELD_FITS, rounds=1)
def a_bound_follows_from_its_length(patch):
    wrap(patch, entrants, "bounds_of", lambda f, *given: tuple(2 * each for each in f(*given)))


@removes(broken.EXACT_SUM, weighting="samples", rounds=1)
def unequal_weights_are_blurred(patch):
    patch.setattr(update, "_blur", lambda *_: None)


@pytest.mark.parametrize("rule", removes)
def test_the_simulator_fails_without(rule, monkeypatch):
    removes[rule].must_be_noticed(monkeypatch)
