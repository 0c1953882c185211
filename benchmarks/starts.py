"""Train from five starting accuracies with the paper's step: one gradient a client a round."""

import itertools
import tempfile
from pathlib import Path

from experiment import PAPER, command_line, federation, mnist_task, plot, print_header, print_row
from safetensors.numpy import save_file

from dppfl import Context

STARTS = (0.0, 0.3, 0.5, 0.7, 0.85)


def starting_models(arguments):
    """Snapshots of slow central training, as each first reaches a validation accuracy."""
    task = mnist_task(arguments, clients=1, steps=2, learning_rate=0.01)
    weights, steps = task.initial_weights(), itertools.count(1)
    for accuracy in STARTS:
        while task.evaluate(weights) < accuracy:
            weights = task.train(weights, Context(0, 1, 1, 0, 1, seed=next(steps)))
        yield weights


def accuracies(task, weights, arguments):
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, start := Path(folder, "start.safetensors"))
        with federation(task, arguments, initial_model=start, **PAPER) as result:
            return [task.test_score(weights), *(each.accuracy for each in result.rounds)]


if __name__ == "__main__":
    arguments = command_line(__doc__, rounds=20).parse_args()
    task = mnist_task(arguments, training="gradient", learning_rate=0.1)
    shown = sorted({min(number, arguments.rounds) for number in (1, 5, 10, 20, arguments.rounds)})
    lines = {}
    print_header("Start", *(f"Round {number}" for number in shown))
    for weights in starting_models(arguments):
        curve = accuracies(task, weights, arguments)
        print_row(*(f"{curve[number]:.2%}" for number in (0, *shown)))
        lines[f"from {curve[0]:.0%}"] = {number: 100 * each for number, each in enumerate(curve)}
    plot(arguments.plot, {"One gradient step a round": lines}, "round", "test accuracy, %")
