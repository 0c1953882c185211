"""The geometry of the report's charts.

Everything is in percent of the plot, so the page can stretch a chart to any width while its labels
stay ordinary text. Rounds count from 1, and each has a column of equal width.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

MOST_DOTS = 60
MOST_BARS = 100
MOST_POINTS = 1000
_TICKS = 5

Label = Callable[[float], str]
Tick = tuple[float, str]  # From the left or from the top.
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Mark:
    name: str
    shape: str  # "line", "dots" or "bars".
    path: str
    colour: int


@dataclass(frozen=True)
class Chart:
    rounds: list[Tick]
    values: list[Tick]
    marks: list[Mark]
    rounds_per_bar: int = 1


def round_ticks(first: int, last: int) -> list[Tick]:
    count = last - first + 1
    step = 1 if count <= 12 else int(_plain_step(count / 6))
    numbers = range(-(-first // step) * step, last + 1, step)
    return [(round(100 * (number - first + 0.5) / count, 2), f"{number:,}") for number in numbers]


def lines(series: Mapping[str, Sequence[float | None]], label: Label) -> Chart | None:
    """One value a round in each series. A line passes over the rounds that have none."""
    known = [value for values in series.values() for value in values if value is not None]
    if not known:
        return None
    rounds = max(map(len, series.values()))
    axis = _Axis(min(known), max(known))
    marks = []
    for colour, (name, values) in enumerate(series.items()):
        points = [
            (100 * (index + 0.5) / rounds, axis.place(value))
            for index, value in enumerate(values)
            if value is not None
        ]
        places = [f"{x:.2f} {y:.2f}" for x, y in _thinned(points)]
        if places:
            marks.append(Mark(name, "line", "M" + "L".join(places), colour))
        if 0 < len(places) <= MOST_DOTS:
            marks.append(Mark(name, "dots", "".join(f"M{place}h0" for place in places), colour))
    return Chart(round_ticks(1, rounds), axis.ticks(label), marks)


def bars(series: Mapping[str, Sequence[float]], label: Label) -> Chart | None:
    """Stacked. In a long run, a bar is the mean of several rounds."""
    if not any(map(any, series.values())):
        return None
    rounds = max(map(len, series.values()))
    size = -(-rounds // MOST_BARS)
    spans = [(start, min(start + size, rounds)) for start in range(0, rounds, size)]
    stacks = [
        [0.0, *itertools.accumulate(statistics.fmean(each[start:end]) for each in series.values())]
        for start, end in spans
    ]
    axis = _Axis(0, max(stack[-1] for stack in stacks))
    marks = []
    for colour, name in enumerate(series):
        boxes = []
        for (start, end), stack in zip(spans, stacks, strict=True):
            column = 100 * (end - start) / rounds
            width = min(0.8 * column, 12)
            left = 100 * start / rounds + (column - width) / 2
            bottom, top = axis.place(stack[colour]), axis.place(stack[colour + 1])
            boxes.append(f"M{left:.2f} {bottom:.2f}V{top:.2f}h{width:.2f}V{bottom:.2f}z")
        marks.append(Mark(name, "bars", "".join(boxes), colour))
    return Chart(round_ticks(1, rounds), axis.ticks(label), marks, size)


class _Axis:
    """Reaches from a round number to a round number."""

    def __init__(self, low: float, high: float) -> None:
        size = max(abs(low), abs(high))
        least_span = size / 1000 if size > 1e-300 else 1.0
        self._step = _plain_step(max(high - low, least_span) / _TICKS)
        self._last = math.ceil(high / self._step - 1e-9)
        self._first = math.floor(low / self._step + 1e-9)
        if self._first == self._last:  # A flat line. Accuracies stay within 0 and 1.
            self._first, self._last = (0, 1) if self._last == 0 else (self._last - 1, self._last)

    def place(self, value: float) -> float:
        return 100 * (self._last - value / self._step) / (self._last - self._first)

    def ticks(self, label: Label) -> list[Tick]:
        values = (count * self._step for count in range(self._first, self._last + 1))
        return [(round(self.place(value), 2), label(value)) for value in values]


def _plain_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)


def _thinned(points: Points) -> Points:
    """Keeps the ends, and each stretch's highest and lowest point: a spike must stay in sight."""
    if len(points) <= MOST_POINTS:
        return points
    size = -(-2 * len(points) // MOST_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = sorted(points[start : start + size], key=lambda point: point[1])
        kept.update((stretch[0], stretch[-1]))
    return sorted(kept)
