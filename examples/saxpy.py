"""y = a * x + y, in place. Run as `python examples/saxpy.py [cuda]`."""

import sys

import numpy as np

import permutile as pt


@pt.kernel
def saxpy(y, x, a):
    y.store(a * x.load_like(y) + y.load())


device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
x, y = np.random.default_rng(0).standard_normal((2, 100_003), np.float32)

result = pt.copy(y, device=device)
saxpy(pt.partition(result, (4096,)), pt.copy(x, device=device), 2.5)  # the last tile is ragged

np.testing.assert_array_equal(pt.copy(result, device="cpu"), 2.5 * x + y)
print(f"saxpy on {device} equals NumPy bit for bit")
