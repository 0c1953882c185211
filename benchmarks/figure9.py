"""Twenty clients, of which up to eight tamper with the protocol or poison their updates."""

import itertools
import json
import subprocess
import sys

import numpy as np
from experiment import (
    CLIENTS,
    PAPER,
    SPLITS,
    command_line,
    federation,
    mnist_task,
    plot,
    print_header,
    print_row,
)
from figure9_attackers import POISONS, TAMPERERS, Poisoned, WrongMask, played_by
from grouping_alone import grouping_alone

import dppfl

COHORT_SIZE = 4
# The worst case for cohorts: the first five attackers are each in another one.
ATTACKERS = (1, 5, 9, 13, 17, 3, 7, 11)
AGAINST_A_WRONG_MASK = {
    "the paper's scheme": PAPER,
    "with the hold-out gate": PAPER | {"cohort_size": COHORT_SIZE},
    "the defaults": {},
}


def named_by_audit(folder):
    """Each client that `dppfl audit` names, with its faults."""
    command = [sys.executable, "-m", "dppfl", "audit", folder, "--json"]
    verdict = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {name: set(faults) for name, faults in verdict["misbehaviour"].items()}


def tampered(task, arguments, kinds, count):
    """The final accuracy, and the cells of a table's row."""
    agents = dict(zip(ATTACKERS[:count], itertools.cycle(kinds)))
    deadlines = {"upload": arguments.wait}
    with played_by(agents), federation(task, arguments, deadlines=deadlines, **PAPER) as result:
        named = named_by_audit(result.out)
    found = sum(agent.fault in named.pop(f"client-{i}", ()) for i, agent in agents.items())
    counted = np.mean([len(each.clients) for each in result.rounds if each.committed])
    cells = (f"{result.accuracy:.2%}", f"{counted:.1f}", f"{found} of {count}", len(named))
    return result.accuracy, cells


def unchecked(task, arguments, count):
    for weights in grouping_alone(task, arguments, corrupt=ATTACKERS[:count]):
        # Past this, the next round's training overflows and cannot be encoded.
        if max(np.abs(tensor).max() for tensor in weights.values()) > 1e6:
            break
    return task.test_score(weights)


def wrongly_masked(task, arguments, settings):
    try:
        with played_by({ATTACKERS[0]: WrongMask}), federation(task, arguments, **settings) as run:
            return f"{run.accuracy:.2%}", ", ".join(named_by_audit(run.out)) or "nobody"
    except dppfl.RunError as error:
        return str(error).partition(".")[0], "nobody"


def tampering(arguments):
    task = mnist_task(arguments, **SPLITS[arguments.split])
    lines = {"full system": {}, "grouping alone, corrupt uploads": {}}
    print_header("Tamperers", "Accuracy", "Clients counted", "Named", "Wrongly named", "Unchecked")
    for count in (0, *arguments.attackers):
        accuracy, cells = tampered(task, arguments, TAMPERERS.values(), count)
        bare = unchecked(task, arguments, count)
        print_row(f"{count}, mixed" if count else "none", *cells, f"{bare:.2%}")
        for line, value in zip(lines.values(), (accuracy, bare), strict=True):
            line[count] = 100 * value
    most = max(arguments.attackers)
    for name, kind in TAMPERERS.items():
        print_row(f"{most}, {name}", *tampered(task, arguments, [kind], most)[1], "")

    print_header("One client with a wrong mask", "Result", "Named")
    for label, settings in AGAINST_A_WRONG_MASK.items():
        print_row(label, *wrongly_masked(task, arguments, settings))
    return {"Tampering": lines}


def poisoned(task, arguments, poison, count, cohort_size):
    """The final accuracy, and how the gate did."""
    attackers = ATTACKERS[:count]
    try:
        poisoned_task = Poisoned(task, poison, attackers)
        with federation(poisoned_task, arguments, cohort_size=cohort_size, **PAPER) as result:
            rounds = [each for each in result.rounds if each.committed]
    except dppfl.RunError as error:  # The weights overflowed, or no cohort was ever accepted.
        print(error, file=sys.stderr)
        return np.nan, ("", "")
    tainted = {client // COHORT_SIZE for client in attackers}
    accepted = {True: [], False: []}
    for each, first in itertools.product(rounds, range(0, CLIENTS, COHORT_SIZE)):
        accepted[first // COHORT_SIZE in tainted].append(first in each.clients)
    passed, refused = sum(accepted[True]), accepted[False].count(False)
    verdicts = (f"{passed} of {len(accepted[True])}", f"{refused} of {len(accepted[False])}")
    return result.accuracy, verdicts


def poisoning(arguments):
    task = mnist_task(arguments, **SPLITS[arguments.split])
    panels = {"Poisoning, undefended": {}, "Poisoning, with cohorts": {}}
    print_header(
        "Poison", "Clients", "Undefended", "Cohorts", "Poisoned accepted", "Honest rejected"
    )

    def compare(name, count):
        bare, _ = poisoned(task, arguments, POISONS.get(name), count, None)
        gated, verdicts = poisoned(task, arguments, POISONS.get(name), count, COHORT_SIZE)
        cells = ("run fails" if np.isnan(each) else f"{each:.2%}" for each in (bare, gated))
        print_row(name, count, *cells, *verdicts)
        return 100 * bare, 100 * gated

    clean = compare("none", 0)
    for name in POISONS:
        results = {0: clean} | {count: compare(name, count) for count in arguments.attackers}
        for side, lines in enumerate(panels.values()):
            lines[name] = {count: pair[side] for count, pair in results.items()}
    return panels


if __name__ == "__main__":
    halves = {"tampering": tampering, "poisoning": poisoning}
    parser = command_line(__doc__, rounds=10)
    parser.add_argument("half", choices=halves)
    parser.add_argument("--split", choices=SPLITS, default="IID")
    parser.add_argument("--attackers", type=int, nargs="+", choices=range(1, 9), default=[2, 4, 8])
    parser.add_argument(
        "--wait", type=float, default=5, help="seconds that a round waits for a missing upload"
    )
    arguments = parser.parse_args()
    panels = halves[arguments.half](arguments)
    plot(arguments.plot, panels, "misbehaving clients of 20", "test accuracy, %")
