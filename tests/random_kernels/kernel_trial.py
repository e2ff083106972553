"""Runs a random kernel in the interpreter and as compiled code, and compares every output."""

import linecache

from random_arrays import random_array

import permutile as pt
from permutile import language as tl
from support.canvas import Canvas
from support.floats import assert_within


def define(case):
    """The kernel. Its source goes where `inspect` finds it, since run-time control flow needs that."""
    name, namespace = f"<random kernel {case.seed}>", {"pt": pt, "tl": tl, "__name__": __name__}
    linecache.cache[name] = len(case.source), None, case.source.splitlines(keepends=True), name
    exec(compile(case.source, name, "exec"), namespace)
    return namespace["random_kernel"]


def _arrays(case):
    return [random_array([case.seed, int(array.name.lstrip("outx"))], array.layout) for array in case.arrays]


def _launch(case, arrays):
    arguments = [
        array if argument.tile_shape is None else pt.partition(array, argument.tile_shape)
        for argument, array in zip(case.arrays, arrays, strict=True)
    ]
    define(case)(*arguments, *case.scalars.values())


def interpreted(case):
    arrays = _arrays(case)
    with pt.interpret():
        _launch(case, arrays)
    return arrays


def compare(case, expected, device):
    """Returns False if the compiler refused a kernel whose tiles may well be too large to keep."""
    arrays = _arrays(case)
    canvases = {
        k: Canvas(device, arrays[k], arrays[k]) for k, a in enumerate(case.arrays) if a.tile_shape is not None
    }
    try:
        _launch(case, [canvases[k].array if k in canvases else device.put(a) for k, a in enumerate(arrays)])
    except pt.CompileError as error:
        if case.large and "KiB" in str(error):
            return False
        raise
    for k, canvas in canvases.items():
        assert_within(case.arrays[k].ulps, canvas.result(), expected[k], case.arrays[k].name)
    return True
