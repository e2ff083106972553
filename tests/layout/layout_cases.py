"""Random layouts for the tests of this folder."""

import numpy as np

from support.memory import random_bits

# Every element size that the moves treat differently, of several kinds.
MOVE_DTYPES = ("u1", ">f2", "S3", "f4", "i8", "U3", "c16")


def random_shape(rng, most=3000):
    while True:
        shape = tuple(rng.choice([1, 2, 3, 4, 5, 7, 16, 33, 70]) for _ in range(rng.randint(1, 5)))
        if np.prod(shape) <= most:
            return shape


def random_axes(rng, rank):
    return tuple(rng.sample(range(rank), rank))


def strided(rng, shape, dtype, *, aligned=False):
    """Random bits with their axes in any order, with steps, reversals, padding and an offset."""
    dtype, order = np.dtype(dtype), random_axes(rng, len(shape))
    strides, reach = [0] * len(shape), dtype.itemsize
    for axis in order:
        strides[axis] = reach * rng.choice([1, 1, 1, 1, 2]) * rng.choice([1, 1, 1, -1])
        reach = abs(strides[axis]) * (shape[axis] + rng.choice([0, 0, 0, 1]))
    start = rng.choice([0, 0, dtype.itemsize] if aligned else [0, 0, dtype.itemsize, 1, 6])
    memory = random_bits(start + reach, np.uint8, rng.randrange(2**32))
    first = start - sum((extent - 1) * s for extent, s in zip(shape, strides, strict=True) if s < 0)
    return np.ndarray(shape, dtype, memory, first, strides)


def numbers(rng, shape, dtype):
    """As `strided`, with modest values on which arithmetic is exact enough to compare."""
    array = strided(rng, shape, dtype)
    array[...] = np.random.default_rng(rng.randrange(2**32)).uniform(1, 100, shape)
    return array
