"""Arrays with random values in random layouts."""

from typing import NamedTuple

import numpy as np

from permutile import dtypes
from support.memory import aligned_like, bits, random_bits


class Layout(NamedTuple):
    """All that a kernel can tell about an array but its values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    misalignment: int  # bytes from a cache line to its lowest element

    def __str__(self):
        return f"{self.dtype} {self.shape}, strides {self.strides}, {self.misalignment} bytes into a line"


def random_layout(rng, shape, dtype, *, writable):
    """Half are dense, as the fastest code needs. The rest step, reverse, broadcast, overlap or misalign."""
    plain = rng.random() < 0.5
    order = list(range(len(shape)))
    if not plain or rng.random() < 0.3:
        rng.shuffle(order)
    odd_bytes = not plain and rng.random() < 0.15
    strides, pitch = [0] * len(shape), dtype.itemsize + (odd_bytes and rng.random() < 0.5)
    for axis in reversed(order):
        step = 1 if plain else rng.choice([1, 1, 1, 1, -1, -1, 2, -3, *([] if writable else [0])])
        strides[axis] = pitch * step
        slides = not (plain or writable) and rng.random() < 0.1  # the next axis overlaps this one
        if step and not slides:
            pitch *= abs(step) * (shape[axis] + (0 if plain else rng.choice([0, 0, 1, 3])))
    misalignment = rng.randrange(64) if odd_bytes else rng.choice([0, 0, 16, dtype.itemsize])
    return Layout(shape, dtype, tuple(strides), misalignment)


def random_values(seed, shape, dtype):
    """Small numbers meet the interesting cases of most operations; random bits meet the rest."""
    rng, kind = np.random.default_rng(seed), dtypes.kind(dtype)
    if kind == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if rng.random() < (0.5 if kind in ("int", "uint") else 0.1):
        return random_bits(shape, dtype, seed)
    if kind in ("int", "uint"):
        return np.asarray(rng.integers(-20, 50, shape)).astype(dtype)
    values = np.asarray(rng.normal(0, 8, shape))
    if rng.random() < 0.25:
        special = rng.choice([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan], shape)
        values = np.where(rng.random(shape) < 0.05, special, values)
    if kind == "complex":
        values = np.asarray(values + 1j * rng.normal(0, 8, shape))
    return values.astype(dtype)


def random_array(seed, layout):
    reaches = [(extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True)]
    memory = aligned_like(layout.misalignment, sum(map(abs, reaches)) + layout.dtype.itemsize)
    memory[...] = random_bits(memory.shape, np.uint8, seed)
    first = -sum(reach for reach in reaches if reach < 0)
    array = np.ndarray(layout.shape, layout.dtype, memory, first, layout.strides)
    bits(array)[...] = bits(random_values(seed, layout.shape, layout.dtype))
    return array
