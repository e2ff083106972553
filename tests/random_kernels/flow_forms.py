"""Forms with stores, branches and loops."""

from kernel_draft import COMPUTED, INTEGERS

from permutile import dtypes


def store(draft, output, depth):
    dtype = output.layout.dtype
    shape = draft.broadcastable(output.tile_shape) if draft.chance(0.05) else output.tile_shape
    value = draft.tile(shape, draft.any_dtype(dtype if dtype in COMPUTED else dtypes.FLOAT32), depth)
    draft.write(f"{output.name}.store({draft.cast(value, dtype) if value.dtype.kind == 'c' else value})")


def _maybe_store(draft):
    output = draft.rng.choice(draft.outputs)
    if not output.ulps and draft.chance(0.25):
        store(draft, output, 1)


def after_a_store(draft, shape, dtype, depth):
    """A tile that was loaded never changes, whatever is stored meanwhile."""
    result = draft.tile(shape, dtype, depth)
    _maybe_store(draft)
    return result


def _foldable(draft):
    """Source of 0, 1 or 2 that becomes a constant when an extent is compiled in."""
    output = draft.rng.choice(draft.outputs)
    if not output.tile_shape:
        return f"{draft.integer()} % 3"
    return f"({output.name}.shape[0] - {output.layout.shape[0] - draft.rng.choice([0, 1, 1, 2])})"


def _condition(draft, depth):
    if draft.chance(0.15):
        return f"{_foldable(draft)} > 0"
    if draft.chance(0.3):
        return f"{draft.tile((), draft.rng.choice(INTEGERS), depth)} % 2 == 0"
    first, second = f"{draft.integer()} % 2 == 0", f"{draft.integer()} % 3 > 0"
    return draft.rng.choice([first, f"not {second}", f"{first} and {second}", f"{first} or {second}"])


def _variable(draft, shape, dtype, depth):
    return draft.define(f"{draft.tile(shape, dtype, depth)}", shape, dtype)


def branch(draft, shape, dtype, depth):
    result = _variable(draft, shape, dtype, 0)
    for header in (f"if {_condition(draft, depth)}:", "else:")[: draft.rng.randint(1, 2)]:
        with draft.block(header):
            _maybe_store(draft)
            draft.write(f"{result} = {draft.tile(shape, dtype, depth)}")
    return result


def loop(draft, shape, dtype, depth):
    carried = [_variable(draft, shape, dtype, 0) for _ in range(draft.rng.choice([1, 1, 2]))]
    counter = draft.name("i")
    turns = _foldable(draft) if draft.chance(0.3) else f"{draft.integer()} % 4"
    if is_while := draft.chance(0.3):
        draft.write(f"{counter} = {turns}")
    ranges = [turns, f"{turns} + 1", f"1, {turns} * 2, 2", f"{turns}, -1, -1"]
    header = f"while {counter} > 0:" if is_while else f"for {counter} in range({draft.rng.choice(ranges)}):"
    with draft.block(header, counter):
        fresh, old = draft.tile(shape, dtype, depth), _moved(draft, carried[-1])
        _maybe_store(draft)
        if draft.chance(0.2):
            with draft.block(f"if {_condition(draft, 0)}:"):
                draft.write("break" if is_while else draft.rng.choice(["break", "continue"]))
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
