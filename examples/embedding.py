"""Looks up rows of a table, and survives a bad token. Run as `python examples/embedding.py [cuda]`."""

import sys

import numpy as np

import permutile as pt
from permutile import language as tl


@pt.kernel
def embed(dst, table, tokens):
    count, width = dst.tile_shape
    tl.require(table.shape[1] == width)
    tl.require(tokens.shape[0] == dst.shape[0])
    rows = tokens.partition((count,)).load((tl.block_index()[0],))  # lanes past the end ask for row 0
    dst.store(table.gather((rows[:, None], tl.iota((width,), 0))))


device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
rng = np.random.default_rng(0)
table, tokens = rng.standard_normal((5000, 96), np.float32), rng.integers(0, 5000, 1001, np.int32)

out = pt.empty((1001, 96), "float32", device=device)
arguments = pt.partition(out, (32, 96)), pt.copy(table, device=device)
try:
    embed(*arguments, pt.full((1001,), 5000, "int32", device=device))
    pt.synchronize()  # a GPU reports at the next call, or here
except pt.BoundsError as error:
    print(f"With a token past the table: {error}")
else:
    raise AssertionError("the table has no row 5000")

embed(*arguments, pt.copy(tokens, device=device))
np.testing.assert_array_equal(pt.copy(out, device="cpu"), table[tokens])
print(f"embed on {device} equals NumPy bit for bit")
