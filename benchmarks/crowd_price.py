"""What the crowd rule costs under dropouts: clients counted, rounds skipped and accuracy."""

import numpy as np
from experiment import (
    CLIENTS,
    CROWDS,
    SPLITS,
    command_line,
    each_seed,
    federation,
    mnist_task,
    print_header,
    print_row,
)

from dppfl.schemas.wire.reasons import SILENT


def turnout(rounds):
    """How often a client was counted, and how often one was online. Skipped rounds are included."""
    silent = sum(why in SILENT for each in rounds for why in each.dropped.values())
    return sum(len(each.clients) for each in rounds), CLIENTS * len(rounds) - silent


def price(trials, settings):
    """The cells of a table's row, over all seeds."""
    rounds, accuracies = [], []
    for task, arguments in trials:
        with federation(task, arguments, **settings) as result:
            rounds += result.rounds
            accuracies.append(result.accuracy)
    counted, online = turnout(rounds)
    skipped = sum(not each.committed for each in rounds)
    return (
        f"{1 - online / (CLIENTS * len(rounds)):.0%}",
        f"{counted / online:.0%}",
        f"{skipped} of {len(rounds)}",
        f"{np.mean(accuracies):.2%}",
    )


if __name__ == "__main__":
    parser = command_line(__doc__, rounds=20, seeds=[0, 1])
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS))
    parser.add_argument("--dropouts", type=float, nargs="+", default=[0, 0.1, 0.3])
    arguments = parser.parse_args()
    print_header("Split", "Dropout", "Settings", "Silent", "Online counted", "Skipped", "Accuracy")
    for split in arguments.splits:
        trials = [(mnist_task(each, **SPLITS[split]), each) for each in each_seed(arguments)]
        for dropout in arguments.dropouts:
            for label, crowd in CROWDS.items():
                cells = price(trials, crowd | {"dropout": dropout})
                print_row(split, f"{dropout:.0%}", label, *cells)
