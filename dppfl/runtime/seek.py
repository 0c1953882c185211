"""Finds the oldest model that is still needed, so that a newcomer skips those before it."""

import contextlib

from dppfl.agents.node.chunks import is_chunk
from dppfl.agents.node.intake import Intake
from dppfl.bus.interface import Bus
from dppfl.runtime.reading import read_between
from dppfl.schemas.wire.events import NewModel
from dppfl.schemas.wire.topics import Topic

COMMITS = (Topic.COMMIT, 0)


async def position_of_model(bus: Bus, intake: Intake, start: int) -> int:
    """Where to read from instead of `start`. A broker's positions count records."""
    model = intake.chain.state.standing.result  # The current model is this one, or follows it.
    if model.round == 0:
        return start
    end = (await bus.ends([Topic.COMMIT]))[COMMITS]
    span = 2 * (model.chunks + 1)
    while end - start > 2 * span:
        tail = read_between(bus, {COMMITS: end - span}, {COMMITS: end})
        async with contextlib.aclosing(tail) as records:
            async for record in records:
                event = (
                    None if is_chunk(record.value) else intake.screen(Topic.COMMIT, record.value)
                )
                # An earlier header is no use: with two committers, it may follow the wanted one.
                if event is not None and event.payload == NewModel(model):
                    return record.position
        span *= 4
    return start
