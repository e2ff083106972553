"""Merges two axes and swaps two others in one pass. Run as `python examples/merge_heads.py [cuda]`."""

import sys

import numpy as np

import permutile as pt
from permutile import language as tl


@pt.kernel
def merge_heads(dst, src, *, axes):
    """(batch, head, m, d) -> (batch*head, d, m)."""
    heads = dst.tile_shape[0]
    tl.require(src.shape[1] % heads == 0)
    row, d, m = tl.block_index()
    groups = src.shape[1] // heads
    tiles = src.permute(axes).partition((1, *dst.tile_shape))
    dst.store(tiles.load((row // groups, row % groups, d, m)).reshape(dst.tile_shape))


device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
x = np.random.default_rng(0).standard_normal((2, 32, 300, 64), np.float32)

out = pt.empty((64, 64, 300), "float32", device=device)
merge_heads(pt.partition(out, (16, 32, 128)), pt.copy(x, device=device), axes=(0, 1, 3, 2))

np.testing.assert_array_equal(pt.copy(out, device="cpu"), x.transpose(0, 1, 3, 2).reshape(64, 64, 300))
print(f"merge_heads on {device} equals NumPy bit for bit")
