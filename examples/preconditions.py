"""Facts remove checks; a false one stops the launch. Run as `python examples/preconditions.py [cuda]`."""

import sys

import numpy as np

import permutile as pt
from permutile import language as tl


@pt.kernel
def sum_tiles(dst, x):
    tl.require(x.shape[0] % 64 == 0)
    tl.require(x.shape[1] % 64 == 0)
    tiles = x.partition((64, 64))
    total = tl.zeros((64, 64), x.dtype)
    for i in range(x.shape[0] // 64):
        for j in range(x.shape[1] // 64):
            total = total + tiles.load((i, j))
    dst.store(total)


device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
x = np.random.default_rng(0).integers(-1000, 1000, (128, 192), np.int32)

out = pt.empty((64, 64), "int32", device=device)
arguments = pt.partition(out, (64, 64)), pt.copy(x, device=device)
sum_tiles(*arguments)
np.testing.assert_array_equal(pt.copy(out, device="cpu"), x.reshape(2, 64, 3, 64).sum(axis=(0, 2)))

for check in sum_tiles.compile(*arguments).checks:
    print(f"line {check.line}, {check.kind} check, {check.where}: {check.description}")
    assert check.where == "proved" or "dst" in check.description

try:
    sum_tiles(pt.partition(out, (64, 64)), pt.copy(x[:100], device=device))
except pt.PreconditionError as error:
    print(f"With 100 rows on {device}: {error}")
else:
    raise AssertionError("100 rows are not a multiple of 64")
