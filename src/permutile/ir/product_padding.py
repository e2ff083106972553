"""Keeps lanes past an edge out of a matrix product, where no `pad` is named.

A term is left out if either of its factors is past an edge of the inner axis. Both factors then become 0,
since 0 times an infinity would be NaN. The usual loop over tiles of two arrays needs no change at all: both
factors are 0 in the same lanes already.
"""

from dataclasses import replace

from permutile.dtypes import BOOL, FLOAT32, unsigned
from permutile.ir import build
from permutile.ir import nodes as ir
from permutile.ir.edges import Along, Axis, Holds, Token, sources
from permutile.ir.masks import any_of, moved_mask
from permutile.ir.padding import Axes, Padding
from permutile.ir.queries import Answering

_PROBLEM = (
    "lanes past the edge of {array} on axis {axis} meet an infinity or a NaN in a product. "
    "Say what they hold with pad=, or use tiles that divide the extent."
)


class ProductPadding(Padding):
    def factors(self, product: ir.Dot) -> tuple[ir.Value, ir.Value]:
        """What to multiply in the place of its operands. They are the operands, if those are as good."""
        result: tuple[ir.Value, ir.Value] = self._answer((self._factors, product))
        return result

    def _factors(self, product: ir.Dot) -> Answering:
        given, rank = (product.left, product.right), len(product.shape)
        inner = rank - 1, rank - 2
        facts = [self._edges.along(value, axis) for value, axis in zip(given, inner, strict=True)]
        if not any(along.edges for along in facts) or (
            facts[0].mask == facts[1].mask and all(along.zero and along.straight for along in facts)
        ):
            return given

        # A factor's own mask is needless if the other's is known to cover it.
        covered = [
            other.straight and not _mixes_tiles(other) and own.within == other.mask is not None
            for own, other in (facts, facts[::-1])
        ]
        covered[1] &= not covered[0]
        cleaned, masks = list(given), list[ir.Value | None]([None, None])
        for side, along in enumerate(facts):
            if _mixes_tiles(along):
                cleaned[side] = yield self._without, given[side], "add", frozenset([inner[side]])
                masks[side] = yield self._vacant, given[side], inner[side]
            elif not covered[side]:
                masks[side] = yield self._past, given[side], inner[side], False

        # One factor's mask fits the other if it is the same for all of its rows, or columns.
        fits = [mask is not None and mask.shape[inner[1 - side]] == 1 for side, mask in enumerate(masks)]
        for side, along in enumerate(facts):
            own, other = None if along.zero else masks[side], masks[1 - side]
            is_zero_there = along.zero and along.straight and along.mask == facts[1 - side].mask
            is_harmless = product.dtype.kind in "iu"
            if other is not None and fits[1 - side] and not is_zero_there and not is_harmless:
                own = any_of([own, _transposed(other)])
            cleaned[side] = _zeroed(cleaned[side], own)
        for side, mask in enumerate(masks):
            if mask is not None and not fits[side] and product.dtype.kind not in "iu":
                self._require_finite(product, side, mask, cleaned[1 - side], facts[side])
        return tuple(cleaned)

    def _vacant(self, value: ir.Value, axis: Axis) -> Answering:
        """The mask of the lanes to which no term of a sum contributes."""
        along = self._edges.along(value, axis)
        if not along.edges:
            is_blank = along.holds is Holds.NEVER and along.blank == 0
            return build.reshape(build.constant(True, BOOL), (1,) * len(value.shape)) if is_blank else None
        if not along.summed:
            return (yield self._past, value, axis, False)
        node, masks = self._definition(value), []
        if isinstance(node, ir.Variable):
            shape = tuple(n if own == axis or not along.straight else 1 for own, n in enumerate(value.shape))
            return (yield from self._shadow((self._vacant, value, axis), shape, BOOL, lambda _: None, False))
        for operand, own in sources(node, axis):
            masks.append((yield self._vacant, operand, own))
        if isinstance(node, ir.Unary):
            return (mask := any_of(masks)) and moved_mask(node, mask)
        if not isinstance(node, ir.Apply) or node.function == "where":
            return None
        if node.function == "fma":
            masks = [any_of(masks[:2]), masks[2]]
        if node.function in ("add", "subtract", "fma"):
            return masks[0] and masks[1] and build.both(*masks)
        return any_of(masks)

    def _require_finite(
        self, product: ir.Dot, side: int, mask: ir.Value, other: ir.Value, along: Along
    ) -> None:
        """Where only some rows leave a term out, the other factor cannot become 0, so it has to be finite."""
        rank = len(product.shape)
        other = build.cast(other, product.dtype if other.dtype.itemsize > 2 else FLOAT32)
        wild = build.apply("isnan", build.apply("subtract", other, other))
        meets = build.apply("bitwise_and", mask, _transposed(_any(wild, (rank - 1 - side,))))
        found = build.cast(build.reshape(_any(meets, tuple(range(rank))), ()), unsigned(1))
        edge = min(along.edges, key=lambda edge: (edge.bound[0].number, edge.bound[1]))
        self._check((product, side), found, 0, edge, _PROBLEM)

    def _without(self, value: ir.Value, function: str, axes: Axes) -> Answering:
        """A row of a product may be made from some lanes that are past an edge, and some that are not."""
        node = self._definition(value)
        uneven = [axis for axis in axes if not self._edges.along(value, axis).straight]
        if not isinstance(node, ir.Dot) or not uneven:
            return (yield from super()._without(value, function, axes))
        factors, masks = list((yield self._factors, node)), []
        for side, given in enumerate((node.left, node.right)):
            for own in (own for axis in uneven for source, own in sources(node, axis) if source is given):
                factors[side] = _zeroed(factors[side], (yield self._past, given, own, False))
        for axis in axes:
            masks.append((yield self._past, value, axis, False))
        return self._masked(replace(node, left=factors[0], right=factors[1]), any_of(masks), function)


def _mixes_tiles(along: Along) -> bool:
    """Whether it is a sum of terms that end at different lanes, which lose their padding one by one."""
    tiles = {place.tile for place in along.places.values()}
    return along.summed and (
        along.outlasted or len(tiles) > 1 or any(isinstance(tile, Token) for tile in tiles)
    )


def _zeroed(value: ir.Value, mask: ir.Value | None) -> ir.Value:
    return value if mask is None else build.apply("where", mask, 0, value)


def _transposed(mask: ir.Value) -> ir.Value:
    """One of its last two extents is 1."""
    return build.reshape(mask, (*mask.shape[:-2], mask.shape[-1], mask.shape[-2]))


def _any(mask: ir.Value, axes: tuple[int, ...]) -> ir.Value:
    """The rank stays."""
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(mask.shape))
    if kept == mask.shape:
        return mask
    shape = tuple(extent for axis, extent in enumerate(mask.shape) if axis not in axes)
    folded = ir.Reduce(shape, unsigned(1), build.cast(mask, unsigned(1)), "maximum", axes)
    return build.reshape(build.cast(folded, BOOL), kept)
