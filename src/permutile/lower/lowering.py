"""Turns a program into statements: control flow around stages."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from permutile.dtypes import INT64
from permutile.ir import nodes
from permutile.lower import affine, buffers
from permutile.lower import stages as s
from permutile.lower.affine import Index, Piece
from permutile.lower.fusion import CutAt, Fuser, Keep, Sprawl, buffer_access, is_short
from permutile.lower.heirs import heirs
from permutile.lower.variant import Variant
from permutile.view import Shape

# A concatenation that cuts one write into more stages than this gets a buffer, to bound the code.
MAX_PIECES = 16

_Sink: TypeAlias = Callable[[Index, Shape], s.Access]


class Lowered(NamedTuple):
    body: list[s.Statement]
    divisible: bool  # no stage depends on another, so a tile's parts may run in any order, anywhere
    buffer_bytes: int


def lower(variant: Variant) -> Lowered:
    """Tries the fastest code first, then code that recomputes more and keeps less."""
    attempts = []
    for thrifty, unrolls in ((False, False), (True, False), (True, True)):
        attempts.append(lowered := _attempt(variant, thrifty=thrifty, unrolls=unrolls))
        if lowered.buffer_bytes <= buffers.BUFFER_LIMIT:
            return lowered
    least = min(attempts, key=lambda attempt: attempt.buffer_bytes)
    raise buffers.too_large(variant.program.name, least.body, least.buffer_bytes)


def _attempt(variant: Variant, *, thrifty: bool, unrolls: bool) -> Lowered:
    program = variant.program
    kept = set() if thrifty else buffers.worth_keeping(program)
    while True:
        lowering = _Lowering(variant, kept, unrolls=unrolls)
        try:
            body = lowering.body(program.body)
        except Sprawl as sprawl:
            shared = set() if thrifty else buffers.reread(sprawl.whole, kept)
            kept |= (shared - kept) or {sprawl.value}
        except Keep as keep:
            kept.add(keep.value)
        else:
            nbytes = buffers.allocate(body)
            return Lowered(body, lowering.divisible and not nbytes, nbytes)


def _live_values(program: nodes.Program) -> set[nodes.Node]:
    live: set[nodes.Node] = set()
    pending = [node for node in nodes.walk(program.body) if not isinstance(node, nodes.Value)]
    while pending:
        fresh = [operand for operand in nodes.operands(pending.pop()) if operand not in live]
        live.update(fresh)
        pending += fresh
    return live


def _stores(body: nodes.Body) -> list[nodes.Array]:
    return [node.array for node in nodes.walk(body) if isinstance(node, nodes.Store)]


class _Lowering:
    def __init__(self, variant: Variant, kept: set[nodes.Value], *, unrolls: bool) -> None:
        program = variant.program
        self.unrolls, self.heirs = unrolls, heirs(program)
        self.fuser, self.kept, self.live = Fuser(variant), kept, _live_values(program)
        self.store_counts = Counter(_stores(program.body))
        self.loaded = {node.array for node in self.live if isinstance(node, nodes.Load)}
        self.current: set[nodes.Load] = set()  # loads of an output that no store has followed yet
        self.loop_depth = 0
        self.divisible = all(count == 1 for count in self.store_counts.values())

    def body(self, body: nodes.Body) -> list[s.Statement]:
        return [statement for node in body for statement in self._node(node)]

    def _node(self, node: nodes.Node) -> Iterable[s.Statement]:
        match node:
            case nodes.Value():
                return self._value(node) if node in self.live else ()
            case nodes.Store():
                return self._store(node)
            case nodes.CheckIndex():
                return self._check(node)
            case nodes.Print():
                return self._print(node)
            case nodes.For() | nodes.While():
                return self._loop(node)
            case nodes.If():
                return self._branch(node)
        raise AssertionError(f"{type(node).__name__} is left in a proved program")

    # Values

    def _value(self, value: nodes.Value) -> list[s.Stage]:
        if isinstance(value, nodes.Load) and value.array.tile_shape is not None:
            self.current.add(value)
        if value in self.kept or (isinstance(value, nodes.Reduce) and not (self.unrolls and is_short(value))):
            return self._keep(value)
        if not value.shape:
            self.fuser.scalars[value] = self.fuser.scalar(value)
            if self.fuser.output_reads:  # a scalar is evaluated where it is used, which may be after a store
                raise Keep(value)
        return []

    def _keep(self, value: nodes.Value) -> list[s.Stage]:
        buffer = self._buffer(value)
        written = (
            self._reduce(value, buffer) if isinstance(value, nodes.Reduce) else self._fill(buffer, value)
        )
        self.fuser.buffers[value] = buffer
        return written

    def _buffer(self, value: nodes.Value) -> s.Buffer:
        return s.Buffer(math.prod(value.shape) * value.dtype.itemsize, value.location)

    def _write(self, value: nodes.Value, sink: _Sink, *, may_cut: bool = True) -> list[s.Stage]:
        """Stages that put every lane of the value where the sink says."""
        pieces, written = [Piece.whole(value.shape)], list[s.Stage]()
        while pieces:
            box, index = piece = pieces.pop()
            self.fuser.output_reads.clear()
            try:
                expr = self.fuser.express(value, index, box)
            except affine.Split as split:
                pieces.append(piece.split(split.axis, split.inner))
            except CutAt as at:
                if not may_cut:
                    raise Keep(at.value) from None
                if len(pieces) + len(written) + 2 > MAX_PIECES:
                    raise Sprawl(at.value, value) from None
                pieces += reversed(piece.cut(at.cut.axis, at.cut.position))
            else:
                written.append(s.Stage(box, expr, sink(index, box)))
                self._order_output_reads(written[-1].sink.memory, index)
        return written

    def _order_output_reads(self, written: nodes.Array | s.Buffer, index: Index) -> None:
        """A fused load of an output must see neither an earlier store nor the other lanes of this one."""
        for load, lane in self.fuser.output_reads:
            assert isinstance(load, nodes.Load)
            if load not in self.current or (load.array == written and lane != index):
                raise Keep(load)
            self.divisible &= load.array == written
        self.fuser.output_reads.clear()

    def _fill(self, buffer: s.Buffer, value: nodes.Value) -> list[s.Stage]:
        def sink(shift: Shape) -> _Sink:
            def access(index: Index, box: Shape) -> s.Access:
                moved = tuple(lane.scaled(1, by) for lane, by in zip(index, shift, strict=True))
                return buffer_access(buffer, value.dtype.itemsize, affine.flatten(moved, value.shape, box))

            return access

        shift = [0] * len(value.shape)
        if not isinstance(value, nodes.Concatenate) or value in self.fuser.buffers:
            return self._write(value, sink(tuple(shift)))
        written = []
        for part in value.parts:
            written += self._write(part, sink(tuple(shift)))
            shift[value.axis] += part.shape[value.axis]
        return written

    def _reduce(self, node: nodes.Reduce, buffer: s.Buffer) -> list[s.Stage]:
        def sink(index: Index, box: Shape) -> s.Access:
            kept = tuple(lane for axis, lane in enumerate(index) if axis not in node.axes)
            return buffer_access(buffer, node.dtype.itemsize, affine.flatten(kept, node.shape, box))

        (stage,) = self._write(node.source, sink, may_cut=False)
        return [replace(stage, fold=node.function)]

    # Statements

    def _store(self, store: nodes.Store) -> list[s.Stage]:
        written = self._write(store.value, lambda index, box: self.fuser.access(store, index, box))
        self._overwrite([store.array])
        self.divisible &= not self.loop_depth
        final = self.store_counts[store.array] == 1 and not self.loop_depth and store.array not in self.loaded
        return [replace(stage, value=_without_unseen_pads(stage), final=final) for stage in written]

    def _overwrite(self, outputs: list[nodes.Array]) -> None:
        self.current = {load for load in self.current if load.array not in outputs}

    def _check(self, check: nodes.CheckIndex) -> list[s.Statement]:
        index, limit = check.index, self.fuser.scalar(check.limit)
        if not index.shape:
            return [s.Check(self.fuser.scalar(index), limit, check.number)]
        # A tile is in range if its extremes are. Reducing them also gives every thread the same verdict.
        while isinstance(index, nodes.Broadcast | nodes.Reshape | nodes.Permute):
            index = index.source
        checks: list[s.Statement] = []
        functions: tuple[Literal["minimum", "maximum"], ...] = ("minimum", "maximum")
        for function in functions:
            extreme = nodes.Reduce(
                (), INT64, index, function, tuple(range(len(index.shape))), location=check.location
            )
            checks += self._keep(extreme)
            checks.append(s.Check(self.fuser.scalar(extreme), limit, check.number))
        return checks

    def _print(self, node: nodes.Print) -> list[s.Statement]:
        printed = [(self._buffer(value), value) for value in nodes.operands(node)]
        self.divisible = False
        filled = [stage for buffer, value in printed for stage in self._fill(buffer, value)]
        return [*filled, s.Log(node.number, tuple(buffer for buffer, _ in printed))]

    # Control flow

    def _declare(self, variable: nodes.Variable, location: nodes.Location | None) -> None:
        if variable in self.heirs:
            self.fuser.buffers[variable] = self.fuser.buffers[self.heirs[variable]]
        elif variable.shape:
            self.fuser.buffers[variable] = replace(
                self._buffer(variable), location=variable.location or location
            )
        else:
            self.fuser.scalars[variable] = s.Local(variable.dtype)

    def _local(self, variable: nodes.Variable) -> s.Local:
        local = self.fuser.scalars[variable]
        assert isinstance(local, s.Local)
        return local

    def _assign(self, pairs: list[tuple[nodes.Variable, nodes.Value]]) -> list[s.Statement]:
        """Sets all the variables at once: every value is read as it was before."""
        pairs = [(variable, value) for variable, value in pairs if variable is not value]
        scalars = {self._local(v): self.fuser.scalar(value) for v, value in pairs if not v.shape}
        tiles = [(self.fuser.buffers[v], value) for v, value in pairs if v.shape]
        tiles = [(buffer, value) for buffer, value in tiles if self.fuser.buffers.get(value) is not buffer]
        if not tiles:
            return [s.Assign(scalars)]
        held = {local: s.Local(local.dtype) for local in scalars}
        early: list[s.Statement] = [s.Assign({held[local]: value for local, value in scalars.items()})]
        late: list[s.Statement] = [s.Assign({local: held[local] for local in scalars})]
        in_place = [self._fill(buffer, value) for buffer, value in tiles]
        for k, (buffer, value) in enumerate(tiles):
            later = [stage for written in in_place[k + 1 :] for stage in written]
            if all(map(_reads_only_own_lane, in_place[k])) and not any(
                buffer in buffers.buffers_of(x) for x in later
            ):
                early += in_place[k]
            else:
                spare = nodes.Variable(value.shape, value.dtype)
                self._declare(spare, buffer.location)
                early += self._fill(self.fuser.buffers[spare], value)
                late += self._fill(buffer, spare)
        return early + late

    def _loop(self, node: nodes.For | nodes.While) -> list[s.Statement]:
        for carry in node.carries:
            self._declare(carry.variable, node.location)
        before = self._assign([(carry.variable, carry.initial) for carry in node.carries])
        self._overwrite(_stores([node]))
        self.loop_depth += 1
        loop: s.Loop | s.Repeat
        if isinstance(node, nodes.For):
            self._declare(node.counter, node.location)
            start, stop, step = map(self.fuser.scalar, (node.start, node.stop, node.step))
            loop = s.Loop(self._local(node.counter), start, stop, step, self.body(node.body))
        else:
            loop = s.Repeat(self.body(node.test), self.fuser.scalar(node.condition), self.body(node.body))
        loop.body += self._assign([(carry.variable, carry.next) for carry in node.carries])
        self.loop_depth -= 1
        return [*before, loop]

    def _branch(self, node: nodes.If) -> list[s.Statement]:
        for merge in node.merges:
            self._declare(merge.variable, node.location)
        if_true = self.body(node.if_true) + self._assign([(m.variable, m.if_true) for m in node.merges])
        if_false = self.body(node.if_false) + self._assign([(m.variable, m.if_false) for m in node.merges])
        return [s.Branch(self.fuser.scalar(node.condition), if_true, if_false)]


def _reads_only_own_lane(stage: s.Stage) -> bool:
    sink = stage.sink
    return all(
        (node.access.strides, s.known(node.access.offset)) == (sink.strides, s.known(sink.offset))
        for node in s.postorder([stage.value])
        if isinstance(node, s.Read) and node.access.memory is sink.memory
    )


def _without_unseen_pads(stage: s.Stage) -> s.Expr:
    """A load needs no pad where the store drops the very lanes that would read it."""
    dropped = {limit[:2] for limit in stage.sink.limits}

    def change(_: s.Expr, node: s.Expr) -> s.Expr:
        unseen = isinstance(node, s.Read) and dropped.issuperset(limit[:2] for limit in node.access.limits)
        return replace(node, operands=()) if unseen else node

    return s.rewrite(stage.value, change)
