"""Restarts a copy of a member from its disk, and shows it a seal that it must not answer.

The contract never records such a seal, so these are what a forked or rolled-back ledger would show.
"""

from dataclasses import replace as changed

from msgspec.structs import replace

from dppfl.agents.jobs.vector_jobs import SumMasks
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.events import SumRequest
from dppfl.schemas.wire.phases import Stage
from dppfl.soak.invariants.names import ONE_ANSWER
from dppfl.soak.simulator.clock import demand
from dppfl.soak.simulator.host import Host, World
from dppfl.soak.simulator.shared import SharedVerifier, parse_once


def mislead(world: World, host: Host) -> None:
    if host.agent is None:
        return
    state, witness = host.agent.state, world.witness
    number = state.round.number
    if any(job.member == host.name for job in witness.rounds[number].mask_sums):
        fault, shown = "second_seal", _sealed(state, list(state.round.uploads))
    elif state.round.stage is Stage.UPLOAD:
        few = state.roster.cohorts if state.rules.cohort_size else state.round.waves[0]
        clients = [name for name in few[0] if name in state.round.entrants]
        if not 0 < len(clients) < state.quorum:
            return
        fault, shown = "small_seal", _sealed(state, clients)
    elif number - 1 in witness.seals:
        fault, shown = "closed_seal", witness.seals[number - 1]
    else:
        return
    world.conditions.struck[f"fork_{fault}"] += 1
    problem = f"{host.name}, restarted on a forked ledger, answers a {fault.replace('_', ' ')}"
    demand(not _answers(world, host, shown), ONE_ANSWER, problem)


def _sealed(state: State, clients: list[str]) -> State:
    uploads = dict.fromkeys(clients, state.standing.model)  # A member never reads them.
    forked = replace(state.round, stage=Stage.SEALED, seal=bytes(32), uploads=uploads)
    return changed(state, round=forked)


def _answers(world: World, host: Host, state: State) -> bool:
    chain, now, number = Chain(0, b"", state), host.now(), state.round.number
    copy = host.make_agent(chain, SharedVerifier())
    effects = copy.step(chain, now)
    grouped = {entrant.announcement for entrant in state.round.entrants.values()}
    for ready in world.witness.rounds[number].readies:
        is_grouped = parse_once(ready.payload.announcement).digest in grouped
        if is_grouped and not state.roster.parties[ready.sender].revoked:
            effects += copy.step(ready, now)
    request = SumRequest(host.name, 0, state.committee.held_by(host.name)[0], True)
    effects += copy.step(
        world.parties.signers["committer"].sign(request, round=number, sent_ms=0), now
    )
    return any(isinstance(effect, SumMasks) for effect in effects)
