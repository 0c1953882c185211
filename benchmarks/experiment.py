"""What the commands behind docs/experiments.md and docs/cohorts.md share."""

import argparse
import math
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
# Broken groups are regrouped, and no client announces or proves a length.
PAPER = {"crowd": 1, "field": "standard", "proofs": "never", "outlier_ratio": math.inf}
CROWDS = {"default": {}, "crowd = 1": {"crowd": 1}}


def command_line(description, *, rounds=None, seeds=None):
    """An experiment that trains names its usual `rounds`. One that pools `seeds` has no plot."""
    parser = argparse.ArgumentParser(description=description)
    if seeds:
        parser.add_argument("--seeds", type=int, nargs="+", default=seeds)
    else:
        parser.add_argument("--plot", type=Path, help="draw the result here (needs matplotlib)")
    if rounds:
        parser.add_argument("--data", type=Path, help="MNIST's IDX files; else the bundled sample")
        parser.add_argument("--rounds", type=int, default=rounds)
    if rounds and not seeds:
        parser.add_argument("--seed", type=int, default=0)
    return parser


def each_seed(arguments):
    return [argparse.Namespace(**vars(arguments), seed=seed) for seed in arguments.seeds]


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
    # Nobody drops out unasked, however busy the machine. But a round waits this long for those
    # that are asked to.
    silence = 0.5 if settings.get("dropout") else 120
    with tempfile.TemporaryDirectory() as folder:
        yield dppfl.run(
            task,
            clients=CLIENTS,
            rounds=arguments.rounds,
            seed=arguments.seed,
            out=Path(folder, "run"),
            progress=False,
            deadlines={"silence": silence, "join": silence} | (deadlines or {}),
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
