"""Leaves padding out of the interpreter's reductions and products, by the compiler's own analysis."""

import itertools
from collections.abc import Callable, Hashable

from permutile.dtypes import BOOL
from permutile.ir import build
from permutile.ir import nodes as ir
from permutile.ir.edges import Axis, Edge, Edges, Holds, axes_of
from permutile.ir.product_padding import ProductPadding
from permutile.ir.queries import Answering
from permutile.ir.rewrite import renamed, unplaced
from permutile.language.engine import Evaluated, here

# Values wait to be analysed, since most blocks have no padding that a reduction could see. While they wait
# they keep their operands alive, so there is a limit.
MOST_WAITING = 256


class LivePadding:
    def __init__(
        self,
        evaluate: Callable[[ir.Value], Evaluated],
        check: Callable[[ir.CheckValue], None],
        lanes_inside: Callable[[Edge], int],
    ) -> None:
        self._evaluate, self._check, self._lanes_inside = evaluate, check, lanes_inside
        self._edges = Edges(self._describe)
        self._padding = _ExactPadding(self._edges, _definition, {}, {}, itertools.count())
        self._waiting: list[Evaluated] = []
        self._computed = _Computed()
        self._has_padding = False

    def note(self, value: Evaluated, node: ir.Value) -> None:
        """Follows every operation of the kernel."""
        value.definition = node
        if isinstance(node, ir.Load) and not node.pad_named and self._is_ragged(node):
            node.location, self._has_padding = here(), True
        if len(self._waiting) == MOST_WAITING:
            self._analyse()
        self._waiting.append(value)

    def operand_of(self, reduction: ir.Reduce) -> ir.Value:
        if not self._has_padding:
            return reduction.source
        self._analyse()
        source = self._padding.without(reduction.source, reduction.function, reduction.axes)
        self._run_checks()
        return self._value_of(source)

    def factors_of(self, product: ir.Dot) -> tuple[ir.Value, ir.Value]:
        if not self._has_padding:
            return product.left, product.right
        self._analyse()
        left, right = self._padding.factors(product)
        self._run_checks()
        return self._value_of(left), self._value_of(right)

    def mask_of(self, question: ir.PastEdge) -> ir.Value:
        mask = None
        if self._has_padding:
            self._analyse()
            mask = self._padding.past(question.source, question.axes)
            self._run_checks()
        return self._value_of(mask or build.constant(False, BOOL))

    def _run_checks(self) -> None:
        while self._padding.checks:
            _, check = self._padding.checks.popitem()
            check.value = self._value_of(check.value)
            self._check(check)

    def _is_ragged(self, load: ir.Load) -> bool:
        return any(self._lanes_inside(Edge(load, axis)) < tile for axis, tile in enumerate(load.shape))

    def _describe(self, edge: Edge) -> tuple[Hashable, bool]:
        tile, inside = edge.load.shape[edge.axis], self._lanes_inside(edge)
        return (tile, inside), inside < tile

    def _analyse(self) -> None:
        for value in self._waiting:
            node = _definition(value)
            self._edges.add(value, node)
            facts = [self._edges.along(value, axis) for axis in axes_of(value)]
            is_arithmetic = isinstance(node, ir.Apply) and not node.shape  # a check of it may be to come
            if not is_arithmetic and not any(
                along.edges or along.holds is Holds.SOMETIMES for along in facts
            ):
                value.definition = None
        self._waiting.clear()

    def _value_of(self, value: ir.Value) -> ir.Value:
        for node in unplaced([value], self._computed):
            self._computed[node] = self._evaluate(renamed(node, self._computed))
        return self._computed.get(value, value)


class _ExactPadding(ProductPadding):
    def _mixes_nothing(self, node: ir.Apply, axis: Axis, rivals: frozenset[Edge]) -> Answering:
        """The interpreter knows every tile, so its rivals always are."""
        yield from ()


class _Computed(dict[ir.Value, ir.Value]):
    """The results of the analysis' new operations. The kernel's own values need no entry."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Evaluated) or super().__contains__(value)


def _definition(value: ir.Value) -> ir.Value:
    return (value.definition if isinstance(value, Evaluated) else None) or value
