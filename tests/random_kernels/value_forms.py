"""Forms that compute: only what gives the same bits on every target."""

import numpy as np
from kernel_draft import COMPUTED, FLOATS, INTEGERS, MOST_AXES, quoted

from permutile import dtypes

_ORDERED = ["tl.minimum({0}, {1})", "tl.maximum({1}, {0})", "tl.clip({0}, {1}, {2})"]
_BITWISE = ["~{0}", "{0} & {1}", "{1} | {0}", "{0} ^ {1}"]
_SIGNED = ["-{0}", "{0} + {1}", "{1} + {0}", "{0} - {1}", "{1} - {0}"]
_REAL = [*_SIGNED, *_ORDERED, "{0} * {1}", "{0} * {1} + {2}", "tl.abs({0})", "{0} // {1}", "{1} % {0}"]
_SMALL = "({1} & tl.full((), 7, {0}.dtype))"  # with a Python 7, a bool would become int64
_INTEGER = [*_REAL, *_BITWISE, "{0} << {1}", "{0} >> " + _SMALL, "{0} ** " + _SMALL]
_ROUNDED = ["tl.floor({0})", "tl.ceil({0})", "tl.round({0})"]
_TEMPLATES = {
    "bool": [*_BITWISE, *_ORDERED],
    "int": _INTEGER,
    "uint": _INTEGER,
    "float": [*_REAL, *_ROUNDED, "{0} / {1}", "tl.sqrt(tl.abs({0}))", "tl.fma({0}, {1}, {2})"],
    "complex": [*_SIGNED, "tl.conj({0})"],
}


def _operand(draft, shape, dtype, depth):
    """Source of something that broadcasts to `shape` and promotes to `dtype`."""
    if draft.chance(0.15):
        return f"({draft.literal(dtype)})"
    if dtype.kind in "fc" and draft.chance(0.1):
        return draft.rng.choice([draft.integer(), draft.new_scalar(draft.rng.uniform(-4, 4))])
    if dtype.kind != "V" and draft.chance(0.2):
        dtype = draft.rng.choice(
            [d for d in COMPUTED if d.kind != "V" and np.promote_types(d, dtype) == dtype]
        )
    return draft.tile(draft.broadcastable(shape) if draft.chance(0.3) else shape, dtype, depth)


def _filled(draft, template, shape, dtype, depth):
    first = draft.tile(shape, dtype, depth)
    others = [_operand(draft, shape, dtype, depth - k) for k in (1, 2) if f"{{{k}}}" in template]
    return template.format(first, *others)


def arithmetic(draft, shape, dtype, depth):
    dtype = draft.any_dtype(dtype)
    template = draft.rng.choice(_TEMPLATES[dtypes.kind(dtype)])
    return draft.define(_filled(draft, template, shape, dtype, depth), shape, dtype)


def where(draft, shape, dtype, depth):
    compared = draft.any_dtype(dtype)
    templates = [f"{{0}} {operator} {{1}}" for operator in ("==", "!=", "<", "<=", ">", ">=")]
    template = draft.rng.choice(templates[:2] if compared.kind == "c" else templates)
    if compared in FLOATS and draft.chance(0.1):
        template = "tl.isnan({0})"
    extents = draft.broadcastable(shape) if draft.chance(0.3) else shape
    condition = draft.define(_filled(draft, template, extents, compared, depth - 1), extents, dtypes.BOOL)
    return draft.define(
        _filled(draft, f"tl.where({condition}, {{0}}, {{1}})", shape, dtype, depth), shape, dtype
    )


def reinterpret(draft, shape, dtype, depth):
    sources = [other for other in INTEGERS + FLOATS if other.itemsize == dtype.itemsize and other != dtype]
    if not sources or dtype.kind == "b":
        return None
    source = draft.tile(shape, draft.rng.choice(sources), depth)
    if source.dtype in FLOATS:
        source = f"tl.where(tl.isnan({source}), 1, {source})"  # a NaN's payload may differ
    return draft.define(f"{source}.view({quoted(dtype)})", shape, dtype)


def _small_whole(source):
    """Source of -2 to 2 in the tile's dtype, whose sums and products are exact in any order."""
    part = f"tl.real({source})" if source.dtype.kind == "c" else source
    return f"({part}.astype('int32') % 5 - 2).astype({quoted(source.dtype)})"


def unreduced(draft, shape):
    """A larger shape, and the arguments of a reduction that bring it back to `shape`."""
    keepdims = 1 in shape and draft.chance(0.8)
    extents, axes = list(shape), [axis for axis, extent in enumerate(shape) if extent == 1 and keepdims]
    if not keepdims:
        count = draft.rng.choice([1, 1, 2])
        axes = sorted(draft.rng.sample(range(len(shape) + count), count))
        for axis in axes:
            extents.insert(axis, 1)
    for axis in axes:
        extents[axis] = min(draft.room(extents), draft.rng.choice([2, 3, 5, 8, 16, 33, 64, 100, 300]))
    axis = axes[0] - draft.rng.choice([0, len(extents)]) if len(axes) == 1 else tuple(axes)
    return tuple(extents), f"axis={axis}, keepdims={keepdims}"


def reduce(draft, shape, dtype, depth):
    if len(shape) >= MOST_AXES or draft.room(shape) < 2:
        return None
    extents, arguments = unreduced(draft, shape)
    source = draft.tile(extents, dtype, depth)
    functions = ["sum", "sum", "prod"]
    if dtype.kind != "c":
        functions += ["max", "min", *([] if "(" in arguments else ["argmax", "argmin"])]
    function = draft.rng.choice(functions)
    if dtype.kind not in "biu" and function == "sum":
        source = _small_whole(source)
    elif dtype.kind not in "biu" and function == "prod":
        source = f"tl.where(tl.real({source}) > 0, 1, -1).astype({quoted(dtype)})"
    text = f"tl.{function}({source}, {arguments})"
    if dtype.kind == "c":
        text = f"({text} + 0)"  # the order of a product decides the sign of a zero part
    return draft.define(f"{text}.astype({quoted(dtype)})", shape, dtype)


def against_own_reduction(draft, shape, dtype, depth):
    """As softmax and normalisation do: one tile is read before its reduction and after it."""
    if not shape or dtype.kind in "bc":
        return None
    source, axis = draft.tile(shape, dtype, depth), draft.rng.choice([-1, draft.rng.randrange(len(shape))])
    folded = draft.rng.choice([f"max({source}", f"min({source}", f"sum({_small_whole(source)}"])
    folded = f"tl.{folded}, axis={axis}, keepdims=True).astype({quoted(dtype)})"
    return draft.define(f"{source} {draft.rng.choice(['-', '*', '//'])} {folded}", shape, dtype)
