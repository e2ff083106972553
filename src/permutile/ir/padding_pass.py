"""Rewrites a program so that lanes past an edge change no result but their own, unless they have a `pad`."""

import itertools
from collections.abc import Hashable, Mapping

from permutile.dtypes import BOOL
from permutile.ir import build
from permutile.ir import nodes as ir
from permutile.ir.edges import Edge, Edges
from permutile.ir.facts import Facts
from permutile.ir.linear import equal
from permutile.ir.product_padding import ProductPadding
from permutile.ir.queries import Group
from permutile.ir.rewrite import Changes, rewrite
from permutile.ir.verifier import verify

KEY_DEPTH = 4  # operations compared to tell that two indices are the same; each can double the work


def leave_out_padding(
    program: ir.Program, masks: Mapping[ir.Node, tuple[bool, ...]], facts: Facts, *, keep_ranges: bool
) -> ir.Program:
    """`masks` and `facts` are the prover's. Returns the program itself if its padding is harmless.

    `keep_ranges` spends a little more code so that an integer extreme stays provably in its lanes' range.
    """
    nodes = list(ir.walk(program.body))
    reductions = [node for node in nodes if isinstance(node, ir.Reduce)]
    products = [node for node in nodes if isinstance(node, ir.Dot)]
    questions = [node for node in nodes if isinstance(node, ir.PastEdge)]
    if not (reductions or products or questions) or not any(
        isinstance(n, ir.Load) and not n.pad_named and any(masks[n]) for n in nodes
    ):
        return _answered(program, {}, {}, dict.fromkeys(questions)) if questions else program
    edges = Edges(_Describer(masks, facts))
    edges.add_body(program.body)

    groups: dict[ir.Value, Group] = {}
    owners: dict[ir.Value, tuple[ir.Node, str]] = {}
    for node, name in itertools.product(nodes, ("carries", "merges")):
        for group in getattr(node, name, ()):
            groups[group.variable], owners[group.variable] = group, (node, name)
    used = [node.number for node in nodes if isinstance(node, ir.CheckIndex | ir.CheckValue | ir.Print)]
    used += [number or 0 for node in nodes if isinstance(node, ir.Scatter) for number in node.checks]
    numbers = itertools.count(max(used, default=0) + 1)
    padding = ProductPadding(edges, lambda value: value, groups, _innermost_loops(nodes), numbers)

    changes: Changes = {}
    for node in reductions:
        if (source := padding.without(node.source, node.function, node.axes)) is not node.source:
            changes[node] = {"source": _with_first_lane(node, source, edges) if keep_ranges else source}
    for product in products:
        if (factors := padding.factors(product)) != (product.left, product.right):
            changes[product] = {"left": factors[0], "right": factors[1]}
    answers = {question: padding.past(question.source, question.axes) for question in questions}
    for (_, variable, *_), shadow in padding.shadows.items():
        owner, name = owners[variable]
        changes[owner] = {name: (*changes.get(owner, vars(owner))[name], shadow)}
    statements: dict[ir.Node, list[ir.Node]] = {}
    for (node, _), check in padding.checks.items():
        statements.setdefault(node, [node]).insert(0, check)
    return _answered(program, changes, statements, answers) if changes or statements or answers else program


def _innermost_loops(nodes: list[ir.Node]) -> dict[ir.Node, ir.Variable]:
    """A loop's first carried variable stands for it. Without one, no value outlives its turn."""
    loops: dict[ir.Node, ir.Variable] = {}
    for loop in nodes:  # An outer loop comes before those inside it.
        if isinstance(loop, ir.For | ir.While) and loop.carries:
            carried = loop.carries[0].variable
            if loop in loops:
                loops[carried] = loops[loop]
            loops.update({node: carried for body in ir.bodies(loop) for node in ir.walk(body)})
    return loops


def _answered(
    program: ir.Program,
    changes: Changes,
    statements: Mapping[ir.Node, list[ir.Node]],
    answers: Mapping[ir.PastEdge, ir.Value | None],
) -> ir.Program:
    """Also puts each PastEdge's mask in its place. Where it has none, what follows from that is folded."""
    substitutes: dict[ir.Value, ir.Value] = {}
    truths: dict[ir.Value | None, bool] = {}  # of the tiles whose lanes are all known to be alike
    for node in ir.walk(program.body):
        if isinstance(node, ir.Value) and (truth := _truth(node, truths, answers)) is not None:
            truths[node], same = truth, build.constant(truth, BOOL)
        elif isinstance(node, ir.PastEdge):
            same = answers[node] or node
        elif isinstance(node, ir.Marked):
            same = node.source
        elif isinstance(node, ir.Apply) and node.function == "where" and node.operands[0] in truths:
            same = node.operands[1 if truths[node.operands[0]] else 2]
        else:
            if isinstance(node, ir.Scatter) and truths.get(node.where):
                changes[node] = {"where": None}
            if isinstance(node, ir.Ranking) and node.last in truths:
                changes[node] = {"last": None}
            continue
        substitutes[node] = ir.Broadcast(node.shape, node.dtype, same, location=node.location)
    rewritten = rewrite(program, changes, statements, substitutes)
    verify(rewritten)
    return rewritten


def _truth(
    node: ir.Value, truths: Mapping[ir.Value | None, bool], answers: Mapping[ir.PastEdge, ir.Value | None]
) -> bool | None:
    if isinstance(node, ir.PastEdge):
        return False if answers[node] is None else None
    given = {truths.get(operand) for operand in ir.operands(node)}
    if len(given) != 1 or (truth := given.pop()) is None:
        return None
    if isinstance(node, ir.Apply):
        return {"invert": not truth, "bitwise_and": truth, "bitwise_or": truth}.get(node.function)
    return truth if isinstance(node, ir.Broadcast | ir.Slice | ir.Concatenate) else None


def _with_first_lane(reduction: ir.Reduce, masked: ir.Value, edges: Edges) -> ir.Value:
    """Repeats the first lane in place of the identity, where that lane is sure to be inside the array."""
    source, axes = reduction.source, reduction.axes
    if (
        reduction.function not in ("minimum", "maximum")
        or source.dtype.kind not in "iu"
        or not all(edges.along(source, axis).starts_inside for axis in axes)
        or not (isinstance(masked, ir.Apply) and masked.function == "where" and masked.operands[2] is source)
    ):
        return masked
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(source.shape))
    first = ir.Slice(shape, source.dtype, source, (0,) * len(shape), (1,) * len(shape))
    return build.apply("where", masked.operands[0], first, source)


class _Describer:
    """Two edges are alike if their tiles, their indices and, by the preconditions, their extents are."""

    def __init__(self, masks: Mapping[ir.Node, tuple[bool, ...]], facts: Facts) -> None:
        self._masks, self._facts = masks, facts
        self._extents: dict[tuple[ir.Array, int], Hashable] = {}  # each with the first that it equals

    def __call__(self, edge: Edge) -> tuple[Hashable, bool]:
        load, axis = edge
        if edge.bound not in self._extents:
            alike = (first for other, first in self._extents.items() if self._are_equal(other, edge.bound))
            self._extents[edge.bound] = next(alike, edge.bound)
        key = load.shape[axis], _index_key(load.index[axis], KEY_DEPTH), self._extents[edge.bound]
        return key, self._masks[load][axis]

    def _are_equal(self, first: tuple[ir.Array, int], second: tuple[ir.Array, int]) -> bool:
        return all(
            map(self._facts.solver.proves, equal(self._facts.extent(*first), self._facts.extent(*second)))
        )


def _index_key(index: ir.Value, depth: int) -> Hashable:
    if isinstance(index, ir.Apply) and depth:
        return index.function, *[_index_key(operand, depth - 1) for operand in index.operands]
    return index
