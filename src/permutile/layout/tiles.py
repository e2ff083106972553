"""Gives simplified views their tile, and prepares the kernel that moves one to another."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from permutile.dtypes import BOOL
from permutile.kernel.arguments import OutputView
from permutile.layout import kernels
from permutile.layout.canonical import simplify, simplify_move
from permutile.machines import Machine
from permutile.runtime.backends import backend_for
from permutile.runtime.launch import Prepared
from permutile.schedule.hints import Hints
from permutile.schedule.tiling import choose_tile, side_of
from permutile.symbols import example_view
from permutile.view import Shape, View

SHORT_RUN = 256  # Launches that each write a part of so few bytes share too many cache lines.


def machine_for(view: View) -> Machine:
    return backend_for(view.device).machine


def is_on_gpu(view: View) -> bool:
    return machine_for(view).target.kind == "cuda"


def run_alike(view: View, other: View) -> bool:
    """Whether the same axis is the fastest in both."""
    return side_of(view).order[:1] == side_of(other).order[:1]


def kernel_arguments(views: Sequence[View], machine: Machine) -> list[Any]:
    """For simplified views: the output, cut into tiles that suit them all, then the inputs."""
    return [OutputView(views[0], choose_tile(list(map(example_view, views)), machine)), *views[1:]]


def tile_beside(view: View, other: View) -> Shape:
    """A tile of the view that also suits the strides of another, of any extents."""
    example = example_view(view)
    return choose_tile([example, example_view(other)._replace(shape=example.shape)], machine_for(view))


def with_whole_axes(tile: Shape, extents: Mapping[int, int]) -> Shape:
    """The tile with these extents. Its slowest other axes shrink, so that it at most doubles."""
    found = [extents.get(axis, extent) for axis, extent in enumerate(tile)]
    for axis in range(len(tile)):
        while axis not in extents and found[axis] > 1 and math.prod(found) > 2 * math.prod(tile):
            found[axis] = (found[axis] + 1) // 2
    return tuple(found)


def blocks_over(view: View, tile: Shape) -> OutputView:
    """What `pt.blocks` is for a kernel's author."""
    return OutputView(view._replace(strides=(0,) * len(tile), dtype=BOOL), tile, stores=False)


def prepare_move(output: View, source: View, hints: Hints | None = None) -> Prepared:
    """`hints` may have a `block_order`, which names axes of the output."""
    return kernels.move.prepare(*move_arguments(output, source, hints))


def move_arguments(output: View, source: View, hints: Hints | None) -> tuple[list[Any], Hints | None]:
    """Those of `kernels.move`, and the hints in terms of its axes."""
    views, machine = (output, source), machine_for(output)
    simple = simplify_move(views, machine) if source.dtype == output.dtype else simplify(views)
    return kernel_arguments(simple, machine), _carried_over(hints, output, simple[0])


def _carried_over(hints: Hints | None, output: View, simple: View) -> Hints | None:
    """Each simplified axis goes where the first of its parts is in the block order."""
    if hints is None or hints.block_order is None:
        return hints
    steps = [abs(output.strides[axis]) for axis in hints.block_order if output.shape[axis] > 1]
    named = [sum(stride > step for stride in simple.strides[:-1]) for step in steps]
    return replace(hints, block_order=tuple(dict.fromkeys([*named, *range(len(simple.shape))])))
