"""Complex numbers as two vectors, one of real parts and one of imaginary parts."""

from __future__ import annotations

from dataclasses import dataclass

from permutile import dtypes
from permutile.codegen.values import Type, Val
from permutile.dtypes import DType


@dataclass(frozen=True)
class Complex:
    real: Val
    imag: Val

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        real = self.real * other.real - self.imag * other.imag
        return Complex(real, self.real * other.imag + self.imag * other.real)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def to(self, part: Type) -> Complex:
        return Complex(self.real.to(part), self.imag.to(part))

    def constant(self, real: float, imag: float = 0.0) -> Complex:
        """A constant of this type."""
        b, type_ = self.real.b, self.real.type
        return Complex(b.constant(type_, real), b.constant(type_, imag))


def choose(condition: Val, x: Complex, y: Complex) -> Complex:
    b = condition.b
    return Complex(b.select(condition, x.real, y.real), b.select(condition, x.imag, y.imag))


def part_dtype(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype.itemsize == 8 else dtypes.FLOAT64


def unpack(stored: Val) -> Complex:
    b, number = stored.b, Type("float", stored.type.bits // 2)
    if ("real", stored.text) in b.memo:
        return Complex(b.memo["real", stored.text], b.memo["imag", stored.text])
    parts = stored.view(number)
    return Complex(*(b.shuffle(parts, None, range(first, parts.lanes, 2)) for first in (0, 1)))


def pack(z: Complex) -> Val:
    """The parts are remembered, so that a chain of operations shuffles only at its ends."""
    b, lanes = z.real.b, z.real.lanes
    parts = b.shuffle(z.real, z.imag, [lane + half for lane in range(lanes) for half in (0, lanes)])
    stored = parts.view(Type("uint", 2 * z.real.type.bits))
    b.memo["real", stored.text], b.memo["imag", stored.text] = z.real, z.imag
    return stored
