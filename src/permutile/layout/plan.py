"""A permutation that is checked and compiled ahead of its calls."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Self

from permutile.arrays import as_device
from permutile.axes import inverse_axes, normalise_axes, normalise_shape, pick, transpose
from permutile.dispatch.calls import launch
from permutile.dtypes import DType, as_dtype
from permutile.errors import ArgumentError
from permutile.kernel.options import check_block_order, parse_flag, parse_hints
from permutile.layout.choice import KernelChoice, PermuteProblem, choose, tune_permutation
from permutile.layout.moves import Move
from permutile.layout.tiles import prepare_move
from permutile.runtime.launch import Prepared
from permutile.schedule.hints import Hints
from permutile.view import Shape, View


class _Planned(Move):
    """The request goes on with a plan's hints and its problem. The context is the plan."""

    may_use_numpy = False

    def arranged(self, source: View, sizes: Shape) -> View:
        self.context._check_input(source.shape, source.dtype, source.device)
        return transpose(source, self.context.axes)

    def prepare(self, views: Sequence[View], sizes: Shape) -> Prepared:
        return prepare_move(*self.paired(views, sizes), self.request[2])


class Guarantee(NamedTuple):
    """What a plan promises about its results."""

    bit_exact: bool
    deterministic: bool


class Plan:
    """`permutile.PermutePlan` for arrays that have memory to lend."""

    def __init__(
        self,
        shape: Any,
        axes: Any,
        dtype: Any,
        *,
        device: Any = "cpu",
        hints: Mapping[str, Any] | None = None,
        tune: bool = False,
    ) -> None:
        extents = normalise_shape(shape)
        self._problem = PermuteProblem(
            extents, normalise_axes(axes, extents), as_dtype(dtype), as_device(device)
        )
        self._hints, self._tune = parse_hints(hints), parse_flag("tune", tune)
        check_block_order("PermutePlan", self._hints, len(extents))
        given = None if self._hints == Hints() else self._hints
        self._request = (_Planned, None, given, *self._problem)
        if self._tune:
            tune_permutation(self._problem, given, again=False)
        self._choice = choose(self._problem, given)

    @property
    def shape(self) -> Shape:
        """The input's shape."""
        return self._problem.shape

    @property
    def axes(self) -> Shape:
        """Output axis `d` is input axis `axes[d]`. These are never negative."""
        return self._problem.axes

    @property
    def dtype(self) -> DType:
        """The dtype of the input and the output."""
        return self._problem.dtype

    @property
    def device(self) -> str:
        """The name of the device, with its number if it is a GPU."""
        return self._problem.device

    @property
    def output_shape(self) -> Shape:
        """The result's shape."""
        return pick(self.shape, self.axes)

    @property
    def workspace_size(self) -> int:
        """The bytes that a caller must supply, which are always 0."""
        return 0

    @property
    def kernel(self) -> KernelChoice:
        """The choice for contiguous, aligned arrays."""
        return self._choice.kernel

    @property
    def guarantee(self) -> Guarantee:
        """Every element's bits are copied once, whatever the kernel."""
        return Guarantee(bit_exact=True, deterministic=True)

    def __call__(self, x: Any, out: Any = None) -> Any:
        return launch(self._request, (x,), out, (), (), self)

    def check(self, x: Any, out: Any = None) -> None:
        operation = _Planned(self._request, (x,), out, context=self)
        operation.checked_result([operand.view for operand in operation.borrow()], ())

    def inverse(self) -> Self:
        """The plan that undoes this one, which is also its gradient.

        Examples:
            >>> pt.PermutePlan((2, 3, 4), (2, 0, 1), "float32").inverse().axes
            (1, 2, 0)
        """
        hints = asdict(replace(self._hints, block_order=None))  # that order named this plan's axes
        return type(self)(
            self.output_shape,
            inverse_axes(self.axes),
            self.dtype,
            device=self.device,
            hints=hints,
            tune=self._tune,
        )

    def _check_input(self, shape: Shape, dtype: DType, device: str) -> None:
        facts = {"shape": (shape, self.shape), "dtype": (dtype, self.dtype), "device": (device, self.device)}
        for name, (given, planned) in facts.items():
            if given != planned:
                raise ArgumentError(f"the input has {name} {given}, but the plan is for {name} {planned}")

    def __getstate__(self) -> tuple[Any, ...]:
        """The problem alone: whoever unpickles it chooses and compiles for their own machine."""
        return *self._problem, asdict(self._hints), *([True] if self._tune else [])

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, axes, dtype, device, hints, *tunes = state
        Plan.__init__(self, shape, axes, dtype, device=device, hints=hints, tune=bool(tunes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._request == other._request

    def __hash__(self) -> int:
        return hash(self._request)

    def __repr__(self) -> str:
        hints = {name: value for name, value in asdict(self._hints).items() if value is not None}
        options = f"device={self.device!r}" + (f", hints={hints}" if hints else "")
        options += ", tune=True" if self._tune else ""
        return f"{type(self).__name__}({self.shape}, {self.axes}, {str(self.dtype)!r}, {options})"

    def __str__(self) -> str:
        return self._choice.report()
