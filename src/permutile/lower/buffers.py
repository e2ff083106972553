"""Which values get a buffer, and where each buffer lies."""

import graphlib
import math

from permutile.errors import CompileError
from permutile.ir import nodes
from permutile.ir.source import located
from permutile.lower import stages as s
from permutile.lower.fusion import BUFFER_ALIGNMENT

# The same on every target, so that a kernel which compiles on one compiles on all. GPUs since sm_80 give a
# block at least 99 KiB, and a reduction fits its partial totals into the rest.
BUFFER_LIMIT = 96 * 1024

# A reused value is worth a buffer once it costs about this many instructions a lane.
COSTLY = 8


def worth_keeping(program: nodes.Program) -> set[nodes.Value]:
    """Costly values that several stages use, or that one broadcasts.

    A kernel with no reduction gets none: a buffer would stop its tiles from being split.
    """
    listed = list(nodes.walk(program.body))
    if not any(isinstance(node, nodes.Reduce) for node in listed):
        return set()
    cost: dict[nodes.Node, int] = {}
    for node in listed:
        if isinstance(node, nodes.Value) and node.shape and not isinstance(node, nodes.Reduce):
            own = (
                (COSTLY if node.function in nodes.COSTLY_FUNCTIONS else 1)
                if isinstance(node, nodes.Apply)
                else 0
            )
            cost[node] = min(COSTLY, own + sum(cost.get(operand, 0) for operand in nodes.operands(node)))
    kept: set[nodes.Value] = set()
    readers: dict[nodes.Node, set[object]] = {}
    for node in reversed(listed):
        found = readers.get(node, set())
        if (
            isinstance(node, nodes.Apply)
            and cost.get(node) == COSTLY
            and len(found) > 1
            and math.prod(node.shape) > 1
        ):
            kept.add(node)
        if node in kept or node not in cost:
            found = {node}
        elif isinstance(node, nodes.Broadcast) and found:
            found = found | {node}
        for operand in nodes.operands(node):
            readers.setdefault(operand, set()).update(list(found)[:2])
    return kept


def reread(whole: nodes.Value, kept: set[nodes.Value]) -> set[nodes.Value]:
    """The computed values behind this one that are needed in several places, as each step of a scan is."""
    order = graphlib.TopologicalSorter[nodes.Value]()
    pending, seen = [whole], {whole}
    while pending:
        node = pending.pop()
        buffered = node in kept or isinstance(node, nodes.Reduce)
        fused = () if buffered and node is not whole else nodes.operands(node)
        order.add(node, *fused)
        pending += set(fused) - seen
        seen.update(fused)
    found: set[nodes.Value] = set()
    places: dict[nodes.Value, set[object]] = {}
    for node in reversed(list(order.static_order())):
        own = places.get(node, {node})
        if len(own) > 1 and isinstance(node, nodes.Apply) and node.shape:
            found.add(node)
            own = {node}
        for position, operand in enumerate(nodes.operands(node)):
            moved = isinstance(node, nodes.Slice | nodes.Permute | nodes.Concatenate)
            theirs = {(node, position, place) for place in own} if moved else own
            places.setdefault(operand, set()).update(list(theirs)[:2])
    return found


def allocate(body: list[s.Statement]) -> int:
    """Gives every buffer its offset, sharing memory between those never live together. Returns the bytes."""
    lives: dict[s.Buffer, tuple[int, int]] = {}
    _trace_lives(body, lives, 0)
    placed: list[s.Buffer] = []
    total = 0
    for buffer, (first, _) in sorted(lives.items(), key=lambda item: item[1]):
        placed = sorted(
            (other for other in placed if lives[other][1] >= first), key=lambda other: other.offset
        )
        buffer.offset = 0
        for other in placed:
            if buffer.offset + buffer.nbytes > other.offset:
                buffer.offset = max(buffer.offset, _end(other))
        placed.append(buffer)
        total = max(total, _end(buffer))
    return total


def _end(buffer: s.Buffer) -> int:
    return -(-(buffer.offset + buffer.nbytes) // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT


def buffers_of(statement: s.Statement) -> list[s.Buffer]:
    touched = [
        node.access.memory for node in s.postorder(s.expressions(statement)) if isinstance(node, s.Read)
    ]
    if isinstance(statement, s.Stage):
        touched.append(statement.sink.memory)
    elif isinstance(statement, s.Log):
        touched += statement.buffers
    return [memory for memory in touched if isinstance(memory, s.Buffer)]


def _trace_lives(body: list[s.Statement], lives: dict[s.Buffer, tuple[int, int]], clock: int) -> int:
    def touch(statement: s.Statement) -> None:
        for buffer in buffers_of(statement):
            lives[buffer] = (lives.get(buffer, (clock,))[0], clock)

    for statement in body:
        start = clock = clock + 1
        if not isinstance(statement, s.Repeat):
            touch(statement)
        for inner in s.nested(statement):
            clock = _trace_lives(inner, lives, clock)
            if isinstance(statement, s.Repeat) and inner is statement.test:
                touch(statement)
        if isinstance(statement, s.Loop | s.Repeat):  # the next turn needs what came from outside the loop
            lives.update(
                {buffer: (first, clock) for buffer, (first, last) in lives.items() if first <= start <= last}
            )
    return clock


def too_large(name: str, body: list[s.Statement], nbytes: int) -> CompileError:
    buffers = [buffer for statement in s.statements(body) for buffer in buffers_of(statement)]
    largest = max(buffers, key=lambda buffer: buffer.nbytes)
    message = (
        f"{name}: the tiles that this kernel must keep take {nbytes:,} bytes, over the limit of "
        f"{BUFFER_LIMIT:,} ({BUFFER_LIMIT // 1024} KiB); the largest takes {largest.nbytes:,}. A tile is "
        "kept when it is carried through a loop or an if, is the result of a reduction, is printed, is "
        "reshaped across unrelated extents, or is read from an output and rearranged. Use a smaller tile."
    )
    return CompileError(located(largest.location, message))
