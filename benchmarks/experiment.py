"""What the commands behind docs/experiments.md share."""

import argparse
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import dppfl
from dppfl.agents.jobs.task_jobs import training_seed

CLIENTS = 20
# Larger batches than the task's own take under half the time, and there are some sixty runs.
TRAINING = {"batch_size": 128, "learning_rate": 0.1}
SPLITS = {"IID": TRAINING, "non-IID": TRAINING | {"split": "dirichlet", "alpha": 0.5}}


def command_line(description, *, rounds=None):
    """An experiment that trains names its usual `rounds`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--plot", type=Path, help="draw the result in this file (needs matplotlib)")
    if rounds:
        parser.add_argument("--data", type=Path, help="MNIST's IDX files; else the bundled sample")
        parser.add_argument("--rounds", type=int, default=rounds)
        parser.add_argument("--seed", type=int, default=0)
    return parser


@cache
def _digits(folder):
    from dppfl.learning.mnist.data import read_folder, read_sample

    return read_folder(folder) if folder else read_sample()


def mnist_task(arguments, *, clients=CLIENTS, **mnist):
    from dppfl.learning.mnist.task import MnistTask
    from dppfl.schemas.settings.task import MnistSettings, TaskSettings

    settings = TaskSettings(mnist=MnistSettings(**mnist))
    digits = _digits(arguments.data)
    return MnistTask(digits, "MNIST", settings, clients=clients, seed=arguments.seed)


def context(client, clients, number, arguments):
    seed = training_seed(arguments.seed, client, number)
    return dppfl.Context(client, clients, number, number - 1, arguments.rounds, seed)


@contextmanager
def federation(task, arguments, *, deadlines=None, **settings):
    """A finished run, whose folder lasts as long as the block."""
    with tempfile.TemporaryDirectory() as folder:
        yield dppfl.run(
            task,
            clients=CLIENTS,
            rounds=arguments.rounds,
            seed=arguments.seed,
            out=Path(folder, "run"),
            progress=False,
            # Nobody drops out here, however busy the machine.
            deadlines={"silence": 120, "join": 120} | (deadlines or {}),
            **settings,
        )


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))


def plot(path, panels, x_label, y_label, *, log=False):
    """`panels` maps each panel's title to its lines, and those map a label to {x: y}."""
    if path is None:
        return
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(1.6 + 3.2 * len(panels), 3.2), layout="constrained")
    [row] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (title, lines) in zip(row, panels.items(), strict=True):
        for (label, points), marker in zip(lines.items(), "ox+^sv", strict=False):
            axes.plot(*zip(*points.items(), strict=True), label=label, marker=marker, ms=4, lw=1)
        axes.set(title=title, xlabel=x_label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if log:
            axes.set(xscale="log", yscale="log")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    row[0].set_ylabel(y_label)
    figure.savefig(path, dpi=90)
