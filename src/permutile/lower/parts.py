"""Cuts large stages into blocks that fit the caches, and marks the moves within each."""

from collections.abc import Container
from typing import NamedTuple

from permutile.dtypes import BOOL, INT64
from permutile.lower import boxes, orders
from permutile.lower.lowering import Lowered
from permutile.machines import TileCosts
from permutile.schedule.gpu_tiles import Side
from permutile.schedule.tiling import ranked_boxes
from permutile.stages import nodes as s
from permutile.stages.indices import integer
from permutile.view import Shape


class Parts(NamedTuple):
    """The items of one tile."""

    number: int
    continue_rows: bool  # Each part goes on with the rows of the last. Otherwise the next tile does.


def divide(lowered: Lowered, costs: TileCosts, pinned: Container[s.Stage] = ()) -> Parts:
    """Changes the body. Blocks become items if the kernel is divisible, and else the turns of a loop.

    A pinned stage keeps its box as it is.
    """
    body, spread = lowered
    s.replace_stages(body, lambda stage: [stage if stage in pinned else boxes.merged(stage)])
    blocks = {stage: _block(stage, costs) for stage in s.stages(body) if stage not in pinned}
    counts = {stage: boxes.part_count(stage.box, block) for stage, block in blocks.items()}
    parts = max(counts.values(), default=1) if spread else 1
    place = s.Place(INT64, None)

    def replacement(stage: s.Stage) -> list[s.Statement]:
        if stage in pinned:
            return [stage]
        count, counter = counts[stage], s.Local(INT64)
        part = boxes.part_of(stage, blocks[stage], place if spread else counter) if count > 1 else stage
        part = orders.with_reorders(part)
        if count == parts:
            return [part]
        if spread:
            return [s.Branch(s.Compute(BOOL, "less", operands=(place, integer(count))), [part], [])]
        return [s.Loop(counter, integer(0), integer(count), integer(1), [part])]

    s.replace_stages(body, replacement)
    cuts_rows = any(
        block[axis] < stage.box[axis]
        for stage, block in blocks.items()
        for axis in s.contiguous_axes(stage.sink, stage.box)[0]
    )
    return Parts(parts, cuts_rows)


def _block(stage: s.Stage, costs: TileCosts) -> Shape:
    """All of the stage, unless it is larger than any tile that we would choose."""
    major = [x for x in stage.accesses if x is stage.sink or orders.is_major(x, stage.box)]
    if stage.fold or stage.volume * max(x.itemsize for x in major) <= costs.most_bytes:
        return stage.box
    sides = tuple(Side(x.order, x.itemsize) for x in major)
    return orders.with_choices(stage, ranked_boxes(stage.box, sides, costs)[0][1])
