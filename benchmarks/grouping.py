"""Time the grouping rule against the number of clients: the paper's figure 6."""

import random
import statistics
import time
from decimal import Decimal

from experiment import command_line, plot, print_header, print_row

from dppfl.protocol.grouping import form_groups
from dppfl.schemas.wire.rules import Rules

COUNTS = (12, 24, 102, 300, 1002, 3000, 9996)  # Each splits evenly into pairs and into triples.
WISHES_EACH = 10
REPEATS = 5


def circles(names, size):
    """Everyone wants the others of its circle, so the groups come out in this size."""
    return {
        name: {mate: 2 for mate in names[index - index % size :][:size] if mate != name}
        for index, name in enumerate(names)
    }


def at_random(names, chance):
    return {
        name: {other: chance.randint(1, 2) for other in chance.sample(names, WISHES_EACH)}
        for name in names
    }


def milliseconds(reputation, willingness, sizes):
    taken, third_member_score = [], Rules().third_member_score
    for _ in range(REPEATS):
        began = time.thread_time()
        groups = form_groups(reputation, willingness, third_member_score)
        taken.append(time.thread_time() - began)
    assert sorted(name for group in groups for name in group) == sorted(reputation)
    assert set(map(len, groups)) <= sizes
    return 1000 * statistics.median(taken)


if __name__ == "__main__":
    arguments = command_line(__doc__).parse_args()
    chance = random.Random(0)
    lines = {"Pairs": {}, "Triples": {}, "Ten random wishes each": {}, "No wishes": {}}
    print_header("Clients", *lines)
    for count in COUNTS:
        names = [f"client-{index}" for index in range(count)]
        chance.shuffle(names)
        reputation = {name: round(Decimal(chance.random()), 12) for name in names}
        cases = (
            (circles(names, 2), {2}),
            (circles(names, 3), {3}),
            (at_random(names, chance), {2, 3}),
            ({}, {3}),
        )
        for line, case in zip(lines.values(), cases, strict=True):
            line[count] = milliseconds(reputation, *case)
        print_row(f"{count:,}", *(f"{line[count]:.2f} ms" for line in lines.values()))
    plot(arguments.plot, {"Grouping": lines}, "clients", "milliseconds", log=True)
