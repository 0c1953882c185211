"""Four clients of twenty send huge or reversed updates: no defence, clipping, and the gate."""

import sys

from experiment import (
    SPLITS,
    command_line,
    each_seed,
    federation,
    mnist_task,
    print_header,
    print_row,
)
from figure9 import ATTACKERS, COHORT_SIZE
from figure9_attackers import Poisoned, scaled

import dppfl

POISONERS = ATTACKERS[:4]
FACTORS = (1, 100, -1, -4, -100)  # The first is honest.
DEFENCES = {"none": {}, "clipping": {"clip_ratio": 2}, "gate": {"cohort_size": COHORT_SIZE}}


def final_accuracy(task, arguments, factor, defence):
    """None if the run fails."""
    poisoned = Poisoned(task, scaled(factor), POISONERS if factor != 1 else ())
    try:
        with federation(poisoned, arguments, **DEFENCES[defence]) as result:
            return result.accuracy
    except dppfl.RunError as error:  # The weights overflowed, or no cohort was ever accepted.
        print(error, file=sys.stderr)
        return None


def cell(accuracies):
    return ", ".join("run fails" if each is None else f"{each:.2%}" for each in accuracies)


if __name__ == "__main__":
    parser = command_line(__doc__, rounds=10, seeds=[0])
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS))
    parser.add_argument("--defences", nargs="+", choices=DEFENCES, default=list(DEFENCES))
    parser.add_argument("--factors", type=int, nargs="+", default=FACTORS)
    arguments = parser.parse_args()
    print_header("Split", "Updates times", *arguments.defences)
    for split in arguments.splits:
        trials = [(mnist_task(each, **SPLITS[split]), each) for each in each_seed(arguments)]
        for factor in arguments.factors:
            cells = (
                cell(final_accuracy(*trial, factor, defence) for trial in trials)
                for defence in arguments.defences
            )
            print_row(split, factor, *cells)
