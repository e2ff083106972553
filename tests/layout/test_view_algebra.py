"""Axis algebra and overlap tests, against NumPy and brute force."""

import itertools
import random

import numpy as np
import pytest

from permutile import axes
from permutile.errors import ArgumentError, BoundsError, UnsupportedError
from permutile.overlap import may_overlap, overlaps_itself, same_elements
from permutile.view import View


def view_of(array):
    return View(array.ctypes.data, array.shape, array.strides, array.dtype, "cpu")


def addresses(view):
    indices = itertools.product(*map(range, view.shape))
    return [view.pointer + sum(i * s for i, s in zip(at, view.strides, strict=True)) for at in indices]


def bytes_of(view):
    return [address + byte for address in addresses(view) for byte in range(view.dtype.itemsize)]


def random_view(rng):
    shape = tuple(rng.randint(0 if rng.random() < 0.05 else 1, 4) for _ in range(rng.randint(0, 3)))
    strides = tuple(rng.randint(-24, 24) for _ in shape)
    return View(rng.randint(0, 40), shape, strides, np.dtype(f"V{rng.randint(1, 4)}"), "cpu")


def random_item(rng):
    bound = [None, *range(-7, 8)]
    part = slice(rng.choice(bound), rng.choice(bound), rng.choice([None, 1, 2, -1, -3, 10**30]))
    return rng.choice([None, rng.randint(-3, 2), part, part])


def test_indexing_matches_numpy():
    rng = random.Random(0)
    array = np.empty((3, 4, 5, 6), "f4").transpose(1, 0, 3, 2)
    for _ in range(500):
        key = [random_item(rng) for _ in range(rng.randint(0, 4))]
        key.insert(rng.randint(0, len(key)), ...)
        ours, expected = axes.index(view_of(array), tuple(key)), view_of(array[tuple(key)])
        assert (ours.shape, addresses(ours)) == (expected.shape, addresses(expected))


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (3, BoundsError),
        ((0, 0, 0), BoundsError),
        ((..., ...), BoundsError),
        (slice(None, None, 0), ArgumentError),
        ([0, 1], UnsupportedError),
        (True, UnsupportedError),
        (slice(0.5), UnsupportedError),
    ],
)
def test_bad_indices(key, error):
    with pytest.raises(error):
        axes.index(view_of(np.empty((3, 4))), key)


def test_reshape_gives_a_view_exactly_when_numpy_does():
    rng = random.Random(1)
    shapes = [(24,), (2, 12), (12, 2), (4, 6), (2, 3, 4), (4, 3, 2), (2, 1, 2, 6), (3, 2, 2, 2, 1)]
    for _ in range(300):
        shape, wanted = rng.choice(shapes), rng.choice(shapes)
        steps = [rng.choice([1, 1, 1, -1, 2]) for _ in shape]
        array = np.empty([extent * abs(step) for extent, step in zip(shape, steps, strict=True)])
        array = array[tuple(slice(None, None, step) for step in steps)]
        ours = axes.reshape(view_of(array), wanted)
        assert (ours is not None) == np.shares_memory(array, array.reshape(wanted))
        assert ours is None or addresses(ours) == addresses(view_of(array))


def test_merging_keeps_every_address_and_never_joins_a_zero_stride_to_a_dense_one():
    dense, repeated = view_of(np.empty((5, 1, 4, 3))), view_of(np.broadcast_to(np.empty(3), (5, 1, 4, 3)))
    merged = axes.merge([dense, repeated])
    assert merged[0].shape == (20, 3)
    assert list(map(addresses, merged)) == [addresses(dense), addresses(repeated)]


@pytest.mark.parametrize("given", [(0, 0), (0, 2), (0,), (0.0, 1), (True, False), "01", {0, 1}, (-3, 0), 1.5])
def test_bad_axes_are_named_with_the_shape(given):
    with pytest.raises(ArgumentError, match=r"axes .* \(4, 5\)"):
        axes.normalise_axes(given, (4, 5))


@pytest.mark.parametrize("given", [None, (1, 0), [-1, -2], np.array([1, 0]), range(1, -1, -1)])
def test_axes_in_any_form(given):
    assert axes.normalise_axes(given, (4, 5)) == (1, 0)


def test_overlap_is_exact_on_small_views():
    rng = random.Random(2)
    for _ in range(2000):
        a, b = random_view(rng), random_view(rng)
        assert may_overlap(a, b) == bool(set(bytes_of(a)) & set(bytes_of(b)))
        assert overlaps_itself(a) == (len(set(bytes_of(a))) < a.nbytes)


def test_large_neighbours_that_only_interleave_do_not_overlap():
    a = np.empty((3000, 4000), "u2")
    records = np.empty(10**6, [("x", "f8"), ("flag", "u1")])
    for first, second in [
        (a[::2], a[1::2]),
        (a[:, ::2], a[::-1, 1::2]),
        (a[:, :1500], a[:, 1500:].T),
        (a.ravel()[::4], a.ravel()[1::6]),
        (records["x"], records["flag"]),
    ]:
        assert not may_overlap(view_of(first), view_of(second))
    assert may_overlap(view_of(a[:, :1501]), view_of(a[:, 1500:]))


def test_same_elements_ignores_only_the_strides_of_unit_axes():
    a = np.empty((4, 1, 4))
    assert same_elements(view_of(a), view_of(a)._replace(strides=(32, 7, 8)))
    assert not same_elements(view_of(a), view_of(a.T))
