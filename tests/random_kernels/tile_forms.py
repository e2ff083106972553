"""The ways to write a tile of a wanted shape and dtype. Each gives the same bits on every target.

A form takes `(draft, shape, dtype, depth)`, writes lines, and returns a tile of that shape and of any dtype,
or None if it does not apply.
"""

import math

import numpy as np
from kernel_draft import COMPUTED, FLOATS, INTEGERS, quoted

from permutile import dtypes

MOST_INPUTS = 6
MOST_AXES = 5


def tile(draft, shape, dtype, depth):
    forms = LEAVES if depth <= 0 else FORMS if draft.may_keep else STREAMED_FORMS
    while True:
        (form,) = draft.rng.choices(list(forms), list(forms.values()))
        result = form(draft, tuple(shape), dtype, depth - 1)
        if result is not None:
            return draft.cast(result, dtype)


def _replace(shape, axis, *extents):
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _ragged(draft, extent):
    return max(1, extent * draft.rng.choice([1, 2, 3]) - draft.rng.choice([0, draft.rng.randrange(extent)]))


def _broadcastable(draft, shape):
    kept = shape[draft.rng.choice([0, draft.rng.randint(0, len(shape))]) :]
    return tuple(1 if draft.chance(0.3) else extent for extent in kept)


def _loaded(draft, text, shape, array):
    return draft.define(text, shape, array.layout.dtype, exact=array.layout.dtype in COMPUTED)


def _pad(draft, array):
    return f"pad={draft.literal(array.layout.dtype)}"


def _fitted(draft, source, shape):
    """Elements of `source` in another shape."""
    have, want = math.prod(source.shape), math.prod(shape)
    if source.shape == shape:
        return source
    if have < want or not draft.may_keep:
        return None
    start = draft.rng.randint(0, have - want)
    text = f"{source}" if have == want else f"{source}.reshape(({have},))[{start}:{start + want}]"
    return draft.define(f"{text}.reshape({shape})", shape, source.dtype)


def reuse(draft, shape, dtype, depth):
    alike = [known for known in draft.tiles if known.shape == shape]
    choices = alike if alike and draft.chance(0.8) else draft.tiles
    return _fitted(draft, draft.rng.choice(choices), shape) if choices else None


def load_like(draft, shape, dtype, depth):
    outputs = [output for output in draft.outputs if output.tile_shape == shape]
    if not outputs or len(draft.inputs) >= MOST_INPUTS:
        return None
    output = draft.rng.choice(outputs)
    extents = _broadcastable(draft, output.layout.shape) if draft.chance(0.3) else output.layout.shape
    array, text = _permuted_input(draft, extents, dtype)
    return _loaded(draft, f"{text}.load_like({output.name}, {_pad(draft, array)})", shape, array)


def _permuted_input(draft, shape, dtype):
    """A new input, and source that shows it in that shape."""
    if len(shape) < 2 or draft.chance(0.5):
        array = draft.new_input(shape, dtype)
        return array, array.name
    axes = draft.permutation(len(shape))
    array = draft.new_input([shape[axes.index(axis)] for axis in range(len(shape))], dtype)
    return array, f"{array.name}.permute({axes})"


def load(draft, shape, dtype, depth):
    known = [array for array in draft.inputs if len(array.layout.shape) == len(shape)]
    if known and (draft.chance(0.25) or len(draft.inputs) >= MOST_INPUTS):
        array = draft.rng.choice(known)
        text = f"{array.name}.permute({draft.permutation(len(shape))})"
    elif len(draft.inputs) < MOST_INPUTS:
        array, text = _permuted_input(draft, [_ragged(draft, extent) for extent in shape], dtype)
    else:
        return None
    part = draft.name("p")
    draft.write(f"{part} = {text}.partition({shape}, {_pad(draft, array)})")
    places = [
        ["0", f"{part}.counts[{k}] - 1", *3 * [f"{draft.integer()} % {part}.counts[{k}]"]]
        for k in range(len(shape))
    ]
    index = "".join(f"{draft.rng.choice(place)}, " for place in places)
    return _loaded(draft, f"{part}.load(({index}))", shape, array)


def load_output(draft, shape, dtype, depth):
    output = draft.rng.choice(draft.outputs)
    if output.ulps or output.layout.dtype not in COMPUTED or math.prod(output.tile_shape) < math.prod(shape):
        return None
    loaded = _loaded(draft, f"{output.name}.load({_pad(draft, output)})", output.tile_shape, output)
    return _fitted(draft, loaded, shape)


def iota(draft, shape, dtype, depth):
    terms = [f"tl.iota({shape}, {axis}) * {draft.rng.randint(-3, 9)}" for axis in range(len(shape))]
    terms = draft.rng.sample(terms, draft.rng.randint(1, len(terms))) if terms else ["tl.zeros((), 'int64')"]
    return draft.define(" + ".join([*terms, draft.integer()]), shape, dtypes.INT64)


def full(draft, shape, dtype, depth):
    value = draft.literal(dtype)
    if draft.chance(0.5) and dtype.kind != "V":
        value = draft.new_scalar(dtype.type(draft.rng.randint(0, 99)))
    return draft.define(f"tl.full({shape}, {value}, {quoted(dtype)})", shape, dtype)


def gather(draft, shape, dtype, depth):
    if len(draft.inputs) >= MOST_INPUTS:
        return None
    array = draft.new_input([draft.rng.randint(1, 12) for _ in range(draft.rng.randint(1, 3))], dtype)
    padded, indices = draft.chance(0.5), ""
    for axis, extent in enumerate(array.layout.shape):
        index = tile(
            draft, _broadcastable(draft, shape) if axis else shape, draft.rng.choice(INTEGERS), depth - 1
        )
        inside = f"{index} % {array.name}.shape[{axis}]"
        indices += (
            draft.rng.choice([f"{index}", f"{index} % {extent + 3} - 1"]) if padded else inside
        ) + ", "
    return _loaded(
        draft, f"{array.name}.gather(({indices}){f', {_pad(draft, array)}' * padded})", shape, array
    )


def permute(draft, shape, dtype, depth):
    if len(shape) < 2:
        return None
    axes = draft.permutation(len(shape))
    source = tile(draft, [shape[axes.index(axis)] for axis in range(len(shape))], dtype, depth)
    return draft.define(f"{source}.permute({axes})", shape, dtype)


def _regrouped(draft, shape):
    """As many elements in other axes. Shuffled factors make reshapes that have no common refinement."""
    factors = []
    for extent in shape:
        for prime in range(2, extent + 1):
            while extent % prime == 0:
                factors.append(prime)
                extent //= prime
    if draft.may_keep and draft.chance(0.4):
        draft.rng.shuffle(factors)
    cuts = sorted(draft.rng.randint(0, len(factors)) for _ in range(draft.rng.randint(0, 3)))
    return tuple(math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, len(factors)], strict=True))


def reshape(draft, shape, dtype, depth):
    return draft.define(
        f"{tile(draft, _regrouped(draft, shape), dtype, depth)}.reshape({shape})", shape, dtype
    )


def index(draft, shape, dtype, depth):
    extents, keys = list(shape), [":"] * len(shape)
    for axis, extent in enumerate(shape):
        step, before, after = (
            draft.rng.choice([1, 1, 1, -1, -1, 2, -2, 3]),
            *draft.rng.choices([0, 0, 1, 4], k=2),
        )
        reach = (extent - 1) * abs(step)
        if draft.chance(0.6) and draft.room(_replace(extents, axis, before + reach + 1 + after)):
            extents[axis] = before + reach + 1 + after
            backwards = f"{before + reach}:{before - 1 if before else ''}:{step}"
            keys[axis] = f"{before}:{before + reach + 1}:{step}" if step > 0 else backwards
    if len(shape) < MOST_AXES and draft.room(extents) >= 3 and draft.chance(0.3):
        axis = draft.rng.randint(0, len(shape))
        extents.insert(axis, 3)
        keys.insert(axis, str(draft.rng.randint(-3, 2)))
    return (
        draft.define(f"{tile(draft, extents, dtype, depth)}[{', '.join(keys)}]", shape, dtype)
        if keys
        else None
    )


def broadcast(draft, shape, dtype, depth):
    source = tile(draft, _broadcastable(draft, shape), dtype, depth)
    return draft.define(f"{source}.broadcast_to({shape})", shape, dtype)


def join(draft, shape, dtype, depth):
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    if not axes:
        return None
    axis = draft.rng.choice(axes)
    if shape[axis] <= 4 and draft.chance(0.6):
        function, shapes = "stack", [_replace(shape, axis)] * shape[axis]
    else:
        cuts = sorted(
            {draft.rng.choice([shape[axis] // 2, draft.rng.randrange(1, shape[axis])]) for _ in range(2)}
        )
        extents = [b - a for a, b in zip([0, *cuts], [*cuts, shape[axis]], strict=True)]
        function, shapes = "concatenate", [_replace(shape, axis, extent) for extent in extents]
    parts = [tile(draft, part, dtype, depth - number) for number, part in enumerate(shapes)]
    return draft.define(f"tl.{function}([{', '.join(map(str, parts))}], axis={axis})", shape, dtype)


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
    source = tile(draft, extents, dtype, depth)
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
    return tile(draft, _broadcastable(draft, shape) if draft.chance(0.3) else shape, dtype, depth)


_ORDERED = ["tl.minimum({0}, {1})", "tl.maximum({1}, {0})", "tl.clip({0}, {1}, {2})"]
_BITWISE = ["~{0}", "{0} & {1}", "{1} | {0}", "{0} ^ {1}"]
_SIGNED = ["-{0}", "{0} + {1}", "{1} + {0}", "{0} - {1}", "{1} - {0}"]
_REAL = [*_SIGNED, *_ORDERED, "{0} * {1}", "{0} * {1} + {2}", "tl.abs({0})", "{0} // {1}", "{1} % {0}"]
_INTEGER = [*_REAL, *_BITWISE, "{0} << {1}", "{0} >> ({1} & 7)", "{0} ** ({1} & 7)"]
_ROUNDED = ["tl.floor({0})", "tl.ceil({0})", "tl.round({0})"]
_TEMPLATES = {
    "bool": [*_BITWISE, *_ORDERED],
    "int": _INTEGER,
    "uint": _INTEGER,
    "float": [*_REAL, *_ROUNDED, "{0} / {1}", "tl.sqrt(tl.abs({0}))", "tl.fma({0}, {1}, {2})"],
    "complex": [*_SIGNED, "tl.conj({0})"],
}


def _filled(draft, template, shape, dtype, depth):
    first = tile(draft, shape, dtype, depth)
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
    extents = _broadcastable(draft, shape) if draft.chance(0.3) else shape
    condition = draft.define(_filled(draft, template, extents, compared, depth - 1), extents, dtypes.BOOL)
    return draft.define(
        _filled(draft, f"tl.where({condition}, {{0}}, {{1}})", shape, dtype, depth), shape, dtype
    )


def reinterpret(draft, shape, dtype, depth):
    sources = [other for other in INTEGERS + FLOATS if other.itemsize == dtype.itemsize and other != dtype]
    if not sources or dtype.kind == "b":
        return None
    source = tile(draft, shape, draft.rng.choice(sources), depth)
    if source.dtype in FLOATS:
        source = f"tl.where(tl.isnan({source}), 1, {source})"  # a NaN's payload may differ
    return draft.define(f"{source}.view({quoted(dtype)})", shape, dtype)


def store(draft, output, depth):
    dtype = output.layout.dtype
    shape = _broadcastable(draft, output.tile_shape) if draft.chance(0.05) else output.tile_shape
    value = tile(draft, shape, draft.any_dtype(dtype if dtype in COMPUTED else dtypes.FLOAT32), depth)
    draft.write(f"{output.name}.store({draft.cast(value, dtype) if value.dtype.kind == 'c' else value})")


def _maybe_store(draft):
    output = draft.rng.choice(draft.outputs)
    if not output.ulps and draft.chance(0.25):
        store(draft, output, 1)


def after_a_store(draft, shape, dtype, depth):
    """A tile that was loaded never changes, whatever is stored meanwhile."""
    result = tile(draft, shape, dtype, depth)
    _maybe_store(draft)
    return result


def _condition(draft, depth):
    if draft.chance(0.3):
        return f"{tile(draft, (), draft.rng.choice(INTEGERS), depth)} % 2 == 0"
    first, second = f"{draft.integer()} % 2 == 0", f"{draft.integer()} % 3 > 0"
    return draft.rng.choice([first, f"not {second}", f"{first} and {second}", f"{first} or {second}"])


def _variable(draft, shape, dtype, depth):
    return draft.define(f"{tile(draft, shape, dtype, depth)}", shape, dtype)


def branch(draft, shape, dtype, depth):
    result = _variable(draft, shape, dtype, 0)
    for header in (f"if {_condition(draft, depth)}:", "else:")[: draft.rng.randint(1, 2)]:
        with draft.block(header):
            _maybe_store(draft)
            draft.write(f"{result} = {tile(draft, shape, dtype, depth)}")
    return result


def loop(draft, shape, dtype, depth):
    carried = [_variable(draft, shape, dtype, 0) for _ in range(draft.rng.choice([1, 1, 2]))]
    counter, turns = draft.name("i"), f"{draft.integer()} % 4"
    if is_while := draft.chance(0.3):
        draft.write(f"{counter} = {turns}")
    ranges = [turns, f"{turns} + 1", f"1, {turns} * 2, 2", f"{turns}, -1, -1"]
    header = f"while {counter} > 0:" if is_while else f"for {counter} in range({draft.rng.choice(ranges)}):"
    with draft.block(header, counter):
        fresh, old = tile(draft, shape, dtype, depth), _moved(draft, carried[-1])
        _maybe_store(draft)
        combined = f"{old} {'^' if dtype.kind == 'b' else draft.rng.choice('+-')} {fresh}"
        draft.write(f"{', '.join(map(str, carried))} = {', '.join(map(str, [combined, *carried[:-1]]))}")
        if is_while:
            draft.write(f"{counter} = {counter} - 1")
    return draft.rng.choice(carried)


def _moved(draft, source):
    """Source that may read a tile at other lanes, which rules out updating it in place."""
    if not source.shape:
        return source
    transposed = f"{source}.permute({draft.permutation(len(source.shape))}).reshape({source.shape})"
    return draft.rng.choice([source, source, f"{source}[::-1]", transposed])


LEAVES = {load_like: 12, load: 8, reuse: 6, load_output: 2, iota: 1.5, full: 0.5}
_MOVES = {permute: 4, reshape: 3, index: 3, broadcast: 1.5, join: 2.5, gather: 1.5}
STREAMED_FORMS = {**_MOVES, arithmetic: 8, where: 2, reinterpret: 0.7, load_like: 2, load: 1, reuse: 1}
FORMS = {**STREAMED_FORMS, reduce: 5, loop: 2.5, branch: 1.5, after_a_store: 1.5}
