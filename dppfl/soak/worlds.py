"""Draws a scenario from a seed. Most are small, and each has only some of the faults."""

import math
import random
from typing import Any, get_args

from dppfl.schemas.settings.scenario import CheatKind, Faults, Scenario, Timing
from dppfl.schemas.wire.rules import SMALLEST_COHORT, Deadlines, Rules, ServerStep
from dppfl.soak.simulator.task import LARGEST_CHANGE


def draw_scenario(seed: int) -> Scenario:
    dice = random.Random(f"world {seed}")
    [sizes] = dice.choices([(3, 8), (9, 20), (21, 50)], [85, 14, 1])
    clients = dice.randint(*sizes)
    silence = dice.choice((4.0, 10.0, 10.0))
    delay, train = 10 ** dice.uniform(-2.5, -0.8), silence * 10 ** dice.uniform(-2, -0.3)
    if dice.random() < 0.03:
        train = 5 * silence

    # Small crowds need nearly everyone, so in rough weather few rounds would come to their proofs.
    roughness = dice.choice((0.2, 1))

    def rate(most: float, how_often: float = 0.5) -> float:
        # With every fault on at once, few rounds would get far enough to meet the rare ones.
        return dice.uniform(0, most) if dice.random() < how_often else 0.0

    def outages(most: float, how_often: float = 0.5) -> float:
        return roughness * rate(most, how_often)

    lying = rate(0.25, 0.4)
    names = [f"client-{index}" for index in range(clients)]
    cheats = {
        name: dice.choice(get_args(CheatKind))
        for name in dice.sample(names, dice.choices((0, 1, 2), (75, 21, 4))[0])
    }
    # A client that beats and never announces is awaited for as long as training may take.
    train_cap = 2 * train + silence if lying or cheats or dice.random() < 0.5 else None
    return Scenario(
        clients=clients,
        rounds=dice.randint(2, 4),
        rules=_draw_rules(dice, seed, clients),
        deadlines=Deadlines(
            silence=silence,
            join=2 * silence,
            train=train_cap,
            escrow=2 * silence,
            upload=3 * silence,
            recover=3 * silence,
        ),
        willingness={
            name: {other: dice.randint(0, 2) for other in dice.sample(names, 3)}
            for name in (names if dice.random() < 0.6 else ())
        },
        dropout=outages(0.3),
        member_dropout=outages(0.4),
        ledger=dice.choice(("embedded", "embedded", "fabric")),
        bus_partitions=dice.randint(1, 4),
        timing=Timing(
            delay=delay,
            delay_p99=min(delay * 10 ** dice.uniform(0.3, 2.3), silence),
            train=train,
            train_p99=train * dice.uniform(1, 4),
            vector=10 ** dice.uniform(-2.5, -0.3),
        ),
        faults=Faults(
            loss=rate(0.3),
            duplicates=rate(0.5),
            forgery=rate(0.3),
            unknown_outcome=rate(0.4),
            crash=outages(0.35, 0.7),
            pause=outages(0.15),
            partition=outages(0.15),
            lying=lying,
            task_failure=rate(0.15, 0.2),
            odd_update=rate(0.4, 0.35),
            ledger_outage=rate(0.5, 0.3),
            orders=rate(1.0, 0.35),
            cheats=cheats,
            downtime=silence * 10 ** dice.uniform(-1.3, 0.1),
            clock_skew=dice.choice((0, 0, 5, 3600)),
        ),
    )


def _draw_rules(dice: random.Random, seed: int, clients: int) -> Rules:
    # Nine members can have 126 holder sets, which is slow to simulate for many clients.
    largest = 9 if clients <= 8 and dice.random() < 0.06 else 5
    members = 3 if dice.random() < 0.5 else dice.randint(2, largest)
    cohorts = clients >= SMALLEST_COHORT and dice.random() < (0.5 if clients >= 8 else 0.1)
    cohort_size = dice.randint(SMALLEST_COHORT, min(clients, 5)) if cohorts else None
    safeguards = _draw_safeguards(dice, cohort_size or clients)
    has_range = safeguards["field"] == "compact" or dice.random() < 0.1
    return Rules(
        **safeguards,
        seed=seed,
        members=members,
        threshold=2 if dice.random() < 0.5 else dice.randint(2, members),
        min_clients=dice.choice((None, None, 3, dice.randint(3, clients))),
        range=LARGEST_CHANGE if has_range else None,
        weighting=dice.choice(("equal", "equal", "samples")),
        server=ServerStep(
            optimizer=dice.choice(("average", "average", "momentum", "adam")),
            learning_rate=dice.choice((None, None, 0.5)),
        ),
        third_member_score=dice.randint(1, 5),
        max_skips=dice.choice((2, 30, 30)),
        patience=dice.choice((None, None, None, None, 2)),
        cohort_size=cohort_size,
    )


def _draw_safeguards(dice: random.Random, largest_crowd: int) -> dict[str, Any]:
    if dice.random() < 0.15:  # All of them off, so that no lengths are announced.
        field = dice.choice(("standard", "standard", "compact"))
        return {"crowd": 1, "proofs": "never", "outlier_ratio": math.inf, "field": field}
    crowd = dice.choice((None, None, None, 1, 1, 2, 3, 3, 3, 4))
    proofs = dice.choice((None, None, "auto", "always", "never"))
    return {
        "crowd": crowd and min(crowd, largest_crowd),
        "proofs": proofs,
        "outlier_ratio": dice.choice((None, None, 8.0, 100.0, math.inf)),
        "clip_ratio": None if proofs == "never" else dice.choice((None, None, None, None, 1, 2)),
        "field": dice.choice(("auto", "auto", "auto", "auto", "standard", "compact")),
    }
