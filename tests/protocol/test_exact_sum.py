"""Whole runs, against the plain integer sum and against the paper's own equations."""

import math
import random
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from core_tasks import Scripted, run
from hypothesis import given, settings
from hypothesis import strategies as st

from dppfl.runtime.local.run import LocalRun
from dppfl.schemas.limits import CHUNK_BYTES

Q, SCALE = 2**61 - 1, 2**30
AS_IN_THE_PAPER = {"crowd": 1, "field": "standard", "proofs": "never", "outlier_ratio": math.inf}


def returning(deltas):
    """From a zero model, in float64, so that the model shows the integer sum in full."""
    return Scripted({"w": np.zeros(deltas.shape[1])}, lambda _, at: {"w": deltas[at.client]})


def encoded(delta):
    return [round(Fraction(value) * SCALE) for value in delta]


def the_papers_round(updates, groups, generator):
    """Steps 3 to 7 of the paper, with whole vectors for shares and masks, in Python integers."""

    def uniform():
        return [generator.randrange(Q) for _ in next(iter(updates.values()))]

    def total(vectors):
        return [sum(column) % Q for column in zip(*vectors, strict=True)]

    def minus(left, right):
        return [(a - b) % Q for a, b in zip(left, right, strict=True)]

    z, r = {}, {}
    for group in groups:
        shares = {}
        for i in group:
            drawn = [uniform() for _ in group[1:]]
            shares[i] = [*drawn, minus(updates[i], total(drawn))]
        for place, j in enumerate(group):
            s_j = total(shares[i][place] for i in group)
            r[j] = uniform()
            z[j] = total([s_j, r[j]])
    return [s - Q if s > Q // 2 else s for s in minus(total(z.values()), total(r.values()))]


@settings(max_examples=20)
@given(
    clients=st.integers(5, 14),
    committee=st.integers(2, 6).flatmap(lambda h: st.tuples(st.just(h), st.integers(2, h))),
    dropout=st.sampled_from([0.0, 0.2, 0.4]),
    member_dropout=st.sampled_from([0.0, 0.5]),
    seed=st.integers(0, 2**32),
)
def test_the_model_is_the_integer_sum_of_the_sealed(
    clients, committee, dropout, member_dropout, seed
):
    deltas = np.random.default_rng(seed).normal(0, 100, (clients, 6))
    with tempfile.TemporaryDirectory() as scratch:
        result = run(
            returning(deltas),
            Path(scratch),
            clients=clients,
            members=committee[0],
            threshold=committee[1],
            min_clients=3,
            dropout=dropout,
            member_dropout=member_dropout if committee[0] > committee[1] else 0,
            seed=seed,
            deadlines={"silence": 0.15},
            **AS_IN_THE_PAPER,
        )
    last = result.rounds[-1]
    updates = {client: encoded(deltas[client]) for client in last.clients}
    plain = [sum(column) for column in zip(*updates.values(), strict=True)]
    assert result.weights["w"].tolist() == [s / (SCALE * len(updates)) for s in plain]

    final_group = {client: tuple(g) for wave in last.groups for g in wave for client in g}
    sealed_groups = {final_group[client] for client in last.clients}
    assert the_papers_round(updates, sealed_groups, random.Random(seed)) == plain


@pytest.mark.parametrize("past_a_chunk", [-5, -4, -3, -1, 0, 1])
@pytest.mark.parametrize(("field", "word"), [("standard", 8), ("compact", 4), ("auto", 4)])
def test_tensors_and_zero_coordinates_may_straddle_chunks(tmp_path, field, word, past_a_chunk):
    lengths = {"a": 3, "empty": 0, "b": CHUNK_BYTES // word + past_a_chunk - 5, "c": 2}
    generator = np.random.default_rng(0)
    local = [
        {name: np.float32(generator.integers(-64, 64, n) / 64) for name, n in lengths.items()}
        for _ in range(4)
    ]
    start = {name: np.zeros(length, np.float32) for name, length in lengths.items()}
    task = Scripted(start, lambda _, context: local[context.client])
    result = run(task, tmp_path, clients=4, field=field, range=1)
    for name in lengths:
        assert np.array_equal(result.weights[name], sum(each[name] for each in local) / 4)


def test_one_seed_gives_one_model_under_new_masks_whatever_the_order(tmp_path, monkeypatch):
    def step(weights, context):
        order.append(context.client)
        noise = np.random.default_rng(context.seed).normal(size=50)
        return {"w": np.float32(np.tanh(weights["w"]) + noise)}

    order = []
    task = Scripted({"w": np.zeros(50, np.float32)}, step)
    first = run(task, tmp_path / "first", clients=7, rounds=3, seed=4)
    first_order, order = order, []

    make_agents = LocalRun._make_agents

    async def in_reverse(*arguments):
        return (await make_agents(*arguments))[::-1]

    monkeypatch.setattr(LocalRun, "_make_agents", in_reverse)
    second = run(task, tmp_path / "second", clients=7, rounds=3, seed=4)
    assert order != first_order
    assert first.model.read_bytes() == second.model.read_bytes()

    def uploads(result):
        return {path.read_bytes() for path in result.out.glob("log/vectors/*/client-*")}

    assert len(uploads(first) | uploads(second)) == 2 * 7 * 3
    other = run(task, tmp_path / "other", clients=7, rounds=3, seed=5)
    assert other.model.read_bytes() != first.model.read_bytes()
