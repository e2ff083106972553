"""The tile IR: what one block of a kernel does, for any extents and strides.

A body lists values and statements in the order they happen, and a value is usable from there to the end of
its body. Nothing is implicit: operands already have the shape and dtype that their operation needs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from permutile.dtypes import DType
from permutile.ir.arrays import Array as Array
from permutile.view import Shape


class Location(NamedTuple):
    """A line of the user's source."""

    file: str
    line: int


@dataclass(eq=False)
class Node:
    location: Location | None = field(default=None, kw_only=True, repr=False)


@dataclass(eq=False)
class Value(Node):
    """A tile. One of shape () is a scalar."""

    shape: Shape
    dtype: DType


@dataclass(eq=False)
class Constant(Value):
    """A scalar, as the bytes of one element."""

    data: bytes


@dataclass(eq=False)
class Scalar(Value):
    """A run-time scalar argument."""

    number: int  # among the kernel's scalars
    name: str


@dataclass(eq=False)
class Extent(Value):
    array: Array
    axis: int


@dataclass(eq=False)
class BlockIndex(Value):
    axis: int


@dataclass(eq=False)
class GridExtent(Value):
    axis: int


@dataclass(eq=False)
class Iota(Value):
    axis: int


@dataclass(eq=False)
class Variable(Value):
    """A loop counter, a carried value or the outcome of an `if`. Its statement defines it, not a body."""


@dataclass(eq=False)
class Apply(Value):
    """One of `functions.FUNCTIONS`, lane by lane, over operands of this value's shape."""

    function: str
    operands: tuple[Value, ...]


@dataclass(eq=False)
class Unary(Value):
    """A value made from one other."""

    source: Value


@dataclass(eq=False)
class Cast(Unary):
    """Converts between numeric dtypes, of either byte order."""


@dataclass(eq=False)
class Bitcast(Unary):
    """Reinterprets elements as another dtype of the same size."""


@dataclass(eq=False)
class Reshape(Unary):
    """In C order."""


@dataclass(eq=False)
class Broadcast(Unary):
    """By NumPy's rule: axes are matched from the last."""

    # It is the condition of a branch that has become a `where`, and so is never past an edge.
    is_branch: bool = field(default=False, kw_only=True)


@dataclass(eq=False)
class Permute(Unary):
    axes: Shape


@dataclass(eq=False)
class Slice(Unary):
    """Lane `i` of an axis is the source's lane `start + i * step`. The rank stays."""

    starts: Shape
    steps: Shape


@dataclass(eq=False)
class Reduce(Unary):
    """Folds `axes` away, in the source's dtype."""

    function: Literal["add", "multiply", "minimum", "maximum"]
    axes: Shape


@dataclass(eq=False)
class Scan(Unary):
    """Lane `i` along the axis is the fold of the source's lanes up to `i`, in an order that repeats."""

    function: Literal["add", "multiply"]
    axis: int


@dataclass(eq=False)
class Take(Value):
    """The source's lanes at these int64 positions along an axis, which are in range. Other extents agree."""

    source: Value
    index: Value
    axis: int


@dataclass(eq=False)
class Ranking(Value):
    """The first positions of a stable sort of int32 or int64 keys along an axis. The prover leaves none."""

    keys: Value
    last: Value | None  # a bool tile: the lanes that go behind the others with an equal key
    axis: int


@dataclass(eq=False)
class PastEdge(Value):
    """A bool tile: the source's lanes that are past an edge on these axes. The prover leaves none."""

    source: Value
    axes: tuple[int | None, ...]  # as in `edges`


@dataclass(eq=False)
class Marked(Value):
    """The source's lanes, which are past an edge just where the model's are. The prover leaves none."""

    source: Value
    model: Value
    scanned: int | None  # an axis along which a lane past the edge repeats the one before it


@dataclass(eq=False)
class Bundle(Value):
    """Tiles of this shape that are fused together. It is in no body, and has no value of its own."""

    parts: tuple[Value, ...]


@dataclass(eq=False)
class Dot(Value):
    """`acc[..., i, j] + sum over k of left[..., i, k] * right[..., k, j]`, in any order that always repeats.

    All have the same batch axes. The factors share a dtype, and are converted exactly to this value's.
    """

    left: Value
    right: Value
    acc: Value | None  # A trace has none. `accumulation` brings them in, after the padding is dealt with.
    allows_tf32: bool  # float32 factors may be rounded to 10 bits of fraction


@dataclass(eq=False)
class Concatenate(Value):
    parts: tuple[Value, ...]
    axis: int


@dataclass(eq=False)
class Load(Value):
    """The tile that starts at element `index[k] * shape[k]` of array axis `axes[k]`, for every `k`.

    With `like`, the array is first broadcast to that output's shape (an axis that it lacks is None) and
    `index` is the block's own; an output's load is like itself. Lanes past the edge read `pad`.
    """

    array: Array
    axes: tuple[int | None, ...]
    index: tuple[Value, ...]  # int64 scalars
    pad: Value  # a scalar of the array's dtype
    like: Array | None
    masked: tuple[bool, ...]  # per axis; the prover clears those that never pass the edge
    pad_named: bool = True  # if not, `pad` is zero, and reductions are to leave those lanes out


@dataclass(eq=False)
class Window(Value):
    """The tile of an input that starts at element `origin[k]` of array axis `axes[k]`, for every `k`."""

    array: Array
    axes: Shape
    origin: tuple[Value, ...]  # int64 scalars
    pad: Value  # what lanes outside the array read
    masked: tuple[bool, ...]  # per axis; the prover clears those that are never outside


@dataclass(eq=False)
class Gather(Value):
    """Elements of an input, by one int64 tile of this shape per array axis. Lanes outside it read `pad`."""

    array: Array
    indices: tuple[Value, ...]
    pad: Value
    masked: tuple[bool, ...]  # per array axis; the prover clears those that are never outside
    where: Value | None = None  # a bool tile of this shape; its false lanes read `pad` too


@dataclass(eq=False)
class Store(Node):
    """Writes the block's own tile of an output, but for lanes past the edge."""

    array: Array
    index: tuple[Value, ...]
    value: Value
    masked: tuple[bool, ...]


@dataclass(eq=False)
class Scatter(Node):
    """Combines each chosen lane into the element at its indices. Its tiles share a shape that is not ()."""

    array: Array
    indices: tuple[Value, ...]
    value: Value
    where: Value | None
    # Per axis, the number that a chosen lane outside the array reports. The prover clears those it settles.
    checks: tuple[int | None, ...]

    def check(self, axis: int, limit: Value) -> CheckIndex:
        """What is asked of the indices on one axis, whose extent is the limit."""
        number, description = self.checks[axis], f"the scatter to {self.array.name} on axis {axis}"
        assert number is not None
        return CheckIndex(self.indices[axis], limit, number, description, self.where, location=self.location)


@dataclass(eq=False)
class CheckIndex(Node):
    """Ends the block with a BoundsError unless `0 <= index < limit` in every lane. It precedes its access."""

    index: Value  # int64
    limit: Value  # an int64 scalar
    number: int  # what a failure reports, with the index
    description: str
    where: Value | None = None  # the lanes that count, of the index's shape. The prover leaves none.


# What a CheckValue asks of its value. All but the last have bounds, which include 0.
#   within:  it lies within the bounds.
#   whole:   it is a float within the bounds, and has no fraction.
#   finite:  it is a float within the bounds, or else an infinity or a NaN.
#   exact:   it is an Apply on int64, whose result lies within the bounds before it wraps.
#   nonzero: it is not 0.
Rule: TypeAlias = Literal["within", "whole", "finite", "exact", "nonzero"]


@dataclass(eq=False)
class CheckValue(Node):
    """Ends the launch with an error unless a scalar meets a rule. The prover leaves none in a program."""

    value: Value
    rule: Rule
    bounds: tuple[Any, Any]
    number: int  # what a failure reports, with the value
    problem: str  # what a failure means and what to do about it, with {} in the value's place
    guard: Value | None = None  # a bool scalar; the rule applies only where it is true
    kind: Literal["number", "padding"] = "number"


@dataclass(eq=False)
class Require(Node):
    """A fact that the host checks before every launch."""

    fact: Value


@dataclass(eq=False)
class Print(Node):
    number: int  # what the log reports, with the values
    items: tuple[Value | str, ...]


class Carry(NamedTuple):
    """`variable` is `initial`, then `next` after each turn, all carries at once. It outlives the loop."""

    variable: Variable
    initial: Value
    next: Value


class Merge(NamedTuple):
    variable: Variable
    if_true: Value
    if_false: Value


Body: TypeAlias = list[Node]


@dataclass(eq=False)
class For(Node):
    """Counts as Python's `range` does, in int64. A step of 0 runs no turn."""

    counter: Variable
    start: Value
    stop: Value
    step: Value
    carries: tuple[Carry, ...]
    body: Body


@dataclass(eq=False)
class While(Node):
    """Before each turn `test` runs and defines `condition`. The body may use what `test` defined."""

    test: Body
    condition: Value  # a bool scalar
    carries: tuple[Carry, ...]
    body: Body


@dataclass(eq=False)
class If(Node):
    condition: Value
    if_true: Body
    if_false: Body
    merges: tuple[Merge, ...]


@dataclass(eq=False)
class Program:
    """A traced kernel. Its grid is that of its first output."""

    name: str
    arrays: tuple[Array, ...]
    scalars: tuple[DType, ...]
    body: Body

    @property
    def outputs(self) -> tuple[Array, ...]:
        """The arrays that are cut into tiles, one for each block."""
        return tuple(array for array in self.arrays if array.is_tiled)

    @property
    def written(self) -> tuple[Array, ...]:
        return tuple(array for array in self.arrays if array.is_written)


def bodies(node: Node) -> tuple[Body, ...]:
    match node:
        case For():
            return (node.body,)
        case While():
            return node.test, node.body
        case If():
            return node.if_true, node.if_false
    return ()


def walk(body: Body) -> Iterator[Node]:
    """Every node in order, a statement before the nodes inside it."""
    for node in body:
        yield node
        for inner in bodies(node):
            yield from walk(inner)


def operands(node: Node) -> tuple[Value, ...]:
    """The values that a node uses, those that its bodies hand back included."""
    match node:
        case Apply():
            return node.operands
        case Unary() | PastEdge():
            return (node.source,)
        case Take():
            return node.source, node.index
        case Marked():
            return node.source, node.model
        case Ranking():
            return (node.keys, *filter(None, [node.last]))
        case Scatter():
            return (*node.indices, node.value, *filter(None, [node.where]))
        case Dot():
            return (node.left, node.right) if node.acc is None else (node.left, node.right, node.acc)
        case Concatenate() | Bundle():
            return node.parts
        case Load():
            return (*node.index, node.pad)
        case Window():
            return (*node.origin, node.pad)
        case Gather():
            return (*node.indices, *filter(None, [node.where]), node.pad)
        case Store():
            return (*node.index, node.value)
        case CheckIndex():
            return (node.index, node.limit, *filter(None, [node.where]))
        case CheckValue():
            return (node.value,) if node.guard is None else (node.value, node.guard)
        case Require():
            return (node.fact,)
        case Print():
            return tuple(item for item in node.items if isinstance(item, Value))
        case For():
            return (node.start, node.stop, node.step, *(v for carry in node.carries for v in carry[1:]))
        case While():
            return (node.condition, *(v for carry in node.carries for v in carry[1:]))
        case If():
            return (node.condition, *(v for merge in node.merges for v in merge[1:]))
        case Constant() | Scalar() | Extent() | BlockIndex() | GridExtent() | Iota() | Variable():
            return ()
    raise AssertionError(f"the operands of {type(node).__name__} are not known")
