"""Refuses a launch whose outputs overlap themselves, each other or an input: its blocks would race."""

from collections.abc import Sequence

from permutile.errors import ArgumentError
from permutile.ir.nodes import Array
from permutile.overlap import may_overlap, overlaps_itself
from permutile.view import View


class OverlapGuard:
    """Checks once what the layouts decide. The rest depends on the pointers, and is due at every launch."""

    def __init__(self, kernel_name: str, arrays: Sequence[Array], views: Sequence[View]) -> None:
        self._kernel_name, self._arrays, self._views = kernel_name, arrays, views
        outputs = [array.number for array in arrays if array.tile_shape is not None]
        spans = [view._replace(pointer=0).span() for view in views]
        # Two arrays' spans meet only if the distance between their pointers lies strictly between two bounds.
        self._pairs: list[tuple[int, int, int, int]] = []
        for output in outputs:
            if overlaps_itself(views[output]):
                raise ArgumentError(
                    f"{kernel_name}: the output {arrays[output].name} overlaps itself (shape "
                    f"{views[output].shape}, strides {views[output].strides}). Write to a new array"
                )
            low, high = spans[output]
            for other, (other_low, other_high) in enumerate(spans):
                if other not in outputs or other > output:
                    self._pairs.append((output, other, low - other_high, high - other_low))

    def check(self, pointers: Sequence[int]) -> None:
        for output, other, least, most in self._pairs:
            if least < pointers[other] - pointers[output] < most:
                self._check_closely(output, other, pointers)

    def _check_closely(self, output: int, other: int, pointers: Sequence[int]) -> None:
        if not may_overlap(*(self._views[k]._replace(pointer=pointers[k]) for k in (output, other))):
            return
        name, other_name = self._arrays[output].name, self._arrays[other].name
        if self._arrays[other].tile_shape is not None:
            raise ArgumentError(f"{self._kernel_name}: the outputs {name} and {other_name} overlap")
        raise ArgumentError(
            f"{self._kernel_name}: the output {name} overlaps the input {other_name}. Pass a copy of the "
            f"input, or work in place with {name}.load()"
        )
