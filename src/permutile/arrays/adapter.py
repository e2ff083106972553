"""What permutile needs to know about a type of array."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple, TypeAlias

from permutile.dtypes import DType
from permutile.runtime import cuda
from permutile.view import Shape, View

Signature: TypeAlias = tuple[Hashable, int]  # everything but the address, then the address
Allocator: TypeAlias = Callable[[], tuple[Any, int]]  # gives a new array and its address

DEFAULT_STREAM = 0
LEGACY_STREAM = 1  # how DLPack and the CUDA array interface spell the default stream; they forbid 0


def protocol_stream(number: Any) -> int:
    """The stream that DLPack or the CUDA array interface means by that number."""
    handle = cuda.handle_of(number)
    return DEFAULT_STREAM if handle == LEGACY_STREAM else handle


class Operand(NamedTuple):
    """An array lent for one call."""

    view: View
    owner: Any  # keeps the memory alive
    adapter: "Adapter"
    stream: int | None = None  # where the lender queues its own work on it


class Adapter(ABC):
    # Whether callers choose a stream through this framework. If so, they order it with `pt.stream` too.
    has_current_stream: ClassVar[bool] = False

    @abstractmethod
    def borrow(self, array: Any, write: bool) -> Operand:
        """Raises unless the view holds the array's values, and may be written where that is asked."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType, device: str, order: str = "C") -> Any:
        """A new array to write a result to. It is NumPy's or a DeviceArray where this type cannot hold it."""

    def finish(self, array: Any) -> Any:
        """The caller's result, from an array of `empty` whose launches are all queued."""
        return array

    def wrote(self, array: Any) -> None:
        """Tells the framework that a caller's array has changed behind its back."""
        return None

    def signature(self, array: Any) -> Signature | None:
        """Arrays with equal keys borrow alike, but for their address. None: it has to be borrowed."""
        return None

    def allocator(self, shape: Shape, dtype: DType, device: str, order: str = "C") -> Allocator | None:
        """A quick `empty` for warm calls, whose arrays need no `finish`, if this type has one."""
        return None

    def warm_stream(self, device: str) -> int | None:
        """The stream for a launch on arrays of this type alone. None: it has to go through `launching`."""
        return None

    def before_launch(self, operand: Operand, stream: int) -> None:
        """Puts the launch after the work that the lender has queued."""
        if operand.stream is not None and self._must_order(operand, stream):
            cuda.order(operand.view.device, operand.stream, stream)

    def after_launch(self, operand: Operand, stream: int) -> None:
        """Puts the lender's later work after the launch, and stops it from reusing the memory until then."""
        if operand.stream is not None and self._must_order(operand, stream):
            cuda.order(operand.view.device, stream, operand.stream)
        # A framework reuses memory in the order of its current stream, so there it is safe already.
        if not (self.has_current_stream and operand.stream == stream):
            cuda.keep_alive(operand.owner, operand.view.device, stream)

    def _must_order(self, operand: Operand, stream: int) -> bool:
        if operand.stream == stream or (self.has_current_stream and cuda.override() is not None):
            return False
        # A graph cannot depend on work outside it.
        return not cuda.is_capturing(operand.view.device, stream)
