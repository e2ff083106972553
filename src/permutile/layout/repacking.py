"""Moves and `elementwise` where an input or `out` has 4-bit elements.

Such an array first gets a view whose strides count half bytes, which splits, transposes and broadcasts as any
other. Then each packed axis is cut into pairs, and the kernel sees whole bytes again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from permutile.arrays import as_device, borrow, shape_of
from permutile.arrays.packed import UNPACKED, PackedArray, name_of
from permutile.axes import broadcast, broadcast_shapes, index, normalise_axes, pick, split, transpose
from permutile.dispatch.calls import launch
from permutile.dispatch.operation import Result, common_device
from permutile.dtypes import SCALAR_TYPES, DType, after_cast, check_cast, kind, native, scalar_key, unsigned
from permutile.errors import ArgumentError
from permutile.kernel.arguments import OutputView
from permutile.kernel.fingerprint import fingerprint
from permutile.layout import copies, nibbles
from permutile.layout.canonical import simplify
from permutile.layout.inference import infer
from permutile.layout.library import LibraryOperation
from permutile.layout.patterns import recipe
from permutile.layout.tiles import kernel_arguments, machine_for
from permutile.runtime.launch import Prepared
from permutile.schedule.tiling import side_of
from permutile.view import Shape, View


class _Request(NamedTuple):
    operation: type
    dtype: Any  # the caller's
    packs: str | None  # the 4-bit dtype of `out`
    kinds: tuple[str, ...]  # of the operands, as `nibbles.repack` takes them
    axes: Shape | None  # of a permutation. If it splits axes, the sizes are the split shape and the final one
    identity: Any  # of the function and of its scalars' types


class _Repack(LibraryOperation):
    """The context is the function, or None for a move."""

    request: _Request

    def _sources(self, inputs: Sequence[View], sizes: Shape) -> list[View]:
        """With their axes as the output has them."""
        axes, kinds = self.request.axes, [each for each in self.request.kinds if each != "scalar"]
        sources = [_elements(view, each) for view, each in zip(inputs, kinds, strict=True)]
        if axes is None:
            return sources
        return [transpose(split(sources[0], sizes[: len(axes)]) if sizes else sources[0], axes)]

    def _operands(self, arrays: Sequence[Any]) -> list[Any]:
        """These in the places of the arrays, and the scalars between them."""
        remaining, scalars = iter(arrays), iter(self.scalars)
        return [next(scalars if each == "scalar" else remaining) for each in self.request.kinds]

    def _computed_dtype(self, sources: Sequence[View]) -> DType:
        dtypes = [source.dtype for source in sources]
        return dtypes[0] if self.context is None else infer(self.context, self._operands(dtypes)).dtype

    def checked_result(self, views: Sequence[View], sizes: Shape) -> Result:
        count, (_, asked, packs, _, axes, _) = len(self.inputs), self.request
        sources, out = self._sources(views[:count], sizes), views[count] if len(views) > count else None
        device = common_device(sources or views)
        shape = sizes[len(axes) :] if sizes and axes else broadcast_shapes([view.shape for view in sources])
        dtype = self._computed_dtype(sources)
        if packs is None or out is None:
            result = Result(shape, after_cast(dtype, asked), device, broadcasts=axes is None)
            result.check(out)
            return result
        check_cast(dtype, UNPACKED[packs])
        if (name := dtype.name if asked is None else name_of(asked)) not in (packs, UNPACKED[packs].name):
            raise ArgumentError(
                f"out has dtype {packs}, but the result has dtype {name}. To cast, pass dtype=out.dtype"
            )
        elements = _elements(out, packs)
        apart = elements._replace(
            strides=tuple(stride * elements.dtype.itemsize for stride in elements.strides)
        )
        Result(shape, elements.dtype, device, broadcasts=axes is None).check(apart)
        return Result(out.shape, out.dtype, out.device)

    def prepare(self, views: Sequence[View], sizes: Shape) -> Prepared:
        _, asked, packs, kinds, _, _ = self.request
        sources, out = self._sources(views[:-1], sizes), _elements(views[-1], packs)
        dtype = self._computed_dtype(sources)
        out = split(out, sources[0].shape) if sizes else out
        are_packed = [each != "array" for each in kinds if each != "scalar"]
        pairs = [(out, packs is not None)]
        pairs += [(broadcast(view, out.shape), each) for view, each in zip(sources, are_packed, strict=True)]
        axes = [_packed_axis(view) if is_packed else None for view, is_packed in pairs]
        own, theirs = axes[0], next((axis for axis in axes[1:] if axis is not None), None)
        # Both cuts leave a new last axis. That of the output is taken apart, and that of the inputs stays.
        theirs = None if theirs == own else theirs
        out, *sources = [
            _in_bytes(*pair, [axis for axis in (theirs, own) if axis is not None]) for pair in pairs
        ]
        if own is not None:
            out, sources = index(out, (..., 0)), [index(view, (..., k)) for k in (0, 1) for view in sources]
        # This stands for no array: it tells where the axis of pairs has gone.
        marker = out._replace(strides=(*[0] * (len(out.shape) - 1), int(theirs is not None)))
        *simple, marker = simplify([out, *sources, marker])
        (out, tile, _, _), *sources = kernel_arguments(simple, machine_for(out))
        pair_axis = next(((axis, int(step < 0)) for axis, step in enumerate(marker.strides) if step), None)
        if pair_axis is not None:
            tile = _with_pairs(tile, pair_axis[0], simple[1 + are_packed.index(True)])
        arguments = self._operands(sources[: len(are_packed)])
        if packs is not None:
            arguments += self._operands(sources[len(are_packed) :])
            # A cast to the unpacked dtype, if that was asked for, comes before the one to 4 bits.
            dtype = dtype if asked is None or name_of(asked) == packs else UNPACKED[packs]
        constants: dict[str, Any] = {"kinds": kinds, "pair_axis": pair_axis, "dtype": dtype, "packs": packs}
        prepared = nibbles.repack.prepare([OutputView(out, tile), *arguments], fn=self.context, **constants)
        return prepared if packs is None else prepared._replace(convert=lambda scalars: [*scalars, *scalars])


def _with_pairs(tile: Shape, axis: int, packed: View) -> Shape:
    """The tile with both halves of each byte. If it had only one, its rows are halved to keep its size."""
    found, order = list(tile), side_of(packed).order
    if tile[axis] == 1 and order:
        found[order[0]] = -(-tile[order[0]] // 2)
    found[axis] = 2
    return tuple(found)


def _elements(view: View, name: str | None) -> View:
    """A packed array's view of its elements, with their unpacked dtype and strides in half bytes."""
    if name not in UNPACKED:
        return view
    shape = (*view.shape[:-1], view.shape[-1] * view.dtype.itemsize * 2)
    return View(view.pointer, shape, (*[2 * s for s in view.strides[:-1]], 1), UNPACKED[name], view.device)


def _packed_axis(view: View) -> int:
    return next(axis for axis, stride in enumerate(view.strides) if view.shape[axis] > 1 and stride == 1)


def _in_bytes(view: View, is_packed: bool, axes: Sequence[int]) -> View:
    """Each of these axes goes by pairs, and gets a new last axis within the pair."""
    shape, strides = list(view.shape), list(view.strides)
    for axis in axes:
        shape.append(2)
        strides.append(strides[axis])
        shape[axis], strides[axis] = shape[axis] // 2, strides[axis] * 2
    if is_packed:
        strides, view = [stride // 2 for stride in strides], view._replace(dtype=unsigned(1))
    return view._replace(shape=tuple(shape), strides=tuple(strides))


def _is_in_order(x: PackedArray, write: bool = False) -> bool:
    """Whether the bytes of its last axis follow one another in memory, lowest first."""
    view = borrow(x.array, write=write).view
    if view.shape[:-1] != x.shape[:-1] or view.shape[-1] * view.dtype.itemsize * 2 != x.shape[-1]:
        raise ArgumentError("the array has changed its shape or dtype since pt.packed")
    return view.dtype.isnative and (view.shape[-1] < 2 or view.strides[-1] == view.dtype.itemsize)


def _in_order(x: PackedArray) -> Any:
    return copies.copy(x.array, None, native(borrow(x.array).view.dtype), None)


def _launch(
    fn: Callable[..., Any] | None,
    operands: Sequence[Any],
    out: Any,
    dtype: Any,
    axes: Shape | None = None,
    sizes: Shape = (),
) -> Any:
    kinds: list[str] = []
    arrays: list[Any] = []
    scalars: list[Any] = []
    for operand in operands:
        if type(operand) is PackedArray:
            kinds.append(operand.dtype)
            arrays.append(operand.array if _is_in_order(operand) else _in_order(operand))
            continue
        if type(operand) is np.ndarray and not operand.ndim and kind(operand.dtype) != "opaque":
            operand = operand[()]
        is_scalar = fn is not None and isinstance(operand, SCALAR_TYPES)
        kinds.append("scalar" if is_scalar else "array")
        (scalars if is_scalar else arrays).append(operand)
    types = map(scalar_key, scalars)
    packs, identity = out.dtype if type(out) is PackedArray else None, fn and (fingerprint(fn), *types)
    request = _Request(_Repack, dtype, packs, tuple(kinds), axes, identity)
    if packs is None:
        return launch(request, arrays, out, scalars, sizes, fn)
    if _is_in_order(out, write=True):
        launch(request, arrays, out.array, scalars, sizes, fn)
    else:
        operand = borrow(out.array)
        _, shape, _, holder, device = operand.view
        detour = launch(
            request, arrays, operand.adapter.empty(shape, native(holder), device), scalars, sizes, fn
        )
        copies.copy(detour, out.array, holder, None)
    return out


def _shape(x: Any) -> Shape:
    return x.shape if type(x) is PackedArray else shape_of(x)


def permute(x: Any, axes: Any, out: Any, dtype: Any) -> Any:
    return _launch(None, (x,), out, dtype, normalise_axes(axes, _shape(x)))


def copy(x: Any, out: Any, dtype: Any, device: Any) -> Any:
    """Between devices the input crosses as it is, and is repacked on the other side."""
    bare, bare_out = (each.array if type(each) is PackedArray else each for each in (x, out))
    if device is not None or out is not None:
        target = as_device(device) if device is not None else borrow(bare_out).view.device
        if target != borrow(bare).view.device:
            moved = copies.copy(bare, None, None, target)
            x = moved if bare is x else PackedArray(moved, x.dtype, x.shape)
    return _launch(None, (x,), out, dtype)


def rearrange(x: Any, pattern: str, out: Any, dtype: Any, sizes: Mapping[str, Any]) -> Any:
    """Where the pattern cuts bytes in two, the elements are unpacked in between."""
    parts, axes, final = recipe(pattern, _shape(x), sizes)
    if type(x) is PackedArray and _ends_oddly(parts):
        return copies.rearrange(_launch(None, (x,), None, None), pattern, out, dtype, sizes)
    if type(out) is PackedArray and _ends_oddly(pick(parts, axes)):
        unpacked = copies.rearrange(x, pattern, None, None, sizes)
        return _launch(None, (unpacked,), out, dtype, tuple(range(len(final))))
    return _launch(None, (x,), out, dtype, axes, parts + final)


def _ends_oddly(shape: Shape) -> bool:
    return next((extent for extent in reversed(shape) if extent != 1), 1) % 2 == 1


def elementwise(fn: Callable[..., Any], operands: Sequence[Any], out: Any, dtype: Any) -> Any:
    if fn is None:
        infer(fn, ())  # which says that it is no function
    return _launch(fn, operands, out, dtype)
