"""Forms that rearrange the lanes of other tiles."""

import math

from kernel_draft import MOST_AXES


def _replace(shape, axis, *extents):
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def permute(draft, shape, dtype, depth):
    if len(shape) < 2:
        return None
    axes = draft.permutation(len(shape))
    source = draft.tile([shape[axes.index(axis)] for axis in range(len(shape))], dtype, depth)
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
        f"{draft.tile(_regrouped(draft, shape), dtype, depth)}.reshape({shape})", shape, dtype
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
        draft.define(f"{draft.tile(extents, dtype, depth)}[{', '.join(keys)}]", shape, dtype)
        if keys
        else None
    )


def broadcast(draft, shape, dtype, depth):
    source = draft.tile(draft.broadcastable(shape), dtype, depth)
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
    parts = [draft.tile(part, dtype, depth - number) for number, part in enumerate(shapes)]
    return draft.define(f"tl.{function}([{', '.join(map(str, parts))}], axis={axis})", shape, dtype)
