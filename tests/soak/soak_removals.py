"""Takes one rule out of the product, and looks for a seed on which the simulator notices."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from dppfl.schemas.settings.scenario import parse_scenario
from dppfl.schemas.wire.reasons import require
from dppfl.soak.simulator.simulation import simulate
from dppfl.soak.worlds import draw_scenario

SMALL = {"clients": 6, "rounds": 2, "timing": {"train": 0.2}, "deadlines": {"upload": 20}}


@dataclass(frozen=True)
class Removal:
    remove: Callable
    noticed_as: str
    mostly_with: str
    settings: dict

    def worlds(self):
        if self.settings:
            return ((parse_scenario(SMALL | self.settings), seed) for seed in range(60))
        drawn = [world for world in map(draw_scenario, range(400)) if world.clients <= 8]
        drawn.sort(key=lambda world: -getattr(world.faults, self.mostly_with))
        return ((world, world.rules.seed) for world in drawn)

    def must_be_noticed(self, patch):
        self.remove(patch)
        noticed = set()
        for world, seed in self.worlds():
            noticed |= {failure.invariant for failure in simulate(world, seed).failures}
            if self.noticed_as in noticed:
                patch.undo()
                assert not simulate(world, seed).failures
                return
        pytest.fail(f"no seed broke '{self.noticed_as}'; broken instead: {noticed or 'nothing'}")


class Removals(dict):
    def __call__(self, noticed_as, mostly_with="forgery", **settings):
        """Without `settings` it tries the random worlds, and first those `mostly_with` a fault."""

        def register(remove):
            self[remove.__name__] = Removal(remove, noticed_as, mostly_with, settings)
            return remove

        return register


def wrap(patch, owner, name, wrapper):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def never_refuse(patch, waived, *modules):
    def lenient(condition, reason, detail=""):
        require(condition or reason is waived, reason, detail)

    for module in modules:
        patch.setattr(module, "require", lenient)


def cheating(kind, **others):
    return {"cheats": {"client-2": kind}, **others}
