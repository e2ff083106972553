"""Gives each tile a home, before anything is fused: recomputed by its users, in registers, or in memory."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from permutile.errors import CompileError
from permutile.ir import nodes
from permutile.ir.accumulation import products_in
from permutile.ir.functions import COSTLY_FUNCTIONS
from permutile.ir.source import located
from permutile.machines import KIB, GpuMachine, Machine
from permutile.schedule import affine, frames
from permutile.schedule.choices import MEMORY, GpuProducts, Home, Homes
from permutile.schedule.frames import Use
from permutile.schedule.gpu_products import stays_in_registers
from permutile.schedule.heirs import heirs
from permutile.schedule.regions import MAX_REGIONS, Fusion, Lane, Obstacle, fuse, interleaves, parts_to_fill
from permutile.schedule.sites import Site, sites
from permutile.targets import LINE, SECTOR_BYTES

# The same on every target, so that a kernel which compiles on one compiles on all. What a GPU has no room
# for spills to its global memory.
KEPT_LIMIT = 256 * KIB
# A CPU multiplies at full speed only with tiles so large that copying the factors costs little.
KEPT_LIMIT_WITH_PRODUCTS = 8192 * KIB
# Beyond this, kept tiles crowd a CPU's caches and a GPU's multiprocessors, so recomputing them is cheaper.
ROOMY_BYTES = 96 * KIB
# A reused value is worth keeping once it costs about this many instructions a lane.
COSTLY = 8
# A reduction of so few lanes, such as a pixel's channels or a pooling window, can be written out in full.
MAX_UNROLLED_FOLD = 16
SHORT_ROW = 4 * SECTOR_BYTES
_ALWAYS_KEPT = nodes.Reduce, nodes.Dot, nodes.Scan, nodes.Take


class Placement(NamedTuple):
    """The tiles that are kept, and how the program then touches them."""

    kept: frozenset[nodes.Value]
    uses: list[Use]
    peak_bytes: int


@functools.lru_cache(maxsize=256)
def place(
    program: nodes.Program, machine: Machine, threads: int | None, shared: GpuProducts | None = None
) -> Homes:
    """The homes that should be fastest. Raises CompileError if the kernel must keep too much."""
    best = _best_placement(program, machine)
    in_registers: dict[nodes.Value, Home] = {}
    if isinstance(machine, GpuMachine) and best.kept:
        threads = threads or machine.family.threads.most
        uses, settled = _in_fragments(program, best.uses, shared) if shared else (best.uses, {})
        in_registers = frames.choose(uses, threads, machine.family.register_bytes, settled, shared)
    return homes_of(program, best, in_registers)


@functools.lru_cache(maxsize=16)
def _best_placement(program: nodes.Program, machine: Machine) -> Placement:
    roomy = ROOMY_BYTES
    if isinstance(machine, GpuMachine):
        roomy = min(roomy, machine.limits.block_shared_bytes)
    limit = KEPT_LIMIT
    if products_in(program.body):
        roomy = limit = KEPT_LIMIT_WITH_PRODUCTS
    tried = []
    for placement in _from_fastest_to_smallest(program, machine):
        tried.append(placement)
        if placement.peak_bytes <= roomy:
            break
    best = min(tried, key=lambda placement: placement.peak_bytes)
    if best.peak_bytes > limit:
        raise _too_large(program, best, limit)
    return best


def suits_fragments(program: nodes.Program, machine: Machine, shared: GpuProducts) -> bool:
    """Not if a lane of a tile that would lie in fragments is read as a scalar."""
    uses = _best_placement(program, machine).uses
    homes = _in_fragments(program, uses, shared)[1]
    return frames.can_live_in_registers([use for use in uses if use.tile in homes and not use.is_factor])


def _in_fragments(
    program: nodes.Program, uses: list[Use], shared: GpuProducts
) -> tuple[list[Use], dict[nodes.Value, Home]]:
    """The totals, and the factors that go from one product to the next. And the uses of all other tiles."""
    owners, homes = _owners(program), dict[nodes.Value, Home]()
    for number, dot in enumerate(products_in(program.body)):
        for tile in (dot, dot.left) if stays_in_registers(dot.left, dot, number, shared) else (dot,):
            frame = frames.long_extents(tile.shape)
            homes[owners.get(tile, tile)] = Home("registers", frame, tuple(range(len(frame))))
    return [use for use in uses if use.tile not in homes], homes


def homes_of(program: nodes.Program, placement: Placement, in_registers: dict[nodes.Value, Home]) -> Homes:
    """Variables that share a home have the home of the first of them."""
    owners = _owners(program)
    return tuple(
        (number, in_registers.get(owners.get(value, value), MEMORY))
        for number, value in enumerate(numbered_values(program.body))
        if value in placement.kept
    )


def numbered_values(body: nodes.Body) -> Iterator[nodes.Value]:
    """In the order of their numbers in the printed tile IR."""
    for node in nodes.walk(body):
        if isinstance(node, nodes.For):
            yield node.counter
        if isinstance(node, nodes.For | nodes.While):
            yield from (carry.variable for carry in node.carries)
        elif isinstance(node, nodes.If):
            yield from (merge.variable for merge in node.merges)
        elif isinstance(node, nodes.Value):
            yield node


def _from_fastest_to_smallest(program: nodes.Program, machine: Machine) -> Iterator[Placement]:
    reductions = [node for node in nodes.walk(program.body) if isinstance(node, nodes.Reduce)]
    stored = [node.value for node in nodes.walk(program.body) if isinstance(node, nodes.Store)]
    unit = SECTOR_BYTES if isinstance(machine, GpuMachine) else LINE
    if woven := [value for value in stored if _is_woven(value, unit)]:
        yield settle(program, [*reductions, *woven], generous=True)
    yield settle(program, reductions, generous=True)
    yield settle(program, reductions, generous=False)
    yield settle(program, [node for node in reductions if not is_short(node)], generous=False)


def _is_woven(value: nodes.Value, unit: int) -> bool:
    """Whether it joins short rows, whose sectors or lines would be written piecemeal by a store for each."""
    if not isinstance(value, nodes.Concatenate) or value.axis < len(value.shape) - 1 or interleaves(value):
        return False
    if len(value.parts) > MAX_REGIONS:  # `settle` keeps this anyway, along with what its parts share.
        return False
    runs = [part.shape[-1] * value.dtype.itemsize for part in value.parts]
    return math.prod(value.shape[:-1]) > 1 and any(run % unit and run < SHORT_ROW for run in runs)


def is_short(reduction: nodes.Reduce) -> bool:
    return math.prod(reduction.source.shape[axis] for axis in reduction.axes) <= MAX_UNROLLED_FOLD


def settle(program: nodes.Program, wanted: Collection[nodes.Value], *, generous: bool) -> Placement:
    """Keeps the wanted tiles, the variables, a product's matrices, and whatever hinders fusing the rest.

    With `generous` it also keeps what would otherwise be computed several times at some cost.
    """
    kept = {*wanted, *(x for x in numbered_values(program.body) if isinstance(x, nodes.Variable) and x.shape)}
    kept.update(matrix for dot in products_in(program.body) for matrix in (dot, dot.left, dot.right))
    kept.update(x for x in nodes.walk(program.body) if isinstance(x, nodes.Scan | nodes.Take))
    # Without a reduction nothing is kept for its cost, because a kept tile cannot be split among threads.
    if generous and any(isinstance(value, nodes.Reduce) for value in wanted):
        kept |= _costly_and_reused(program)
    listed, count = sites(program), -1
    while count != len(kept):  # Keeping a tile changes the regions of the sites that were seen before it.
        count, walks = len(kept), list[tuple[Site, list[Fusion]]]()
        for site in reversed(listed):
            while isinstance(found := _fuse_site(site, kept), Obstacle):
                shared = _reread(program, site.value, kept) if generous and found.sprawls else set()
                kept |= shared or {found.value}
            walks.append((site, found))
    owners = _owners(program)
    uses = [use for site, fusions in reversed(walks) for use in _uses(site, fusions, kept, owners)]
    return Placement(frozenset(kept), uses, _peak_bytes(walks[::-1], kept, owners))


def _fuse_site(site: Site, kept: set[nodes.Value]) -> list[Fusion] | Obstacle:
    value, defines = site.value, site.sink is site.value
    if defines and value not in kept:
        found = fuse(value, kept, computes=True) if not value.shape else []
    elif defines and isinstance(value, nodes.Dot):
        found = [_fusion_of_product(value)]
    elif defines and isinstance(value, nodes.Reduce):
        found = fuse(value.source, kept, may_cut=False)
    elif site.is_checked or isinstance(site.sink, nodes.Array):
        found = fuse(value, kept, may_cut=not site.is_checked)
    else:
        found = []
        for part, _ in parts_to_fill(value, value in kept and not defines):
            fusions = fuse(part, kept, computes=defines and part is value)
            if isinstance(fusions, Obstacle):
                return fusions
            found += fusions
    return found if isinstance(found, Obstacle) else _overwritten_load(site, found, kept) or found


def _fusion_of_product(dot: nodes.Dot) -> Fusion:
    """A product goes through its total in step. Many threads read each lane of a factor, as with a scalar."""
    region = affine.Region.whole(dot.shape)
    factors: dict[Lane, tuple[nodes.Value, affine.Affine]]
    factors = {(factor, ()): (factor, affine.zero(region.box)) for factor in (dot.left, dot.right)}
    return Fusion(region, {(dot, region.index): ()}, factors)


def _overwritten_load(site: Site, fusions: list[Fusion], kept: set[nodes.Value]) -> Obstacle | None:
    """Finds a load of an output that must be kept, since a store would overwrite it before its use."""
    for fusion in fusions:
        for load, index in fusion.sources:
            if not isinstance(load, nodes.Load) or load.array.access == "read":
                continue
            if (load in kept or not load.shape) and load is not site.sink:
                continue
            if site.sink is site.value and site.value not in kept:
                return Obstacle(site.value)  # A scalar is evaluated where it is used, perhaps after a store.
            if load not in site.current or (load.array == site.sink and index != fusion.region.index):
                return Obstacle(load)
    return None


def _costly_and_reused(program: nodes.Program) -> set[nodes.Value]:
    """Costly values that several stages would compute, or that one would compute for a broadcast."""
    listed = list(nodes.walk(program.body))
    cost: dict[nodes.Node, int] = {}
    for node in listed:
        if isinstance(node, nodes.Value) and node.shape and not isinstance(node, _ALWAYS_KEPT):
            own = 0
            if isinstance(node, nodes.Apply):
                own = COSTLY if node.function in COSTLY_FUNCTIONS else 1
            cost[node] = min(COSTLY, own + sum(cost.get(operand, 0) for operand in nodes.operands(node)))

    found: set[nodes.Value] = set()
    users: dict[nodes.Node, list[nodes.Node]] = {}  # Two are as good as many.
    for node in reversed(listed):
        own_users = users.get(node, [])
        is_costly = isinstance(node, nodes.Apply) and cost.get(node) == COSTLY and math.prod(node.shape) > 1
        if is_costly and len(own_users) > 1:
            assert isinstance(node, nodes.Value)
            found.add(node)
        if node in found or node not in cost:
            own_users = [node]
        elif isinstance(node, nodes.Broadcast) and own_users:
            own_users = [*own_users, node]
        for operand in nodes.operands(node):
            users[operand] = list(dict.fromkeys([*users.get(operand, ()), *own_users]))[:2]
    return found


def _reread(program: nodes.Program, whole: nodes.Value, kept: set[nodes.Value]) -> set[nodes.Value]:
    """The computed values behind this one that it needs at several indices, as each step of a scan is."""
    found: set[nodes.Value] = set()
    paths: dict[nodes.Node, list[object]] = {whole: [whole]}  # of rearrangements. Two are as good as many.
    for node in reversed(list(nodes.walk(program.body))):
        if node not in paths or (node in kept and node is not whole):
            continue
        own = paths[node]
        if len(own) > 1 and isinstance(node, nodes.Apply) and node.shape:
            found.add(node)
            own = [node]
        moves = isinstance(node, nodes.Slice | nodes.Permute | nodes.Concatenate)
        for position, operand in enumerate(nodes.operands(node)):
            theirs = [(node, position, path) for path in own] if moves else own
            paths[operand] = list(dict.fromkeys([*paths.get(operand, ()), *theirs]))[:2]
    return found


def _owners(program: nodes.Program) -> dict[nodes.Value, nodes.Value]:
    """For each variable that takes over another's home, the first variable that had it."""
    owners = heirs(program)
    for heir, owner in owners.items():
        while owner in owners:
            owner = owners[heir] = owners[owner]
    return owners


def _uses(
    site: Site, fusions: list[Fusion], kept: set[nodes.Value], owners: dict[nodes.Value, nodes.Value]
) -> Iterator[Use]:
    for fusion in fusions:
        (box, index), depth, work = fusion.region, len(site.loops), len(fusion.sources)
        for tile, place in fusion.kept.values():
            is_factor = isinstance(site.value, nodes.Dot) and site.sink is site.value
            yield Use(owners.get(tile, tile), box, place, False, depth, work, is_factor)
        if isinstance(site.sink, nodes.Value) and site.sink in kept:
            tile = site.sink
            if isinstance(tile, nodes.Scan):  # Like a tile that is read as a scalar, it stays in memory.
                yield Use(tile, box, affine.zero(box), True, depth, work)
            if isinstance(tile, nodes.Reduce):
                index = tuple(lane for axis, lane in enumerate(index) if axis not in tile.axes)
            yield Use(owners.get(tile, tile), box, affine.flatten(index, tile.shape, box), True, depth, work)


def _peak_bytes(
    walks: list[tuple[Site, list[Fusion]]], kept: set[nodes.Value], owners: dict[nodes.Value, nodes.Value]
) -> int:
    """The most bytes of tiles that are wanted at one time."""
    starts, ends = dict[nodes.Node, int](), dict[nodes.Node, int]()  # of each loop
    for time, (site, _) in enumerate(walks):
        for loop in site.loops:
            starts.setdefault(loop, time)
            ends[loop] = time
    lives: dict[nodes.Value, list[int]] = {}
    printed = [0] * len(walks)
    for time, (site, fusions) in enumerate(walks):
        touched = [tile for fusion in fusions for tile, _ in fusion.kept.values()]
        if isinstance(site.sink, nodes.Value) and site.sink in kept:
            touched.append(site.sink)
        elif site.sink is None and not site.is_checked:
            printed[time] = _nbytes(site.value) + (printed[time - 1] if time else 0)
        for tile in touched:
            life = lives.setdefault(owners.get(tile, tile), [time, time])
            # What comes from outside a loop is wanted again in its next turn.
            life[1] = max(life[1], time, *(ends[loop] for loop in site.loops if starts[loop] > life[0]))
    changes = [0] * (len(walks) + 1)
    for tile, (first, last) in lives.items():
        changes[first] += _nbytes(tile)
        changes[last + 1] -= _nbytes(tile)
    return max(map(sum, zip(itertools.accumulate(changes), printed, strict=False)), default=0)


def _nbytes(value: nodes.Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _too_large(program: nodes.Program, placement: Placement, limit: int) -> CompileError:
    prints = [node for node in nodes.walk(program.body) if isinstance(node, nodes.Print)]
    kept = [value for value in numbered_values(program.body) if value in placement.kept]
    largest = max([*kept, *(item for node in prints for item in nodes.operands(node))], key=_nbytes)
    name = program.name
    message = (
        f"{name}: the tiles that this kernel must keep take {placement.peak_bytes:,} bytes, over the limit "
        f"of {limit:,} ({limit // KIB} KiB); the largest takes {_nbytes(largest):,}. A tile is "
        "kept when it is carried through a loop or an if, is the result of a reduction, a scan, a sort or "
        "take_along_axis, is part of a "
        "product, is printed, is reshaped across unrelated extents, or is read from an output and "
        "rearranged. Use a smaller tile."
    )
    return CompileError(located(largest.location, message))
