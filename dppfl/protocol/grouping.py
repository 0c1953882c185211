"""Dynamic grouping into pairs and triples, by willingness and reputation."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from decimal import Decimal


def form_groups(
    reputation: Mapping[str, Decimal],
    willingness: Mapping[str, Mapping[str, int]],
    third_member_score: int,
) -> list[tuple[str, ...]]:
    """Group the clients that `reputation` names, of whom there must be two or more."""
    order = sorted(reputation, key=lambda name: (-reputation[name], name.encode()))
    rank = {name: position for position, name in enumerate(order)}
    scores = _pair_scores(willingness, rank)
    free = set(order)

    def best(candidates: Mapping[str, int], at_least: int) -> str | None:
        fit = (name for name, score in candidates.items() if name in free and score >= at_least)
        return min(fit, key=lambda name: (-candidates[name], rank[name]), default=None)

    groups: list[list[str]] = []
    leftovers: list[str] = []
    for initiator in order:
        if initiator not in free:
            continue
        free.remove(initiator)
        partner = best(scores[initiator], 1)
        if partner is None:
            leftovers.append(initiator)
            continue
        free.remove(partner)
        groups.append([initiator, partner])
        if third := best(scores[initiator] + scores[partner], third_member_score):
            free.remove(third)
            groups[-1].append(third)

    groups += [leftovers[start : start + 3] for start in range(0, len(leftovers), 3)]
    if len(groups[-1]) == 1:
        [single] = groups.pop()
        host = max(groups, key=lambda group: max(rank[name] for name in group))
        host.append(single)
        if len(host) == 4:
            host.sort(key=rank.__getitem__)
            groups.append(host[2:])
            del host[2:]
    return sorted(tuple(sorted(group)) for group in groups)


def _pair_scores(
    willingness: Mapping[str, Mapping[str, int]], present: Mapping[str, int]
) -> defaultdict[str, Counter[str]]:
    scores: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for client, row in willingness.items():
        for other, wish in row.items():
            if client in present and other in present and other != client:
                scores[client][other] += wish
                scores[other][client] += wish
    return scores
