"""Announced sizes, and the field, scales and bounds that follow from them."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dppfl.protocol.model.encoding import Term, bounds_of, fitted, length_of
from dppfl.protocol.model.layout import Layout, Model, Part, numpy_dtype
from dppfl.protocol.model.sizes import sizes_of
from dppfl.protocol.model.update import encoded_update
from dppfl.protocol.outliers import length_ratios, shortening
from dppfl.schemas.wire.events import Size
from dppfl.schemas.wire.rules import Rules


def models(old, *new):
    layout = Layout.of(old)
    return [Model.of(layout, weights) for weights in (old, *new)]


def fit(base, locals_, weights=None, rules=None):
    terms = [
        Term(sizes_of(local, base, may_be_blurred=bool(weights)), [weight] * len(base.layout.parts))
        for local, weight in zip(locals_, weights or [1.0] * len(locals_), strict=True)
    ]
    return (*fitted(rules or Rules(), base.layout, terms), terms)


def encoded(local, base, factors, blurred=()):
    values = encoded_update(local, base, factors, blurred)(0, base.layout.parameters)
    return [int(value) for value in values]


def noisy(count, scale, dtype=np.float32, values=500, seed=0):
    draw = np.random.default_rng(seed)
    start = draw.normal(size=values)
    moved = (start + scale * draw.normal(size=values) for _ in range(count))
    return models(*({"w": each.astype(dtype)} for each in (start, *moved)))


def test_parts_may_be_interleaved_and_absent():
    f, n = np.zeros(2, np.float32), np.zeros((), np.int64)
    layout = Layout.of({"a": f, "b": f, "none": f[:0], "a.running_var": f, "n": n, "c": f})
    assert layout.parts == {Part.PARAMETERS: 6, Part.BUFFERS: 2, Part.INTEGERS: 1}
    assert layout.runs == ((0, 4, 0), (4, 6, 1), (6, 7, 2), (7, 9, 0))
    assert Layout.of({"n": n, "w": f}).runs == ((0, 1, 1), (1, 3, 0))


@pytest.mark.parametrize("scale", [1e-30, 1e-5, 1.0, 1e25, 3e37])
def test_a_length_is_rounded_up_by_less_than_root_two(scale):
    change = np.float32([3, -4, 0]) * np.float32(scale)
    base, local = models({"w": np.zeros(3, np.float32)}, {"w": change})
    [size] = sizes_of(local, base)
    assert 5 * scale <= length_of(size) < 5 * scale * 1.42
    assert 4 * scale <= 2.0**size.peak < 8.01 * scale


def test_a_part_that_has_not_changed_has_no_size():
    old = {"w": np.ones(2, np.float32), "n": np.int64(2**60)}
    base, local = models(old, old | {"n": np.int64(2**60 + 1)})
    assert [size and size.peak for size in sizes_of(local, base)] == [None, 1]


@pytest.mark.parametrize(
    ("dtype", "scale", "bits"),
    [("float32", 1e-7, 31), ("float32", 0.01, 31), ("float32", 1e9, 31), ("float64", 0.01, 61)],
)
def test_ordinary_updates_take_the_narrow_field(dtype, scale, bits):
    base, *locals_ = noisy(20, scale, dtype)
    assert fit(base, locals_)[0].bits == bits


@pytest.mark.parametrize(("floats_apart", "bits"), [(1, 31), (64, 61)])
def test_only_a_change_that_is_rounding_noise_may_round_away(floats_apart, bits):
    old = {"w": np.zeros(1, np.float32), "bias": np.ones(1, np.float32)}
    new = {"w": np.float32([1]), "bias": np.float32([1 + floats_apart * 2**-23])}
    base, local = models(old, new)
    assert fit(base, [local] * 20)[0].bits == bits


def test_a_huge_variance_beside_a_small_one_takes_the_wide_field():
    old = {"w": np.zeros(1, np.float32), "running_var": np.ones(2, np.float32)}
    base, local = models(old, old | {"running_var": np.float32([3.6e8, 0.925])})
    field, scales, _ = fit(base, [local] * 20)
    assert field.bits == 61
    assert scales[1] >= 20


@given(
    dtype=st.sampled_from(["float16", "bfloat16", "float32", "float64"]),
    exponent=st.integers(-8, 3),
    counts=st.lists(st.integers(1, 1024), min_size=3, max_size=9),
    field=st.sampled_from(["auto", "compact", "standard"]),
    values=st.sampled_from([1, 7, 300]),
)
def test_honest_updates_keep_their_bounds_and_cannot_wrap(dtype, exponent, counts, field, values):
    base, *locals_ = noisy(len(counts), 10.0**exponent, numpy_dtype(dtype), values)
    weights = [count / 1024 for count in counts]
    found, scales, terms = fit(base, locals_, weights, Rules(field=field, range=1e6))
    rows, bounds = [], [bounds_of(base.layout, scales, term)[0] for term in terms]
    for local, weight, bound in zip(locals_, weights, bounds, strict=True):
        rows.append(encoded(local, base, [math.ldexp(weight, scales[0])], [Part.PARAMETERS]))
        assert sum(value**2 for value in rows[-1]) <= bound**2
    peaks = sum(max(map(abs, row)) for row in rows)
    assert peaks + 4 * max(bounds) < found.prime / 2


@pytest.mark.parametrize("lie", [{"peak": 500}, {"peak": -200}, {"step": -200}, {"step": 500}])
def test_a_false_peak_or_step_costs_no_honest_client_its_step(lie):
    base, *locals_ = noisy(10, 0.01)
    *honest, liar = fit(base, locals_)[2]
    longest = replace(liar.sizes[0], length=liar.sizes[0].length + 19, **lie)  # 724 medians.
    _, [scale] = fitted(Rules(), base.layout, [*honest, Term((longest,), [1.0])])
    assert all(-scale <= term.sizes[0].step for term in honest)


def test_integers_stay_exact_under_any_weights():
    old = {"n": np.int64(0)}
    base, *locals_ = models(old, *({"n": np.int64(n)} for n in (3, 10**6, 77)))
    weights = [1 / 2**20, 1.0, 12345 / 2**20]
    _, [scale], _ = fit(base, locals_, weights)
    assert all(math.ldexp(weight, scale).is_integer() for weight in weights)


def test_blurring_keeps_remainders_from_giving_one_update_away():
    """Modulo the others' count, a weighted sum is the odd client's change in spacings."""
    draw, counts = np.random.default_rng(0), [600] * 9 + [601]
    steps = draw.integers(1, 20, (len(counts), 2000))
    start = np.ones(2000, np.float16)
    base, *locals_ = models({"w": start}, *({"w": start + np.float16(k / 1024)} for k in steps))

    def share_read(blurred):
        rows = [
            encoded(m, base, [n * 2.0**30], blurred) for m, n in zip(locals_, counts, strict=True)
        ]
        return np.mean(np.rint(np.sum(rows, axis=0) / 2**20) % 600 == steps[-1])

    assert share_read([]) == 1
    assert share_read([Part.PARAMETERS]) < 0.01


def ratios(*exponents):
    layout = Layout.of({"w": np.zeros(1, np.float32)})
    sizes = {str(i): (e if e is None else Size(2 * e, e, 0),) for i, e in enumerate(exponents)}
    return [ratio for (ratio,) in length_ratios(layout, sizes).values()]


def test_the_median_leaves_out_zero_lengths_and_needs_three():
    assert ratios(0, 1, 5, None, None, None) == [0.5, 1, 16, 0, 0, 0]
    assert ratios(-100, 0, None) == [0, 0, 0]


def test_only_what_exceeds_the_clip_is_shortened():
    assert shortening((8.0, 2.0, 0.0), clip_ratio=2) == (0.25, 1, 1)
    assert shortening((8.0,), clip_ratio=None) == (1,)
