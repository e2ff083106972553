"""The public layout functions. Each goes to `layout`, or to a framework's integration if its array needs one.

They take NumPy, torch, CuPy and JAX arrays, `DeviceArray`, and any producer of DLPack or the CUDA array
interface, with any strides. A result is C-contiguous, on the inputs' device, and of the type of the first
input that is not NumPy's. If `out` overlaps an input, the result is as if all inputs were read first.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from numpy import ndarray

from permutile import layout
from permutile.dtypes import as_dtype
from permutile.integrations import route

ShapeLike: TypeAlias = int | Sequence[int]


def permute(x: Any, axes: Sequence[int] | None = None, *, out: Any = None, dtype: Any = None) -> Any:
    """Copies `x` with its axes in another order.

    Args:
        x: An array with any strides. A torch tensor keeps its gradient, and a Dask array stays lazy.
        axes: Output axis `d` is input axis `axes[d]`. Negative axes count from the end; None reverses them.
        out: Where to write the result, with any strides. It is returned.
        dtype: Cast to this type in the same pass. Without it, each element's bits are copied.
    """
    if type(x) is not ndarray and (integration := route(x)) is not None:
        return integration.permute(x, axes, out=out, dtype=dtype)
    return layout.permute(x, axes, out, dtype)


def contiguous(x: Any, order: Literal["C", "F"] = "C") -> Any:
    """Returns `x` itself if it is contiguous in C or Fortran order, as asked, and else a copy that is."""
    if type(x) is not ndarray and (integration := route(x)) is not None:
        return integration.contiguous(x, order)
    return layout.contiguous(x, order)


def copy(x: Any, *, out: Any = None, dtype: Any = None, device: Any = None) -> Any:
    """Copies from any layout to any other, also between the host and a GPU.

    Args:
        x: An array with any strides. A torch tensor keeps its gradient.
        out: Where to write, on any device and with any strides. `x` is broadcast to it, and it is returned.
        dtype: Cast to this type in the same pass. It is needed whenever `out` differs from `x` in dtype.
        device: Where the result goes: by default where `out` is, or else where `x` is.
    """
    if type(x) is not ndarray and (integration := route(x)) is not None:
        return integration.copy(x, out=out, dtype=dtype, device=device)
    return layout.copy(x, out, dtype, device)


def rearrange(x: Any, pattern: str, /, *, out: Any = None, dtype: Any = None, **sizes: int) -> Any:
    """Copies `x` by an einops pattern, in one pass whatever its strides.

    Args:
        x: An array with any strides. A torch tensor keeps its gradient, and a Dask array stays lazy.
        pattern: For example "b (h p) (w q) c -> b (h w) (p q c)".
        out: Where to write the result, with any strides. It is returned.
        dtype: Cast to this type in the same pass.
        sizes: The extents of those axes of the pattern that the shape of `x` does not settle.
    """
    if type(x) is not ndarray and (integration := route(x)) is not None:
        return integration.rearrange(x, pattern, out=out, dtype=dtype, **sizes)
    return layout.rearrange(x, pattern, out, dtype, sizes)


def elementwise(fn: Callable[..., Any], *operands: Any, out: Any = None, dtype: Any = None) -> Any:
    """Applies `fn` to the elements of arrays in any layouts, broadcast together, in one pass.

    Args:
        fn: Takes a value for each operand and returns one, using operators and `permutile.language`.
        operands: Arrays and scalars. A scalar's new value compiles nothing. An operand may be `out` itself.
        out: Where to write the result, with any strides. It is returned.
        dtype: Cast the result to this type. It is needed whenever `out` differs from the result in dtype.
    """
    for operand in operands:
        if type(operand) is not ndarray and (integration := route(operand)) is not None:
            return integration.elementwise(fn, *operands, out=out, dtype=dtype)
    return layout.elementwise(fn, operands, out, dtype)


def full(shape: ShapeLike, value: Any, dtype: Any = None, *, like: Any = None, device: Any = None) -> Any:
    """A new array in which every element is `value`.

    Args:
        shape: An extent, or one for each axis.
        value: Converted once, as by `fill`.
        dtype: By default that of `like`, or else the one that NumPy gives `value`.
        like: An array whose type, device and dtype the result takes.
        device: Overrides the device of `like`. With no `like`, "cuda" gives a `DeviceArray`.
    """
    return layout.full(shape, value, dtype, like, device)


def zeros(shape: ShapeLike, dtype: Any = None, *, like: Any = None, device: Any = None) -> Any:
    """A new array of zeros: float64, unless `dtype` or `like` says otherwise. See `full`."""
    return layout.zeros(shape, dtype, like, device)


def ones(shape: ShapeLike, dtype: Any = None, *, like: Any = None, device: Any = None) -> Any:
    """A new array of ones: float64, unless `dtype` or `like` says otherwise. See `full`."""
    return layout.ones(shape, dtype, like, device)


def empty(shape: ShapeLike, dtype: Any = None, *, like: Any = None, device: Any = None) -> Any:
    """A new array with any contents: float64, unless `dtype` or `like` says otherwise. See `full`."""
    return layout.empty(shape, dtype, like, device)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    like: Any = None,
    device: Any = None,
) -> Any:
    """The numbers from `start` up to, and without, `stop`. Given one number, they run from 0 to it.

    Element `i` is `start + i * step`, computed in int64 if all three are integers and else in float64, then
    converted once to `dtype`. For `like` and `device`, see `full`.
    """
    return layout.arange(start, stop, step, dtype, like, device)


def fill(out: Any, value: Any) -> Any:
    """Sets every element of `out`, which may have any strides, and returns it.

    A value of the array's own dtype keeps its bits. Another number is cast as in a kernel, except that a
    Python integer must fit an integer dtype.
    """
    return layout.fill(out, value)


class PermutePlan(layout.Plan):
    """A permutation that is checked and compiled ahead of its calls. It always runs compiled code.

    The kernel is for contiguous, aligned arrays; other layouts may compile when they are first met.

    Args:
        shape: That of the input.
        axes: As for `permute`.
        dtype: That of the input and the output.
        device: Where they are.
        hints: As for `kernel`. Here `block_order` lists the output's axes.
    """

    def __call__(self, x: Any, out: Any = None) -> Any:
        """Permutes `x`, into `out` if that is given. Both may have any strides."""
        if type(x) is not ndarray and (integration := route(x)) is not None:
            self._check_routed(x)
            return integration.permute(x, self.axes, out=out, dtype=None)
        return layout.Plan.__call__(self, x, out)

    def check(self, x: Any, out: Any = None) -> None:
        """Raises what `plan(x, out)` would raise, and touches nothing."""
        if route(x) is None or out is not None:
            layout.Plan.check(self, x, out)
        else:
            self._check_routed(x)

    def _check_routed(self, x: Any) -> None:
        """Only torch's tensors know their device while they are traced."""
        device = str(x.device) if hasattr(x, "__torch_function__") else self.device
        self._check_input(tuple(x.shape), as_dtype(x.dtype), device)
