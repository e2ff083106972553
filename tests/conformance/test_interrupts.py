"""Ctrl-C at each step of a cold call leaves the library usable."""

import concurrent.futures
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import permutile as pt
from support.memory import assert_same_bits, random_bits

PACKAGE = str(Path(pt.__file__).parent)
# These keep nothing between calls, and each retry repeats their work. One stop in each file is enough.
STATELESS = tuple(os.path.join(PACKAGE, layer) for layer in ("ir", "lower", "codegen"))


def interrupted_at_every_function(call):
    """Python handles a signal on entering a function. This retries, stopping once at each of ours."""
    met = set()

    def tracer(frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) or code.co_name in ("__del__", "<genexpr>"):
            return  # those two may run as finalisers, whose errors Python drops
        place = code.co_filename if code.co_filename.startswith(STATELESS) else code
        if place not in met:
            met.add(place)
            raise KeyboardInterrupt

    previous = sys.gettrace()
    while True:
        sys.settrace(tracer)
        try:
            return call(), len(met)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)


@pytest.mark.parametrize("kind", ["permute", "kernel"])
def test_a_cold_call_can_be_interrupted_anywhere(kind):
    @pt.kernel
    def move(dst, x):
        dst.store(x.permute((1, 0)).load_like(dst))

    def transposed(x):
        if kind == "permute":
            return pt.permute(x)
        move(pt.partition(out := np.empty(x.shape[::-1], x.dtype), (3, 11)), x)
        return out

    x, y = (random_bits((9000, 23), dtype) for dtype in ("V7", "V11"))  # no other test compiles for these
    compiled = pt.cache_info().compiled
    result, interruptions = interrupted_at_every_function(lambda: transposed(x))
    assert interruptions > 100 and pt.cache_info().compiled > compiled
    assert_same_bits(result, x.T)

    # Another thread would wait for ever on any lock that this one had been left holding.
    pool = concurrent.futures.ThreadPoolExecutor(1)
    assert_same_bits(pool.submit(transposed, y).result(timeout=60), y.T)
    pool.shutdown()
