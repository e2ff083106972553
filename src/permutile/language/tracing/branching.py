"""Traces a run-time choice: both sides, and the values that come out of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from permutile.dtypes import BOOL
from permutile.ir import nodes as ir
from permutile.ir.functions import COSTLY_FUNCTIONS
from permutile.language.author import values
from permutile.language.author.python_numbers import as_choice
from permutile.language.author.tile import Tile
from permutile.language.engine import here
from permutile.language.tracing.effects import Snapshot
from permutile.language.tracing.merging import combine, is_same, joint_type
from permutile.language.tracing.recorder import OpenBody, Recorder

# Computing this many operations for nothing costs about what a tile's trip through a buffer does.
MOST_SPARE_OPERATIONS = 4


def _is_light(body: ir.Body) -> bool:
    """Whether it is arithmetic, and so little that it may run when it is not wanted."""
    arithmetic = [node for node in body if isinstance(node, ir.Apply | ir.Cast)]
    on_tiles = [node for node in arithmetic if node.shape]
    return (
        len(arithmetic) + sum(isinstance(node, ir.Broadcast | ir.CheckValue) for node in body) == len(body)
        and len(on_tiles) <= MOST_SPARE_OPERATIONS
        and not any(isinstance(node, ir.Apply) and node.function in COSTLY_FUNCTIONS for node in on_tiles)
    )


def _reads_a_tile(scalar: ir.Value) -> bool:
    """Whether it may come from a lane of a tile, and so from one past an edge."""
    pending, seen = [scalar], {scalar}
    while pending:
        value = pending.pop()
        if value.shape or isinstance(value, ir.Variable):
            return True
        pending += set(ir.operands(value)) - seen
        seen.update(ir.operands(value))
    return False


class Branches:
    """Call `begin` and `end` around each side, then `merge` for each result, then `finish`."""

    def __init__(self, recorder: Recorder, condition: ir.Value, surroundings: Snapshot) -> None:
        recorder.require_visible(condition)
        self._recorder, self._condition, self._surroundings = recorder, condition, surroundings
        self._sides: list[OpenBody] = []
        self._merges: list[tuple[ir.Merge, Tile]] = []
        self.location = here()

    def begin(self) -> None:
        self._sides.append(OpenBody())
        self._recorder.open(self._sides[-1])

    def end(self) -> None:
        self._recorder.close(self._sides[-1])
        self._surroundings.require_unchanged()

    def trace(self, side: Callable[[], Any]) -> Any:
        self.begin()
        outcome = side()
        self.end()
        return outcome

    def merge(self, if_true: Any, if_false: Any) -> Any:
        """Raises Mismatch if the two cannot be one value."""
        return combine(if_true, if_false, self._merge_leaves)

    def _merge_leaves(self, *leaves: Any) -> Any:
        if is_same(*leaves):
            return leaves[0]
        dtype, weak = joint_type(*leaves)
        outcomes = []
        for side, leaf in zip(self._sides, leaves, strict=True):
            self._recorder.open(side)
            outcomes.append(as_choice(values.as_operand(leaf), dtype, weak))
            self._recorder.require_visible(outcomes[-1])
            self._recorder.close(side)
        variable = ir.Variable(outcomes[0].shape, dtype, location=self.location)
        self._merges.append((ir.Merge(variable, *outcomes), Tile(variable, weak)))
        return self._merges[-1][1]

    def finish(self) -> None:
        if_true, if_false = (side.body for side in self._sides)
        if _is_light(if_true + if_false):
            # Without a branch no tile needs a buffer, and the prover and the host can see through scalars.
            self._inline(if_true, True)
            self._inline(if_false, False)
            for merge, tile in self._merges:
                tile._value = self._select(merge.if_true, merge.if_false)
            return
        merges = tuple(merge for merge, _ in self._merges)
        self._recorder.append(ir.If(self._condition, if_true, if_false, merges, location=self.location))
        for merge in merges:
            self._recorder.define(merge.variable)

    def _inline(self, body: ir.Body, truth: bool) -> None:
        """A check keeps the side's condition as its guard, so that the side not taken cannot fail."""
        taken = self._condition
        if not truth and any(isinstance(node, ir.CheckValue) for node in body):
            taken = values.apply("invert", taken)
        for node in body:
            if isinstance(node, ir.CheckValue):
                guard = taken if node.guard is None else values.apply("bitwise_and", taken, node.guard)
                self._recorder.perform(replace(node, guard=guard))
            else:
                assert isinstance(node, ir.Value)
                self._recorder.emit(node)

    def _select(self, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        if if_true.dtype == BOOL:
            if if_false in (self._condition, values.constant(False, BOOL)):
                return values.apply("bitwise_and", self._condition, if_true)
            if if_true in (self._condition, values.constant(True, BOOL)):
                return values.apply("bitwise_or", self._condition, if_false)
        condition = self._condition
        if if_true.shape or _reads_a_tile(condition):
            condition = self._recorder.emit(ir.Broadcast(if_true.shape, BOOL, condition, is_branch=True))
        return values.apply("where", condition, if_true, if_false)
