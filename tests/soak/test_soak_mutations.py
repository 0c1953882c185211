"""Removes each safety rule in turn. The simulator's ordinary worlds must then fail, and say why."""

import hashlib
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
from soak_removals import Removals, never_refuse, wrap

from dppfl.agents import client
from dppfl.agents.base import Note, Remember
from dppfl.agents.client import Client
from dppfl.agents.committer import Committer
from dppfl.agents.coordinator import Coordinator
from dppfl.agents.member import Member
from dppfl.agents.node import commands, intake
from dppfl.agents.node.bookmark import Bookmark
from dppfl.agents.node.chunks import Assembler
from dppfl.agents.node.node import Node
from dppfl.agents.node.outbox import Outbox
from dppfl.protocol.contract import apply as contract
from dppfl.protocol.contract import closing_rules, round_rules, statements
from dppfl.protocol.contract.state import written
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.contract.values import Standing
from dppfl.protocol.secure_sum import masks, shares
from dppfl.schemas.wire import envelope
from dppfl.schemas.wire.decisions import Retime, Seal, Stop
from dppfl.schemas.wire.envelope import Event, pack
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require
from dppfl.schemas.wire.topics import Topic
from dppfl.soak.invariants import names as broken
from dppfl.soak.simulator.host import Host

removes = Removals()
DEADLINES = {"silence": 2, "train": 3, "escrow": 3, "upload": 3, "recover": 3}
# The random worlds meet these faults too seldom at the right step for a quick test.
PLAIN = {"crowd": 1, "proofs": "never", "rounds": 6, "deadlines": DEADLINES}
SLOW = {"timing": {"train": 5}, "deadlines": {"silence": 2}}
LIES = PLAIN | {"faults": {"lying": 0.3}}
CRASHES = PLAIN | {"faults": {"crash": 0.3, "downtime": 1}}
ORDERS = PLAIN | {"faults": {"orders": 1}}


def crash(agent, phase, **when):
    return {"fault": "crash", "agent": agent, "round": 1, "phase": phase, "seconds": 0.1} | when


# Rule 1: what a member answers


@removes(broken.ONE_ANSWER)
def only_a_seal_read_from_the_ledger(patch):
    def receive(original, member, event):
        if not isinstance(event.payload, Seal):
            return original(member, event)
        try:
            member.state = written(
                member.state, contract.apply(member.state, event.raw, Verifier())
            )
        except RefusedError:
            return None

    patch.setattr(Member, "listens_to", (*Member.listens_to, Seal))
    wrap(patch, Member, "_receive", receive)


@removes(broken.ONE_ANSWER, **LIES)
def only_one_seal_a_round(patch):
    patch.setattr(Member, "_may_answer", lambda m: len(m.state.round.uploads) >= m.state.quorum)


@removes(broken.ONE_ANSWER, **LIES)
def only_with_min_clients(patch):
    patch.setattr(Member, "_may_answer", lambda m: m._memory.seal in (None, m.state.round.seal))


@removes(broken.ONE_ANSWER, **LIES)
def never_for_a_closed_round(patch):
    # The key is gone from the disk that the simulator inspects, but the member can get it back.
    backups = {}

    def remember(original, member, memory):
        if memory:
            backups[member.signer.federation, member.name, memory.round] = memory
        original(member, memory)

    def begin_round(original, member):
        original(member)
        member._memory = backups.get((member.signer.federation, member.name, member._round))

    wrap(patch, Member, "_remember", remember)
    wrap(patch, Member, "_begin_round", begin_round)


# Rule 2: what a member stores


def stores_only(patch, is_stored):
    def remember(original, member, memory):
        if is_stored(member, memory):
            original(member, memory)
        member._memory = memory

    wrap(patch, Member, "_remember", remember)


@removes(broken.ONE_ANSWER)
def key_is_stored_before_it_is_announced(patch):
    stores_only(patch, lambda _, memory: memory is None or memory.seal)


@removes(broken.ONE_ANSWER, **LIES)
def seal_is_stored_before_it_is_answered(patch):
    stores_only(patch, lambda _, memory: memory is None or not memory.seal)


@removes(broken.NO_SECRETS)
def key_is_erased_when_the_round_closes(patch):
    stores_only(patch, lambda _, memory: memory)


@removes(broken.NO_SECRETS, **SLOW, script=[crash("member-0", "recover", seconds=6)])
def key_is_erased_after_a_restart(patch):
    stores_only(patch, lambda member, memory: memory or hasattr(member, "_seeds"))


@removes(broken.NO_SECRETS)
def seeds_never_touch_disk(patch):
    def take_escrow(original, member, *arguments):
        original(member, *arguments)
        seeds = [list(held.values()) for held in member._seeds.values()]
        member._effects += [Remember(pack(seeds)), Remember(pack(member._memory))]

    wrap(patch, Member, "_take_escrow", take_escrow)


# Rule 3: a mask covers one update


@removes(broken.ONE_MASK)
def a_mask_is_drawn_anew(patch):
    def stream_seed(scope, holder_set, seed):
        return hashlib.sha256(f"{scope.client} {holder_set}".encode()).digest()

    patch.setattr(masks.MaskScope, "stream_seed", stream_seed)


@removes(broken.ONE_SEAL, **LIES)
def an_upload_matches_its_announcement(patch):
    def check_upload(state, upload):
        grouped = upload.wave == state.round.wave and upload.sender in state.group_of
        require(grouped, Refusal.BAD_STATEMENT)

    patch.setattr(Client, "_grouped_attempt", lambda c: c.name in c.state.group_of and c._attempt)
    patch.setattr(statements, "check_upload", check_upload)


# Rule 4: restarts, and one decision a step


@removes(broken.ONE_SEAL, **LIES)
def one_decision_a_step(patch):
    def expect(state, event, stages, wave):
        again = state.round.stage is Stage.SEALED or Stage.OPENING in stages
        in_round = event.round == state.round.number and state.standing.ending is None
        require(in_round and (again or state.round.stage in stages), Refusal.WRONG_STEP)

    for module in (round_rules, closing_rules):
        patch.setattr(module, "expect", expect)


def forgets_the_log(patch, agent_class):
    def receive(original, agent, given):
        if not isinstance(given, Event) or given.raw not in agent.before_its_time:
            original(agent, given)

    def make_agent(original, host, *arguments):
        agent, broker = original(host, *arguments), host._world.broker
        logs = broker.partitions(topic for topic in broker.logs if topic is not Topic.OPERATOR)
        if isinstance(agent, agent_class):
            agent.before_its_time = {r for log in logs for r in log.records if type(r) is bytes}
        return agent

    wrap(patch, Host, "make_agent", make_agent)
    wrap(patch, agent_class, "_receive", receive)


@removes(broken.PROGRESS, **PLAIN, script=[crash("coordinator", "open", after=0.1)])
def the_coordinator_rebuilds_from_the_log(patch):
    forgets_the_log(patch, Coordinator)


@removes(broken.PROGRESS, rounds=1, script=[crash("committer", "train", after=0.2, seconds=2)])
def the_committer_rebuilds_from_the_log(patch):
    forgets_the_log(patch, Committer)


# Rule 5: bad events change nothing


@removes(broken.BAD_EVENTS)
def signatures_are_checked(patch):
    patch.setattr(envelope, "signature_holds", lambda *_: True)


@removes(broken.BAD_EVENTS)
def events_are_bound_to_the_federation(patch):
    never_refuse(patch, Refusal.FOREIGN, intake, statements)


@removes(broken.BAD_EVENTS)
def roles_are_checked(patch):
    never_refuse(patch, Refusal.WRONG_ROLE, statements)


@removes(broken.BAD_EVENTS)
def duplicates_are_dropped(patch):
    never_refuse(patch, Refusal.DUPLICATE, intake)


@removes(broken.BAD_EVENTS)
def stale_events_are_dropped(patch):
    never_refuse(patch, Refusal.STALE, intake)


# Rule 6: no secret gets out


@removes(broken.NO_SECRETS)
def envelopes_are_encrypted(patch):
    def unchanged(data, key, info):
        return data

    patch.setattr(masks, "_SUITE", SimpleNamespace(encrypt=unchanged, decrypt=unchanged))


def logs_when_masking(patch, what):
    def mask(original, client, attempt):
        client._effects.append(Note("masking", {"detail": what(attempt)}))
        original(client, attempt)

    wrap(patch, Client, "_mask", mask)


@removes(broken.NO_SECRETS)
def no_seed_is_logged(patch):
    logs_when_masking(patch, lambda attempt: attempt.seeds[0].hex())


@removes(broken.NO_SECRETS)
def no_update_is_logged(patch):
    logs_when_masking(patch, lambda attempt: attempt.local.flat[0].tolist())


# Shares, masks and the seal


@removes(broken.ONE_MASK)
def each_pair_has_a_stream(patch):
    patch.setattr(shares.Wave, "share_seeds", lambda *_: ([], []))


@removes(broken.ONE_MASK, **PLAIN, dropout=0.3)
def shares_differ_by_wave(patch):
    def share_seed(wave, secret, sender, recipient):
        return shares.derive(secret, wave.round, sender, recipient)

    patch.setattr(shares.Wave, "share_seed", share_seed)


@removes(broken.ONLY_THE_SUM)
def fewer_than_the_threshold_lack_a_seed(patch):
    patch.setattr(masks.Committee, "held_by", lambda c, _: list(range(len(c.holder_sets))))


@removes(broken.ONE_SEAL, **LIES)
def only_complete_groups_are_sealed(patch):
    never_refuse(patch, Refusal.WRONG_GROUPING, round_rules)


@removes(broken.ONE_SEAL, **LIES)
def a_seal_has_min_clients(patch):
    never_refuse(patch, Refusal.TOO_FEW_CLIENTS, round_rules)


@removes(broken.EXACT_SUM)
def the_sum_is_exact(patch):
    def announce(original, client, trained):
        original(client, trained)
        nudged = type(trained.local)(trained.local.layout, trained.local.data.copy())
        nudged.flat[0][0] += 2**-29
        object.__setattr__(client._attempt, "local", nudged)

    wrap(patch, Client, "_announce", announce)


@removes(broken.BEST_MODEL)
def the_result_is_the_best_model(patch):
    patch.setattr(Standing, "result", property(lambda standing: standing.model))


@removes(broken.BEST_MODEL)
def parties_keep_the_best_model(patch):
    patch.setattr(Standing, "kept", Standing.carried)


@removes(broken.SPENDING)
def the_ledgers_record_binds_a_client(patch):
    wrap(patch, client, "context_for", lambda f, *given: replace(f(*given), privacy_recorded=None))


@removes(broken.SPENDING)
def the_ledger_records_each_accounts_order(patch):
    def with_spending(original, *given):
        return msgspec.structs.replace(original(*given), privacy_orders=msgspec.UNSET)

    wrap(patch, round_rules, "with_spending", with_spending)


@removes(broken.SPENDING)
def a_private_client_announces_no_score(patch):
    wrap(patch, Client, "_announce", lambda f, c, trained: f(c, replace(trained, accuracy=0.5)))


@removes(broken.ORDERS, **ORDERS)
def a_stop_ends_the_run(patch):
    patch.setitem(contract._RULES, Stop, lambda *_: {})


@removes(broken.ORDERS, **ORDERS)
def a_retiming_sets_the_deadlines(patch):
    patch.setitem(contract._RULES, Retime, lambda *_: {})


@removes(broken.BOUNDED_MEMORY)
def closed_rounds_are_forgotten(patch):
    patch.setattr(Verifier, "forget_before", lambda *_: None)


# The node


@removes(broken.ONE_ANSWER)
def the_node_persists_before_it_sends(patch):
    def take_commands(original, node):
        return sorted(original(node), key=lambda command: isinstance(command, commands.Store))

    wrap(patch, Node, "take_commands", take_commands)


@removes(broken.PROGRESS, **CRASHES)
def the_bookmark_skips_no_event(patch):
    def passed(original, bookmark, record, event):
        original(bookmark, record._replace(position=record.next_position), event)

    wrap(patch, Bookmark, "passed", passed)


@removes(broken.PROGRESS, **CRASHES)
def the_node_loses_no_timer(patch):
    def step(original, node, agent, given, now):
        original(node, agent, given, now)
        if given is None and isinstance(agent, Coordinator):
            node._timers.clear()

    wrap(patch, Node, "_step", step)


@removes(broken.PROGRESS, "unknown_outcome")
def the_node_submits_again_without_an_answer(patch):
    patch.setattr(Outbox, "unanswered", Outbox.delivered)


@removes(broken.NO_CRASH)
def a_job_waits_for_its_vectors(patch):
    patch.setattr(Node, "_start_job", lambda node, run: node._commands.append(run))


@removes(broken.BOUNDED_MEMORY, **LIES | {"clients": 12, "faults": {"lying": 0.6}})
def unfinished_vectors_are_given_up(patch):
    patch.setattr(Assembler, "give_up", lambda *_: None)


def never_asks(patch, kind):
    wrap(patch, Node, "take_commands", lambda f, node: [c for c in f(node) if type(c) is not kind])


@removes(broken.BOUNDED_MEMORY)
def the_bookmark_moves_on(patch):
    never_asks(patch, commands.SaveBookmark)


@removes(broken.BOUNDED_MEMORY)
def closed_rounds_are_deleted(patch):
    never_asks(patch, commands.DropRounds)


@removes(broken.PROGRESS)
def the_committer_finishes(patch):
    patch.setattr(Node, "has_work_for_the_ledger", True)


@pytest.mark.parametrize("rule", removes)
def test_the_simulator_fails_without(rule, monkeypatch):
    removes[rule].must_be_noticed(monkeypatch)
