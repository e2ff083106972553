"""The arithmetic of a reduction, which both schedules share."""

import math

import numpy as np

from permutile import dtypes
from permutile.codegen import numbers
from permutile.codegen.builder import Builder
from permutile.codegen.values import Val, storage
from permutile.lower import orders
from permutile.lower import stages as s
from permutile.view import Shape


class Fold:
    def __init__(self, b: Builder, stage: s.Stage) -> None:
        assert stage.fold
        self.b, self.function, self.dtype = b, stage.fold, stage.value.dtype
        self.order, self.reduced = self.axes(stage)

    @staticmethod
    def axes(stage: s.Stage) -> tuple[Shape, Shape]:
        """All the axes, fastest in the main operand first; and the reduced ones."""
        major = [read.access for read in stage.reads if orders.is_major(read.access, stage.box)]
        lead = major[0].order if major else ()
        order = (*lead, *(axis for axis in reversed(range(len(stage.box))) if axis not in lead))
        return order, tuple(axis for axis, stride in enumerate(stage.sink.strides) if not stride.scale)

    def identity(self, lanes: int) -> Val:
        kind, dtype = dtypes.kind(self.dtype), self.dtype
        number: complex
        if self.function in ("add", "multiply"):
            number = int(self.function == "multiply")
        elif kind in ("int", "uint"):
            number = np.iinfo(dtype).max if self.function == "minimum" else np.iinfo(dtype).min
        elif kind == "bool":
            number = self.function == "minimum"
        else:
            far = math.inf if self.function == "minimum" else -math.inf
            number = complex(far, far) if kind == "complex" else far
        return self.b.splat(self.b.element(storage(dtype), np.array(number, dtype).tobytes()), lanes)

    def combine(self, x: Val, y: Val) -> Val:
        return numbers.apply(self.function, self.dtype, [x, self.b.splat(y, x.lanes)])

    def together(self, values: list[Val]) -> Val:
        """Pairwise, which keeps chains short and rounding small."""
        while len(values) > 1:
            values = [self.combine(*values[k : k + 2]) for k in range(0, len(values) - 1, 2)] + values[
                len(values) & ~1 :
            ]
        return values[0]

    def across(self, vector: Val) -> Val:
        """Folds a power of two of lanes into one."""
        while vector.lanes > 1:
            half = vector.lanes // 2
            vector = self.combine(
                self.b.resize(vector, half), self.b.shuffle(vector, None, range(half, 2 * half))
            )
        return vector


def reduces(stage: s.Stage) -> bool:
    return stage.fold is not None and not all(stride.scale for stride in stage.sink.strides)
