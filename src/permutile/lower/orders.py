"""Groups a stage's operands by the order they lie in, and marks where values move to the sink's order."""

import math
from dataclasses import replace

from permutile.schedule.tiling import MINOR
from permutile.stages import nodes as s
from permutile.view import Shape

# Two orders that share a run this long are as good as one: every vector and memory sector is used whole.
SHARED_RUN_BYTES = 64
MOST_CHOICES = 4  # Each is unrolled into code of its own.


def is_major(access: s.Access, box: Shape) -> bool:
    order = access.order
    return bool(order) and math.prod(box[axis] for axis in order) * MINOR > math.prod(box)


def agree(access: s.Access, other: Shape, box: Shape) -> bool:
    """Whether going through the box in the other order, fastest axis first, suits the access."""
    order, run = access.order, access.itemsize
    for axis, theirs in zip(order, (axis for axis in other if axis in order), strict=False):
        if axis != theirs:
            return run >= SHARED_RUN_BYTES
        run *= box[axis]
    return True


def with_choices(stage: s.Stage, extents: Shape) -> Shape:
    """These extents, with all of the first short axis along which the value chooses by position alone.

    `tl.stack` makes such an axis. Code that has all of it makes each choice at compile time, and loads once
    what the choices share.
    """
    for node in s.varying(stage.value):
        if isinstance(node, s.Compute) and node.function == "where" and len(node.operands[0].axes) == 1:
            (axis,), parts = node.operands[0].axes, s.varying(node.operands[0])
            if stage.box[axis] <= MOST_CHOICES and not any(isinstance(x, s.Read | s.Pick) for x in parts):
                return (*extents[:axis], stage.box[axis], *extents[axis + 1 :])
    return extents


def fold_axes(stage: s.Stage) -> tuple[Shape, Shape]:
    """All the axes of a reduction, the fastest in its main operand first; and the reduced ones."""
    major = [read.access for read in stage.reads if is_major(read.access, stage.box)]
    lead = major[0].order if major else ()
    order = (*lead, *(axis for axis in reversed(range(len(stage.box))) if axis not in lead))
    return order, tuple(axis for axis, stride in enumerate(stage.sink.strides) if not stride.scale)


def with_reorders(stage: s.Stage) -> s.Stage:
    """Wraps in a Reorder each part of the value that lies in another order, where it is narrowest."""
    if stage.fold:
        return stage
    box, nodes = stage.box, s.varying(stage.value)
    guides: dict[s.Expr, s.Access | None] = {}  # the one foreign order below a node, or None for several
    costs: dict[s.Expr, int] = {}  # the fewest bytes a point that must move for this node
    for node in nodes:
        below = [guides[operand] for operand in node.operands if operand in guides]
        if isinstance(node, s.Read) and is_major(node.access, box):
            guides[node] = None if agree(node.access, stage.sink.order, box) else node.access
            costs[node] = node.dtype.itemsize
        elif below:
            first = below[0]
            same = (
                first
                and not isinstance(node, s.Pick)
                and all(g and agree(g, first.order, box) for g in below)
            )
            guides[node] = first if same else None
            costs[node] = min(node.dtype.itemsize, sum(costs[x] for x in set(node.operands) if x in costs))

    moved, reached = set[s.Expr](), {stage.value}
    for node in reversed(nodes):
        if node not in reached:
            continue
        if guides.get(node) and (
            isinstance(node, s.Read)
            or node.dtype.itemsize < sum(costs[x] for x in set(node.operands) if x in costs)
        ):
            moved.add(node)
        else:
            reached.update(node.operands)

    def change(old: s.Expr, new: s.Expr) -> s.Expr:
        guide = guides.get(old)
        return s.Reorder(old.dtype, guide, operands=(old,)) if guide and old in moved else new

    return replace(stage, value=s.rewrite(stage.value, change)) if moved else stage
