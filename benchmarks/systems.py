"""Centralised training, grouping alone and the full system: the paper's figure 10."""

import numpy as np
from experiment import (
    PAPER,
    SPLITS,
    TRAINING,
    command_line,
    context,
    federation,
    mnist_task,
    plot,
    print_header,
    print_row,
)
from grouping_alone import grouping_alone


def centralised(arguments):
    """One party holds all the clients' images, and a round is one epoch over them."""
    # A federation averages its clients' noise away. Alone, the learning rate has to fall.
    task = mnist_task(arguments, clients=1, schedule="cosine", **TRAINING)
    weights = task.initial_weights()
    for number in range(1, arguments.rounds + 1):
        weights = task.train(weights, context(0, 1, number, arguments))
        yield task.test_score(weights)


if __name__ == "__main__":
    arguments = command_line(__doc__, rounds=20).parse_args()
    central, panels = list(centralised(arguments)), {}
    print_header("Split", "Centralised", "Grouping alone", "Full system", "Weights that differ")
    for name, split in SPLITS.items():
        task = mnist_task(arguments, **split)
        grouped = list(grouping_alone(task, arguments))
        with federation(task, arguments, **PAPER) as result:
            curves = {
                "centralised": central,
                "grouping alone": [task.test_score(weights) for weights in grouped],
                "full system": [each.accuracy for each in result.rounds],
            }
        differing = sum(np.sum(result.weights[key] != last) for key, last in grouped[-1].items())
        print_row(name, *(f"{curve[-1]:.2%}" for curve in curves.values()), differing)
        panels[name] = {
            label: {number: 100 * accuracy for number, accuracy in enumerate(curve, 1)}
            for label, curve in curves.items()
        }
    plot(arguments.plot, panels, "round", "test accuracy, %")
