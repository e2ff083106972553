"""A function of `elementwise`, recorded as operations so that it can run later or in another process.

A recording is JSON. It holds the values that the function read when it was made, as constants, so it needs
neither the function's source nor anything that the function captured. It can hold only operations on single
elements, and they are verified and proved like those of any trace, so one from a file is safe to run.
"""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from permutile import literals
from permutile.dtypes import BOOL, DType
from permutile.errors import ArgumentError, UnsupportedError
from permutile.ir import nodes as ir
from permutile.kernel.arguments import OutputView, Parameters, describe
from permutile.language.author import values
from permutile.language.derivatives import Replayer
from permutile.language.tracing.repeatable import traced_per_element
from permutile.language.tracing.tracer import Signature, trace
from permutile.layout.kernels import load_operands, roles_of
from permutile.view import View

_TILE = (2,)  # more than one lane, so that nothing mistakes it for a scalar
_OF_THE_KERNEL = (ir.BlockIndex, ir.Extent)
_CLASSES: dict[str, Any] = {
    each.__name__: each
    for each in (
        *(ir.Constant, ir.Variable, ir.Apply, ir.Cast, ir.Bitcast, ir.Broadcast),
        *(ir.CheckValue, ir.Require, ir.Print, ir.For, ir.While, ir.If, ir.Carry, ir.Merge, ir.Location),
    )
}


def record(fn: Callable[..., Any], operands: Sequence[Any]) -> str:
    """Each operand is the dtype of an array, or a scalar. `infer` must have accepted them with `fn`."""
    roles = roles_of(operands)
    given: list[ir.Value] = []
    results: list[values.TileOrNumber] = []

    def elementwise(dst: Any, *arguments: Any) -> None:
        loaded = load_operands(dst, arguments, roles)
        given[:] = [tile._value for tile in loaded]
        results[:] = [values.as_operand(fn(*loaded))]

    arguments = [_vector(operand) if isinstance(operand, np.dtype) else operand for operand in operands]
    described = describe(Parameters(elementwise), [OutputView(_vector(BOOL), _TILE), *arguments])
    program = traced_per_element(fn, lambda: trace(elementwise, Signature(described.arguments, ())))
    (result,) = results
    # The kernel that replays the function has loads of its own, and the indices that go with them.
    body = [node for node in program.body if node not in given and not isinstance(node, _OF_THE_KERNEL)]
    ending = (result._value, result._weak, result._nominal) if isinstance(result, values.Typed) else result
    return literals.dumps(_Writer(given).write((body, ending)))


def _vector(dtype: DType) -> View:
    return View(0, _TILE, (dtype.itemsize,), dtype, "cpu")


def function_of(recording: str) -> Callable[..., Any]:
    """One for `elementwise` that repeats the operations. Its only captured value is their text."""
    return lambda *operands: replay(recording, operands, {})[0]


def replay(
    recording: str, operands: Sequence[values.Typed], tangents: dict[int, ir.Value]
) -> tuple[values.TileOrNumber, ir.Value | None]:
    """The result, and its tangent for these tangents of the operands at some places. None stands for zero."""
    reader = _Reader([operand._value for operand in operands])
    try:
        body, ending = reader.read(json.loads(recording))
    except (LookupError, TypeError, ValueError) as error:
        raise ArgumentError(f"a recorded function is damaged ({error}): record it again") from None
    player = Replayer({reader.tile(place): tangent for place, tangent in tangents.items()})
    player.run(body)
    if not isinstance(ending, tuple):
        return ending, None
    return values.Typed(*ending), player.tangent(ending[0])


class _Writer:
    """A node is written out where it first appears. After that it is known by its number."""

    def __init__(self, operands: Sequence[ir.Value]) -> None:
        self._names: dict[ir.Node, Any] = {
            value: {"tile" if value.shape else "number": place} for place, value in enumerate(operands)
        }
        self._count = 0

    def write(self, thing: Any) -> Any:
        if isinstance(thing, ir.Node):
            if thing in self._names:
                return self._names[thing]
            data = self._node(thing)
            self._names[thing], self._count = {"node": self._count}, self._count + 1
            return data
        if isinstance(thing, ir.Carry | ir.Merge | ir.Location):
            return {type(thing).__name__: dict(zip(thing._fields, map(self.write, thing), strict=True))}
        if type(thing) is list:
            return {"body": list(map(self.write, thing))}
        return list(map(self.write, thing)) if type(thing) is tuple else literals.encode(thing)

    def _node(self, node: ir.Node) -> Any:
        name = type(node).__name__
        if name not in _CLASSES:
            raise UnsupportedError(f"elementwise cannot record a function that uses a {name} operation")
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        if not isinstance(node, ir.CheckValue | ir.Require):  # Only the errors of these quote a line.
            del fields["location"]
        if "shape" in fields:
            fields["shape"] = bool(fields["shape"])
        if "carries" in fields:  # They use the values of the body, so they come after it.
            fields["carries"] = fields.pop("carries")
        return {name: {key: self.write(value) for key, value in fields.items()}}


class _Reader:
    def __init__(self, operands: Sequence[ir.Value]) -> None:
        self._operands, self._shape = operands, max((value.shape for value in operands), key=len)
        self._nodes: list[ir.Node] = []
        self._tiles: dict[int, ir.Value] = {}

    def tile(self, place: int) -> ir.Value:
        """An array of rank 0 arrives as a scalar."""
        if place not in self._tiles:
            self._tiles[place] = values.broadcast(self._operands[place], self._shape)
        return self._tiles[place]

    def read(self, data: Any) -> Any:
        match data:
            case list():
                return tuple(map(self.read, data))
            case {"body": list(nodes)}:
                return list(map(self.read, nodes))
            case {"tile": int(place)}:
                return self.tile(place)
            case {"number": int(place)}:
                return self._operands[place]
            case {"node": int(number)}:
                return self._nodes[number]
            case dict() if len(data) == 1 and data.keys() <= _CLASSES.keys():
                return self._made(*next(iter(data.items())))
        return literals.decode(data)

    def _made(self, name: str, data: dict[str, Any]) -> Any:
        fields = {key: self.read(value) for key, value in data.items()}
        if "shape" in fields:
            fields["shape"] = self._shape if fields["shape"] else ()
        made = _CLASSES[name](**fields)
        if isinstance(made, ir.Node):
            self._nodes.append(made)
        return made
