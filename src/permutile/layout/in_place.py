"""`permute_in_place`: binds every step that `in_place_steps` plans, and only then runs them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from permutile import dispatch, shelter
from permutile.abi import ALIGNMENT
from permutile.arrays import Operand, adapter_of, borrow, launching
from permutile.arrays.window import ArrayWindow
from permutile.arrays.writes import report_write
from permutile.axes import is_contiguous, normalise_axes, transpose
from permutile.dispatch.calls import BoundLaunch
from permutile.dispatch.operation import Operation, Result
from permutile.dtypes import unsigned
from permutile.errors import ArgumentError
from permutile.kernel.arguments import OutputView
from permutile.layout import kernels
from permutile.layout.canonical import memory_order, split_elements, widest_word
from permutile.layout.in_place_steps import InPlaceStep, plan_steps
from permutile.layout.moves import Copy
from permutile.layout.tiles import machine_for
from permutile.runtime.caches import launch_cache
from permutile.runtime.cuda import gpu
from permutile.runtime.cuda.launcher import launch_unbroken
from permutile.runtime.launch import Prepared
from permutile.view import Shape, View, dense_strides

PLANS_KEPT = 64
WORKSPACE_SHARE = 8
LEAST_WORKSPACE_BYTES = 64 << 20  # With less there are more steps, and their runs are shorter.
# Of each of the two tiles that change places.
SWAPPED_BYTES = {"cpu": 64 << 10, "cuda": 16 << 10}
LONGEST_SIDE = 256
MOST_TILE_WORDS = 64  # of one element

# A plan counts the array's addresses from 0, and the workspace's from here.
_WORKSPACE = 1 << 60
_BYTE = unsigned(1)

_bound_steps = launch_cache(PLANS_KEPT)


class _Plan(NamedTuple):
    steps: tuple[InPlaceStep, ...]
    workspace_bytes: int
    result: View


class _Swap(Operation):
    """Transposes the square matrices of its `out`, whose axes are batch, row, column and byte."""

    def result(self, inputs: Sequence[View], out: View | None, sizes: Shape) -> Result:
        assert out is not None
        return Result(out.shape, out.dtype, out.device)

    def prepare(self, views: Sequence[View], sizes: Shape) -> Prepared:
        size, machine = int(views[0].shape[3]), machine_for(views[0])
        elements = transpose(views[0], (0, 1, 2))._replace(dtype=np.dtype(f"V{size}"))
        words = split_elements(elements, widest_word(size, [elements], machine))
        depth, side = min(words.shape[3], MOST_TILE_WORDS), LONGEST_SIDE
        while side * side * depth * words.dtype.itemsize > SWAPPED_BYTES[machine.target.kind]:
            side //= 2
        pair = words, transpose(words, (0, 2, 1, 3))
        return kernels.swap.prepare([OutputView(view, (1, side, side, depth)) for view in pair])


def permute_in_place(x: Any, axes: Any) -> Any:
    operand = borrow(x, write=True)
    view = operand.view
    key = view._replace(pointer=0), normalise_axes(axes, view.shape)
    plan = _plan(*key)
    result = _over(x, operand, plan.result._replace(dtype=view.dtype))
    if not plan.steps:
        return result
    operands = [operand]
    if plan.workspace_bytes:
        workspace = operand.adapter.empty((plan.workspace_bytes,), _BYTE, view.device)
        operands.append(borrow(workspace, write=True))
    starts = [each.view.pointer for each in operands]
    placed = key, *[start % ALIGNMENT for start in starts]
    steps = _bound_steps.get(placed) or _bound_steps.put(placed, [_bind(step, starts) for step in plan.steps])

    launches = [(bound.record, [starts[which] + at for which, at in places]) for bound, places in steps]

    def run_on_host() -> None:
        for (bound, _), (record, addresses) in zip(steps, launches, strict=True):
            misplaced = bound.run(record, addresses, b"", 0)
            assert not misplaced

    try:
        if view.device == "cpu":
            shelter.whole(run_on_host)
        else:  # Starting a thread for shelter would take longer than all the kernels do.
            launching(operands, functools.partial(launch_unbroken, gpu(view.device), steps, launches))
    finally:
        report_write([x])
    return result


@functools.lru_cache(PLANS_KEPT)
def _plan(view: View, axes: Shape) -> _Plan:
    if not is_contiguous(transpose(view, memory_order(view))):
        raise ArgumentError(
            f"permute_in_place needs a dense array, but shape {view.shape} with strides {view.strides} has "
            "gaps, repeats or a reversed axis. pt.permute makes a copy of any array"
        )
    nbytes = min(view.nbytes, max(view.nbytes // WORKSPACE_SHARE, LEAST_WORKSPACE_BYTES))
    source = transpose(view, axes)
    steps = tuple(plan_steps(source, View(_WORKSPACE, (nbytes,), (1,), _BYTE, view.device)))
    result = source._replace(strides=dense_strides(source.shape, view.dtype.itemsize))
    return _Plan(steps, nbytes if any(step.source for step in steps) else 0, result)


def _bind(step: InPlaceStep, starts: Sequence[int]) -> tuple[BoundLaunch, list[tuple[int, int]]]:
    """Also gives, for each of its views, whether that is in the workspace, and at which byte."""
    planned = [view for view in step if view is not None]
    places = [divmod(view.pointer, _WORKSPACE) for view in planned]
    *inputs, out = [
        view._replace(pointer=starts[which] + at) for view, (which, at) in zip(planned, places, strict=True)
    ]
    return dispatch.bind(
        Copy((Copy, None, None), inputs, out) if inputs else _Swap((_Swap,), (), out)
    ), places


def _over(x: Any, operand: Operand, view: View) -> Any:
    """An array like `x` over its memory, or a window where its type cannot make one."""
    adapter = operand.adapter
    array = adapter.laid_over(x, view.shape) if adapter_of(x) is adapter else None
    if array is not None:
        return array
    if isinstance(x, ArrayWindow):
        return x._with_view(view._replace(pointer=x._view.pointer))
    return ArrayWindow(x, adapter, operand.view._replace(pointer=0), view)
