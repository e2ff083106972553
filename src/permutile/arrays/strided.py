"""What permutile's own array classes share: a view's attributes, basic slicing and `transpose`."""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

from permutile import axes
from permutile.dtypes import DType
from permutile.view import Shape, View


class Strided(ABC):
    __slots__ = ("__weakref__", "_view")
    _view: View

    @abstractmethod
    def _with_view(self, view: View) -> Self:
        """Another view of the same memory."""

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def strides(self) -> Shape:
        """The step along each axis, in bytes."""
        return self._view.strides

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def device(self) -> str:
        return self._view.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @property
    def T(self) -> Self:
        return self.transpose()

    def transpose(self, *order: Any) -> Self:
        """As NumPy's: the axes one by one or as a sequence, or none to reverse them.

        Examples:
            >>> pt.zeros((2, 3, 4), "uint8", device="cuda").transpose(2, 0, 1).strides
            (1, 12, 4)
        """
        given = order[0] if len(order) == 1 else order or None
        return self._with_view(axes.transpose(self._view, axes.normalise_axes(given, self.shape)))

    def __getitem__(self, key: Any) -> Self:
        return self._with_view(axes.index(self._view, key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"
