"""Removes each rule of the proofs of length. The simulator must then fail, and say why."""

from dataclasses import replace as changed

import pytest
from msgspec.structs import replace
from soak_removals import Removals, cheating, never_refuse, wrap

from dppfl.agents.client import Client
from dppfl.agents.jobs.proof_jobs import CheckFindings
from dppfl.agents.member import Member
from dppfl.agents.node import intake
from dppfl.protocol import aggregation, judging
from dppfl.protocol.contract import apply as contract
from dppfl.protocol.contract import closing_rules, proof_rules, round_rules, statements
from dppfl.protocol.secure_sum import proofs
from dppfl.protocol.secure_sum.challenge import NonceScope
from dppfl.protocol.secure_sum.parts import LengthTest
from dppfl.protocol.secure_sum.sums import ZERO_COORDINATES
from dppfl.schemas.wire.decisions import Halt, Safeguard
from dppfl.schemas.wire.envelope import pack
from dppfl.schemas.wire.events import Nonce, RoundKey
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import DropReason, Refusal
from dppfl.schemas.wire.rules import Rules
from dppfl.soak.invariants import names as broken

removes = Removals()
AUTO = {"clients": 6, "crowd": 3}
EVERYONE_AT_THE_LIMIT = {f"client-{index}": "just_too_long" for index in range(3)}
DEADLINES = {"silence": 2, "train": 3, "escrow": 3, "upload": 3, "recover": 3}
LIES = {"rounds": 6, "faults": {"lying": 0.2}, "deadlines": DEADLINES}


# When proofs run


@removes(broken.WITHIN_BOUNDS, **AUTO, faults=cheating("far_too_long"))
def a_sum_over_all_bounds_fails(patch):
    patch.setattr(LengthTest, "holds", True)


@removes(broken.NO_CLIENT_HALTS, **AUTO, faults=cheating("wrong_mask"))
def a_failed_seal_does_not_halt(patch):
    def halt(state, event, verifier):
        return {"round": replace(state.round, stage=Stage.HALTED, halt=event.payload.reason)}

    patch.setitem(contract._RULES, Halt, halt)


@removes(broken.PROOF_ORDER, **AUTO, faults=cheating("wrong_mask"))
def a_failed_seal_turns_proofs_on(patch):
    def halt(state, event, verifier):
        return closing_rules.halt(state, event, verifier) | {"standing": state.standing}

    patch.setitem(contract._RULES, Halt, halt)


@removes(broken.PROOF_ORDER, clients=8, cohort_size=4, crowd=3, faults=cheating("wrong_mask"))
def a_cohort_whose_sum_fails_turns_proofs_on(patch):
    wrap(patch, closing_rules, "_after_commit", lambda f, *a: replace(f(*a), proofs_on=False))


@removes(broken.PROOF_ORDER, **AUTO, rounds=10, faults={"orders": 1})
def an_order_turns_proofs_on(patch):
    patch.setitem(contract._RULES, Safeguard, lambda *_: {})


def auto_stays_auto(patch):
    wrap(patch, Rules, "as_founded", lambda f, *given: replace(f(*given), proofs="auto"))


@removes(broken.PROOF_ORDER, crowd=2)
def a_small_crowd_always_proves(patch):
    auto_stays_auto(patch)


@removes(broken.PROOF_ORDER, **AUTO, clip_ratio=2)
def clipping_always_proves(patch):
    auto_stays_auto(patch)


# The order of the steps


@removes(broken.PROOF_ORDER, **LIES)
def a_seal_follows_its_proofs(patch):
    def expect(original, state, event, stages, wave):
        original(state, event, [*stages, *[Stage.UPLOAD] * (Stage.JUDGED in stages)], wave)

    wrap(patch, round_rules, "expect", expect)


@removes(broken.PROOF_ORDER, rounds=1)
def a_nonce_follows_the_fixed_uploads(patch):
    def advance(original, member):
        original(member)
        if member.state.round.stage is Stage.UPLOAD and not member._nonces_shown:
            member._nonces_shown.add(0)
            member._publish(Nonce(member.state.nonce_scope(0).nonce(member._memory.round_key)))

    wrap(patch, Member, "_advance", advance)


@removes(broken.PROOF_ORDER, **LIES)
def a_nonce_was_committed_to(patch):
    patch.setattr(statements, "check_nonce", lambda *_: None)


@removes(broken.PROOF_ORDER, **LIES)
def a_challenge_has_a_threshold_of_nonces(patch):
    never_refuse(patch, Refusal.TOO_FEW_MEMBERS, proof_rules)


@removes(broken.PROOF_ORDER, rounds=1)
def the_challenge_takes_every_nonce(patch):
    wrap(patch, NonceScope, "challenge", lambda f, scope, fix, nonces: f(scope, fix, {}))


@removes(broken.PROOF_ORDER, faults=cheating("wrong_mask"))
def only_the_barred_publish_their_keys(patch):
    def take_step(original, client, stage, attempt):
        if stage is Stage.TRACING:
            client._publish(RoundKey(attempt.round_key.private_bytes_raw()))
        else:
            original(client, stage, attempt)

    wrap(patch, Client, "_take_step", take_step)


@removes(broken.PROOF_ORDER, crowd=1, faults=cheating("wrong_mask"))
def a_barred_client_is_not_regrouped(patch):
    def split_wave(original, state, dropped):
        complete, left_out = original(state, dropped)
        mates = (n for n, why in state.round.dropped.items() if why is DropReason.ORPHANED)
        return complete, left_out | dict.fromkeys(mates, DropReason.ORPHANED)

    wrap(patch, round_rules, "split_wave", split_wave)


# What a proof hides


@removes(broken.ONLY_THE_SUM, rounds=1)
def a_proof_is_padded(patch):
    wrap(patch, proofs.ProofScope, "_pads", lambda f, *given: [0] * len(f(*given)))


@removes(broken.ONE_MASK, crowd=1, faults=cheating("malformed_proof"))
def a_pad_serves_one_challenge(patch):
    patch.setattr(proofs.ProofScope, "_bound", lambda scope, *said: pack((scope.client, *said)))


@removes(broken.ONLY_THE_SUM, rounds=1)
def each_holder_set_has_pads_of_its_own(patch):
    def announce(original, client, trained):
        entropy, seed = client._entropy, client._entropy(32)
        client._entropy = lambda _: seed
        original(client, trained)
        client._entropy = entropy

    wrap(patch, Client, "_announce", announce)


# What a proof shows


@removes(broken.WITHIN_BOUNDS, faults=cheating("too_long_with_its_proof"))
def a_proof_is_checked(patch):
    patch.setattr(proofs.ProofScope, "is_short", lambda *_: True)


@removes(broken.WITHIN_BOUNDS, faults=cheating("too_long"))
def a_proof_is_linked_to_its_upload(patch):
    patch.setattr(judging, "is_linked", lambda *_: True)


@removes(broken.WITHIN_BOUNDS, faults=cheating("wrong_zero_coordinate"))
def a_link_covers_the_zero_coordinates(patch):
    def without_them(values):
        return [*values[:-ZERO_COORDINATES], *[0] * ZERO_COORDINATES]

    wrap(patch, proofs, "link", lambda f, field, masks, pads: f(field, without_them(masks), pads))
    wrap(patch, judging, "is_linked", lambda f, field, sums, *a: f(field, without_them(sums), *a))


@removes(broken.NO_CLIENT_HALTS, clients=3, faults={"cheats": EVERYONE_AT_THE_LIMIT})
def what_the_proofs_let_pass_fails_no_seal(patch):
    def length_test(original, state, pool):
        return original(changed(state, round=replace(state.round, proves=False)), pool)

    wrap(patch, aggregation, "_length_test", length_test)


# Who is named


@removes(broken.FAIR_NAMING, faults=cheating("wrong_mask"))
def a_barred_group_is_traced(patch):
    patch.setattr(judging._Case, "trace", lambda *_: DropReason.WRONG_MASK)


@removes(broken.FAIR_NAMING, **LIES, members=2)
def one_holder_names_nobody(patch):
    patch.setattr(judging._Answers, "blame", lambda answers, reason: reason)


@removes(broken.FAIR_NAMING, **LIES)
def holders_that_disagree_name_nobody(patch):
    def answers(evidence, subject):
        said = [list(evidence._said[subject, index].values()) for index in range(3)]
        return judging._Answers([each[0] for each in said], True) if all(said) else None

    patch.setattr(judging._Evidence, "answers", answers)


@removes(broken.FAIR_NAMING, **LIES | {"faults": cheating("wrong_mask", lying=0.2), "clients": 4})
def a_published_key_is_checked(patch):
    def take(original, evidence, event):
        if isinstance(event.payload, RoundKey):
            key = judging.X25519PrivateKey.from_private_bytes(event.payload.key)
            evidence.keys[event.sender] = key
        original(evidence, event)

    wrap(patch, judging._Evidence, "_take", take)
    # Either key opens a share. With the mate's first, the victim need not have withheld its own.
    wrap(patch, judging._Case, "_secret", lambda f, case, client, mate: f(case, mate, client))


@removes(broken.FAIR_NAMING, **LIES)
def the_committer_checks_the_findings(patch):
    patch.setattr(CheckFindings, "run", lambda *_: True)


@removes(broken.FAIR_NAMING, **LIES)
def only_findings_name_a_cheat(patch):
    never_refuse(patch, Refusal.WRONG_FINDING, round_rules)


@removes(broken.PROGRESS, **LIES | {"faults": cheating("forged_reason"), "rounds": 10})
def a_decline_gives_only_a_clients_reasons(patch):
    patch.setattr(intake, "GIVEN_BY_A_CLIENT", frozenset(DropReason))


@removes(broken.PROGRESS, **LIES)
def a_complaint_gives_only_a_members_reasons(patch):
    patch.setattr(intake, "FOUND_BY_A_MEMBER", frozenset(DropReason))


@removes(broken.NO_CLIENT_HALTS, clients=5, faults=cheating("wrong_mask"))
def a_cheat_is_benched(patch):
    patch.setattr(closing_rules, "_with_strikes", lambda standing, *_: standing)


@removes(broken.NO_CLIENT_HALTS, clients=5, faults=cheating("no_proof"))
def a_missing_proof_is_a_strike(patch):
    patch.setattr(closing_rules, "BREAKS_GROUP", closing_rules.CHEATED)


@pytest.mark.parametrize("rule", removes)
def test_the_simulator_fails_without(rule, monkeypatch):
    removes[rule].must_be_noticed(monkeypatch)
