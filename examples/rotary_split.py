"""Rotary position embedding, fused with a head split. Run as `python examples/rotary_split.py [cuda]`."""

import sys

import numpy as np

import permutile as pt
from permutile import language as tl


@pt.kernel
def rotary_split(dst, x, cos, sin):
    """(batch, position, head*d) -> (batch, head, position, d), turning lane k of a head with lane k + d/2."""
    _, _, positions, d = dst.tile_shape
    tl.require(dst.shape[3] == d)
    tl.require(x.shape[2] == dst.shape[1] * d)
    batch, head, position, _ = tl.block_index()
    rows = x.partition((1, positions, d)).load((batch, position, head))[0]
    c, s = (table.partition((positions, d // 2)).load((position, 0)) for table in (cos, sin))
    first, second = rows[:, : d // 2], rows[:, d // 2 :]
    dst.store(tl.concatenate([first * c - second * s, second * c + first * s], axis=1))


device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
batches, heads, length, d = 2, 6, 100, 64
x = np.random.default_rng(0).standard_normal((batches, length, heads * d), np.float32)
angles = np.outer(np.arange(length), 10_000 ** -np.linspace(0, 1, d // 2, endpoint=False)).astype(np.float32)
cos, sin = np.cos(angles), np.sin(angles)

out = pt.empty((batches, heads, length, d), "float32", device=device)
rotary_split(pt.partition(out, (1, 1, 32, d)), *(pt.copy(array, device=device) for array in (x, cos, sin)))

first, second = np.split(x.reshape(batches, length, heads, d).transpose(0, 2, 1, 3), 2, axis=-1)
expected = np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
np.testing.assert_array_equal(pt.copy(out, device="cpu"), expected)
print(f"rotary_split on {device} equals NumPy bit for bit")
