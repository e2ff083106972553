"""The subscripts of `einsum`, and the shapes that they allow."""

import functools
import re
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from opt_einsum.parser import parse_einsum_input

from permutile.axes import MAX_RANK, as_integer
from permutile.errors import ArgumentError, PermutileError, UnsupportedError

_LETTERS = r"[^\W\d_]*"
_TERM = re.compile(rf"{_LETTERS}(\.\.\.{_LETTERS})?")
MOST_LABELS = 20_000
_MANY_LETTERS = 0x4E00  # From here on, Unicode has that many letters in a row.


class Equation(NamedTuple):
    """A label, which is one letter, for each axis of each operand and of the result."""

    inputs: tuple[str, ...]
    output: str

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"

    @classmethod
    def from_text(cls, text: str) -> "Equation":
        """The inverse of `str`."""
        inputs, output = text.split("->")
        return cls(tuple(inputs.split(",")), output)

    @property
    def labels(self) -> str:
        return distinct(self.inputs)

    def renamed(self) -> "Equation":
        """With labels in the order of their first use. Equations that mean the same are then equal."""
        table = {ord(old): label(number) for number, old in enumerate(self.labels)}
        return Equation(tuple([term.translate(table) for term in self.inputs]), self.output.translate(table))

    def without_diagonals(
        self, operands: Sequence[Any], diagonal: Callable[[Any, int, int, int], Any]
    ) -> tuple["Equation", list[Any]]:
        """Renamed, for operands that repeat no label. `diagonal` is a framework's form of `np.diagonal`."""
        terms, arrays = [*self.inputs], [*operands]
        for place in range(len(terms)):
            while name := next((x for x in terms[place] if terms[place].count(x) > 1), None):
                first = terms[place].index(name)
                arrays[place] = diagonal(arrays[place], 0, first, terms[place].index(name, first + 1))
                terms[place] = terms[place].replace(name, "", 2) + name
        return Equation(tuple(terms), self.output).renamed(), arrays

    def batched(self, axes: Sequence[int | None]) -> "Equation":
        """With one more axis, at these places of the operands that have it, and first in the result."""
        old = self.renamed()
        new = label(len(old.labels))
        pairs = zip(old.inputs, axes, strict=True)
        inputs = [term if axis is None else term[:axis] + new + term[axis:] for term, axis in pairs]
        return Equation(tuple(inputs), new + old.output)

    def transposed(self, place: int, shape: Sequence[int]) -> "Equation":
        """For the gradient of one operand, which repeats no label. The result's gradient takes its place.

        The output lacks each axis along which that gradient is constant, or the operand was broadcast.
        """
        inputs = (*self.inputs[:place], self.output, *self.inputs[place + 1 :])
        known, axes = distinct(inputs), zip(self.inputs[place], shape, strict=True)
        return Equation(inputs, "".join([name for name, extent in axes if name in known and extent != 1]))


def label(number: int) -> str:
    letters = string.ascii_letters
    return letters[number] if number < len(letters) else chr(_MANY_LETTERS + number)


def distinct(terms: Iterable[str]) -> str:
    return "".join(dict.fromkeys("".join(terms)))


def separate(first: Any, rest: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the operands, also where each operand is followed by a list of integers."""
    if isinstance(first, str | bytes):
        return str(first, "latin-1") if isinstance(first, bytes) else str(first), rest
    if not rest or isinstance(rest[-1], str):  # The second is the order of einops.
        raise ArgumentError(
            f"einsum takes subscripts such as 'ij,jk->ik' and then the operands, not {type(first).__name__}"
        )
    given = (first, *rest)
    inputs = [_sublist(each) for each in given[1::2]]
    numbers = {number for term in inputs for number in term if number is not None}
    # An implicit output is in alphabetical order, so the letters must rise with the numbers.
    letters: dict[int | None, str] = {
        None: "...",
        **{number: chr(_MANY_LETTERS + number) for number in numbers},
    }
    text = ",".join("".join(map(letters.__getitem__, term)) for term in inputs)
    if len(given) % 2:
        output = _sublist(given[-1])
        if len(set(output)) < len(output) or not letters.keys() >= set(output):
            raise ArgumentError(
                f"einsum: the output's list {given[-1]} must name distinct axes of the operands' lists "
                f"{', '.join(map(str, given[1::2]))}"
            )
        text += "->" + "".join(map(letters.__getitem__, output))
    return text, given[: 2 * len(inputs) : 2]


def _sublist(given: Any) -> list[int | None]:
    """None stands for the ellipsis."""
    problem = (
        "einsum: unless the subscripts come first, each operand is followed by a list of integers from 0 to "
        f"{MOST_LABELS - 1} and at most one Ellipsis, not by "
    )
    try:
        items = [None if item is Ellipsis else as_integer(item) for item in given]
    except TypeError:
        raise UnsupportedError(f"{problem}{given!r:.80}") from None
    if any(item is not None and not 0 <= item < MOST_LABELS for item in items):
        raise ArgumentError(f"{problem}{given!r:.80}")
    return items


def restated(error: PermutileError, subscripts: str, shapes: Iterable[Sequence[int]]) -> PermutileError:
    """The same error, after the call that it is about."""
    listed = ", ".join(str(tuple(shape)) for shape in shapes) or "none"
    return type(error)(f"einsum({_shown(subscripts)!r}) of operands with shapes {listed}: {error}")


def _shown(subscripts: str) -> str:
    """With the caller's integers in place of the letters that stand for them."""
    numbers = {point: f"{point - _MANY_LETTERS} " for point in map(ord, subscripts) if point >= _MANY_LETTERS}
    return subscripts.translate(numbers).replace(" ,", ",").strip() if numbers else subscripts


@functools.lru_cache(maxsize=1024)
def parse(subscripts: str, ranks: tuple[int, ...]) -> Equation:
    """opt_einsum writes out the ellipses and an implicit output. NumPy is stricter, and so is this."""
    subscripts = subscripts.replace(" ", "")
    left, arrow, right = subscripts.partition("->")
    terms = left.split(",")
    for term in (*terms, right):
        if not _TERM.fullmatch(term):
            raise ArgumentError(f"{term!r} is not a run of letters with at most one '...'")
    if len(terms) != len(ranks):
        raise ArgumentError(f"the subscripts are for {len(terms)} operands, but there are {len(ranks)}")
    for place, (term, rank) in enumerate(zip(terms, ranks, strict=True)):
        named = len(term.replace("...", ""))
        if named > rank or (named < rank and "..." not in term):
            raise ArgumentError(
                f"operand {place} has {rank} axes, but its subscripts name {named}, a letter each"
            )
        if named < rank and arrow and "..." not in right:
            raise ArgumentError(f"'...' stands for axes of operand {place}, so the output needs one too")
    if unknown := set(right) - {".", *left}:  # opt_einsum might give such a letter to an ellipsis
        raise ArgumentError(f"the output's {min(unknown)!r} is in no operand")
    try:
        inputs, output, _ = parse_einsum_input((subscripts, *[(1,) * rank for rank in ranks]), shapes=True)
    except ValueError as error:
        raise ArgumentError(str(error)) from None
    if len(output) > MAX_RANK:
        raise ArgumentError(f"the result would have {len(output)} axes, and the limit is {MAX_RANK}")
    return Equation(tuple(inputs.split(",")), output)


def extents_of(equation: Equation, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Of each label. An extent of 1 broadcasts between operands, but not along one operand's diagonal."""
    extents: dict[str, int] = {}
    sources: dict[str, tuple[int, int]] = {}
    for place, (term, shape) in enumerate(zip(equation.inputs, shapes, strict=True)):
        for axis, (name, extent) in enumerate(zip(term, shape, strict=True)):
            first = term.index(name)
            if first < axis and shape[first] != extent:
                raise _mismatch(name, (place, first), (place, axis), shapes)
            if name not in extents or extents[name] == 1:
                extents[name], sources[name] = extent, (place, axis)
            elif extent != 1 and extent != extents[name]:
                raise _mismatch(name, sources[name], (place, axis), shapes)
    return extents


def _mismatch(
    name: str, one: tuple[int, int], other: tuple[int, int], shapes: Sequence[Sequence[int]]
) -> ArgumentError:
    axes = " and ".join(f"axis {axis} of operand {place}" for place, axis in (one, other))
    extents = " and ".join(f"{shapes[place][axis]}" for place, axis in (one, other))
    return ArgumentError(f"{axes} have the same subscript, {_shown(name)!r}, but the extents {extents}")
