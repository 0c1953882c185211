"""Runs one simulation, with a hand on it."""

from dppfl.schemas.settings.scenario import parse_scenario
from dppfl.soak.report import Report
from dppfl.soak.simulator.clock import Clock
from dppfl.soak.simulator.simulation import Simulation

CI_SEEDS = range(100)


class Drill(Simulation):
    """Five clients, one round and no faults, unless told otherwise. A broken invariant raises."""

    def __init__(self, **settings):
        self.report = Report()
        self.lines = []
        self.clock = Clock(0, self.lines.append)
        defaults = {"clients": 5, "rounds": 1, "timing": {"train": 1}}
        super().__init__(parse_scenario(defaults | settings), 0, self.clock, self.report)

    def when(self, kind, action, after=0.0):
        """Act once, when the ledger first records a decision of this kind."""
        ledger, waiting = self.world.ledger, [action]
        recorded = ledger.on_entry

        def on_entry(decision):
            recorded(decision)
            if isinstance(decision.payload, kind) and waiting:
                self.clock.after(after, waiting.pop())

        ledger.on_entry = on_entry

    def restart(self, *names):
        for name in names:
            self.hosts[name].hinder("down")
            self.hosts[name].vectors.held.clear()
            self.hosts[name].clear("down")

    def records(self):
        """Run to the end, and return each closed round's record."""
        self.run()
        states = [chain.state for chain in self.world.ledger.chains]
        return list({s.record.number: s.record for s in states if s.record}.values())
