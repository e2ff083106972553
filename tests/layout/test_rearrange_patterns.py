"""`rearrange` against einops, on generated patterns."""

import math
import random

import einops
import numpy as np
import pytest
from layout_cases import strided

import permutile as pt
from permutile.layout.patterns import recipe
from support.canvas import Canvas
from support.memory import assert_same_bits, random_bits


def grouped(rng, names):
    """The names in order, in random groups, with unit axes between them."""
    groups, rest = [], list(names)
    while rest:
        count = rng.choice([0, 1, 1, 1, 1, 2, 2, 3])
        groups.append(rest[:count])
        del rest[:count]
    return groups


def spelled(rng, groups):
    words = [group[0] if len(group) == 1 else f"({' '.join(group)})" for group in groups]
    return " ".join(rng.choice(["()", "1"]) if word == "()" else word for word in words)


def random_call(rng):
    extents = {name: rng.choice([1, 2, 3, 4, 5]) for name in "abcde"[: rng.randint(1, 5)]}
    left = grouped(rng, extents)
    shape = [[math.prod(extents[name] for name in group)] for group in left]
    sizes = {name: extents[name] for group in left for name in rng.sample(group, len(group))[1:]}
    names = list(extents)
    if rng.random() < 0.4:
        place = rng.randint(0, len(left))
        left.insert(place, ["..."])
        shape.insert(place, [2, 3][: rng.randint(0, 2)])
        names.append("...")
    right = grouped(rng, rng.sample(names, len(names)))
    return f"{spelled(rng, left)} -> {spelled(rng, right)}", tuple(n for part in shape for n in part), sizes


def test_recipes_equal_einops():
    rng = random.Random(0)
    for _ in range(2000):
        pattern, shape, sizes = random_call(rng)
        x = np.arange(math.prod(shape)).reshape(shape)
        split, axes, final = recipe(pattern, shape, sizes)
        expected = einops.rearrange(x, pattern, **sizes)
        assert_same_bits(x.reshape(split).transpose(axes).reshape(final), expected)
        for whole, parts in [(shape, split), (final, [split[axis] for axis in axes])]:
            assert {1, *np.cumprod(whole)} <= {1, *np.cumprod(parts)}, f"{pattern} does more than split"


@pytest.mark.parametrize("pattern", ["a (b c) -> (a b) c", "a (b c) -> a b c", "a (b c) -> (a b c)"])
def test_axes_that_keep_their_order_between_arrays_with_gaps(device, pattern):
    x = random_bits((5, 16), "f4")[:, :8]
    expected = einops.rearrange(x, pattern, c=4)
    out = Canvas(
        device, np.empty([2 * extent for extent in expected.shape], "f4")[*map(slice, expected.shape)]
    )
    pt.rearrange(device.put(x), pattern, out=out.array, c=4)
    out.check(expected)


@pytest.mark.parametrize("seed", range(12))
def test_one_launch_from_and_to_any_strides(device, seed):
    rng = random.Random(seed)
    pattern, shape, sizes = random_call(rng)
    x = strided(rng, shape, "u2")
    expected = einops.rearrange(x, pattern, **sizes)
    out, source = Canvas(device, strided(rng, expected.shape, "u2")), device.put(x)
    before = pt.cache_info().launches
    assert pt.rearrange(source, pattern, out=out.array, **sizes) is out.array
    assert pt.cache_info().launches == before + 1
    out.check(expected)


def test_a_cast_and_axes_named_like_the_parameters(device):
    x = random_bits((6, 20), "u1")
    result = pt.rearrange(device.put(x), "(x pattern) w -> pattern (w x)", x=2, pattern=3, dtype="f4")
    assert_same_bits(device.get(result), einops.rearrange(x, "(a b) w -> b (w a)", a=2).astype("f4"))


def test_it_copies_even_where_einops_gives_a_view():
    x = random_bits((4, 6), "f4")
    assert not np.shares_memory(pt.rearrange(x, "a b -> (a b)"), x)


def test_an_empty_array():
    assert pt.rearrange(np.empty((0, 6)), "n (a b) -> a (n b)", a=2).shape == (2, 0)


@pytest.mark.parametrize(
    ("pattern", "sizes", "cause"),
    [
        ("a b -> a", {}, "Identifiers only on one side"),
        ("a b c -> c b a", {}, "expected 3 dims"),
        ("(a b) c -> a b c", {}, "Could not infer sizes"),
        ("(a b) c -> a b c", {"a": 3}, "can't divide"),
        ("(a b c -> a b c", {}, "Imbalanced parentheses"),
        ("a b", {}, "->"),
        (None, {}, "string"),
        ("(a b) c -> a b c", {"a": 2.0}, "integers"),
        ("(a b) c -> a b c", {"a": -2}, "negative"),
        ("(a b) c -> a b c", {"a": 0}, "size of 0"),
    ],
)
def test_a_bad_pattern(pattern, sizes, cause):
    x = np.ones((4, 6))
    pt.rearrange(x, "(a b) c -> a b c", a=2)
    with pytest.raises(pt.ArgumentError, match=cause):
        pt.rearrange(x, pattern, **sizes)
