"""The table's rows for CPUs. `scripts/search_machine.py` finds their figures."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from permutile.machines.costs import KIB, MIB, Arithmetic, ContractionCosts, TileCosts
from permutile.targets import Target


class Traits(NamedTuple):
    """What makes a tile slow on a CPU: either how much of each a tile has, or the price of each.

    Their products add up to the time of a launch over that of a plain copy. See `schedule/cpu_costs.py`.
    """

    base: float = 0  # always 1
    source_runs: float = 0  # for each byte read
    source_starts: float = 0  # the square root of that, since hardware prefetch gains speed along a run
    narrowness: float = 0  # rows that are shuffled into 16 bytes, beyond one
    irregular: float = 0  # 1 if what is shuffled is no power of two of bytes, as a pixel is
    abreast: float = 0  # doublings of the source rows that make one line of the output
    l1_conflicts: float = 0  # the same, where those rows share a few sets of L1
    inner_conflicts: float = 0  # the same, where they lie within one run, so that packing keeps their pitch
    l2_conflicts: float = 0  # doublings of a tile's source rows beyond the ways of L2, where they share a set
    streams: float = 0  # doublings of a tile's source rows beyond those that hardware prefetch can follow
    output_runs: float = 0  # for each byte written
    ragged_runs: float = 0  # those of them that start within a line
    crowded_runs: float = 0  # those of them that lie a large power of two apart
    open_ends: float = 0  # runs that no next tile continues, and which so end in a partial line
    unqueued: float = 0  # 1 if the rows are too short or too many for a pipeline
    tiles: float = 0  # for each byte
    crowding: float = 0  # doublings of the tile beyond an eighth of L2
    overflow: float = 0  # eighths of L2 beyond the first
    empty: float = 0  # lanes past the array's edges, for each lane inside


class Loops(NamedTuple):
    """How much of a stage a CPU thread holds in registers at once."""

    vectors: int = 24  # A shuffle network must fit the registers, or nearly.
    turn_instructions: int = 128  # Micro-tiles are unrolled until a turn of the loop is about this long.
    unroll: int = 4  # Where nothing is shuffled, this many vectors a turn hide the loop's own cost.


class Pipeline(NamedTuple):
    """How a CPU thread keeps memory busy while it computes, in a launch that outgrows the caches."""

    prefetch: Literal["none", "l1", "l2"] = "l2"  # Most cores drop one into L1 if no miss buffer is free.
    lead_bytes: int = 16 * KIB  # how far prefetches run ahead of the rows in use, at the least
    packed_rows: int = 0  # If any, inputs are copied to scratch first, this many rows side by side.
    cell_bytes: int = MIB  # how much of the output gathers in scratch before it is streamed out
    cell_run_bytes: int = 512  # how long a cell's rows are, if it can afford that
    step_bytes: int = KIB  # how much is fetched or streamed out in one go


class Products(NamedTuple):
    """How a CPU thread cuts a matrix product into blocks for its registers and its caches."""

    blocks: tuple[
        tuple[int, int], ...
    ]  # the register blocks to choose from, as rows by vectors, the best first
    block_bytes: int  # of the right factor, which stay in L2
    depth: int = 320  # inner indices at a time. A block's rows of the left factor then stay in L1.
    unroll: int = 4
    delivers: bool = True  # A register block stores straight to the output, where it can.
    long_run_bytes: int = 512  # It prefetches for those stores, unless their runs are this long.
    fetched_bytes: int = 4 * MIB  # A larger tile of a factor would not stay cached if it were prefetched.


# The figures are fitted to the times of several hundred float64 tiles, on Zen 2.
_CPU_DOUBLES = Arithmetic((6, 8, 1), 0.5, 2 * MIB, 2 * MIB, packing=0.25, turn=500, carry=0.07, unloading=1.3)
_CPU_CONTRACTIONS = ContractionCosts(
    products=(
        (4, _CPU_DOUBLES._replace(block=(6, 16, 1), product=0.25)),
        (8, _CPU_DOUBLES),
        (16, _CPU_DOUBLES._replace(block=(3, 4, 1), product=2)),
    ),
    sums=Arithmetic((1, 1, 1), 2, 16 * KIB, 256 * KIB, packing=0.1, turn=200, carry=1, unloading=0.3),
    least_side=4,
    least_strided_side=16,
    source_run=96,
    output_run=128,
    ragged=0.3,
    roomy_bytes=192 * KIB,
    crowding=2,
    most_streams=8,
    cache_bytes=4 * MIB,
    cached=0.05,
    uncached=0.35,
    block=500,
    launch=100 * KIB,
    overlap=1,
    follows_factor=False,
    workers=16,
    least_share=2 * MIB,
)


class Caches(NamedTuple):
    """Of one core."""

    l1_bytes: int = 32 * KIB
    l2_bytes: int = MIB


class CpuFamily(NamedTuple):
    name: str
    # For launches that outgrow the caches. A kernel whose tile cannot be priced takes the first.
    pipelines: tuple[tuple[Pipeline, Traits], ...]
    loops: Loops = Loops()
    # For cutting up a tile that is too large, and for stores that go straight to a large array.
    tiles: TileCosts = TileCosts(64, 32, 128, 16 * KIB, 0.018, 144 * KIB)
    # In the caches it is short output runs that cost most, since threads share the lines at their ends.
    small_tiles: TileCosts = TileCosts(16, 80, 128, 16 * KIB, 0.018, 144 * KIB)
    contractions: ContractionCosts = _CPU_CONTRACTIONS
    foresees_stores: bool = True  # The core itself prefetches for long runs of stores, several at a time.
    streaming_bytes: int = 16 * MIB  # A larger launch's output leaves the caches before anyone reads it.


@dataclass(frozen=True)
class CpuMachine:
    target: Target
    family: CpuFamily
    caches: Caches

    @property
    def products(self) -> Products:
        row = next(
            (row for ability, row in _PRODUCTS if ability in self.target.abilities), _SIXTEEN_REGISTERS
        )
        return row if self.family.foresees_stores else row._replace(long_run_bytes=MIB)

    def __str__(self) -> str:
        return f"{self.target} {self.family} {self.caches}"


def _priced(ways: tuple[Pipeline, ...], *prices: str) -> tuple[tuple[Pipeline, Traits], ...]:
    """Pairs each pipeline with its line of prices, as `scripts/search_machine.py` prints them."""
    return tuple((way, Traits(*map(float, line.split()))) for way, line in zip(ways, prices, strict=True))


# A whole tile gathers in scratch, and is streamed out while the next is computed.
_BLOCKS = Pipeline(step_bytes=512)
# Where a hit in L2 waits behind memory for one of L1's few miss buffers, a block's trip through L2 is dear.
_CELLS = Pipeline(cell_bytes=8 * KIB, cell_run_bytes=128, step_bytes=512)
# Only a few rows of a source are read at a time, whatever the element size and the pitch.
_PACKED = Pipeline(lead_bytes=8 * KIB, packed_rows=4, cell_bytes=4 * KIB, step_bytes=512)
# Zen 3 does better with longer rows in a cell, and with longer steps.
_LONG_CELLS = Pipeline(lead_bytes=8 * KIB, cell_bytes=8 * KIB)
# A Xeon's own prefetcher does better than ours while the rows are few and long, so one of these has none.
_SHORT_CELLS = Pipeline(lead_bytes=8 * KIB, cell_bytes=4 * KIB, cell_run_bytes=128)
_XEON_WAYS = (_SHORT_CELLS, _LONG_CELLS._replace(prefetch="none"), _SHORT_CELLS._replace(packed_rows=4))

_ZEN_2 = CpuFamily(
    "AMD Zen 2",
    _priced(
        (_BLOCKS, _CELLS, _PACKED),
        ".68 26 2.1 .013 .15 .016 .033 0 .042 .045 33 0 9 83 .4 210 .06 .015 .6",
        ".66 12 3.5 .0093 .13 .023 .029 .017 .05 .068 17 20 26 52 .4 310 .022 .0066 .62",
        ".63 34 7.1 .0079 .32 .028 .016 .0095 0 .023 5.6 21 11 50 .4 97 .024 .01 .42",
    ),
)
_ZEN_3 = CpuFamily(
    "AMD Zen 3",
    _priced(
        (_BLOCKS, _LONG_CELLS, _LONG_CELLS._replace(packed_rows=4)),
        ".74 31 .35 .013 .16 .022 .022 .014 .031 .033 42 0 13 87 .4 0 .073 .011 .72",
        ".73 36 .81 .012 .23 .018 .019 .012 .034 .038 32 8.9 16 92 .4 140 .028 .01 .5",
        ".74 68 4 .0057 .27 .023 .025 0 0 0 50 0 25 36 .4 96 .039 .0074 .51",
    ),
)
# No prices have been fitted on Zen 4 or Zen 5, so they take those of their nearest relative.
# The L1 of Zen 5 can wait for a hundred lines at once, where most cores manage 10 to 24.
_ZEN_5 = CpuFamily(
    "AMD Zen 5", tuple((way._replace(prefetch="l1"), prices) for way, prices in _ZEN_3.pipelines)
)
# Timed on Emerald Rapids.
_XEON = CpuFamily(
    "Intel Xeon",
    _priced(
        _XEON_WAYS,
        ".61 8.4 .63 .02 .19 .019 .028 .015 .1 .047 14 13 15 250 .4 74 .048 .016 .32",
        ".59 20 5.6 .039 .18 .0077 .011 .0012 .06 .11 0 18 9.9 230 .4 310 .041 .015 .066",
        ".61 21 4.5 0 .19 .03 .016 .03 0 .013 2.6 17 21 170 .4 31 .059 .017 .38",
    ),
    contractions=_CPU_CONTRACTIONS._replace(roomy_bytes=768 * KIB),  # Its L2 has 1 or 2 MiB.
    foresees_stores=False,
)
# Timed on Ice Lake. Its cores have fewer miss buffers, so short runs of a source cost it more.
_ICE_LAKE = _XEON._replace(
    name="Intel Ice Lake",
    pipelines=_priced(
        _XEON_WAYS,
        "1.1 24 4.8 .014 .24 .018 .036 0 .062 .073 5.8 11 13 110 .4 260 .047 .016 .47",
        "1 40 10 .021 .15 .022 .011 .0056 .061 .16 0 12 .59 100 .4 310 .044 .016 .57",
        "1.2 33 6.7 0 .21 .02 .025 0 .047 .053 0 4.8 16 91 .4 310 .081 .022 .33",
    ),
)

# By LLVM's name for the processor.
CPU_FAMILIES: dict[str, CpuFamily] = {
    **dict.fromkeys(("znver1", "znver2"), _ZEN_2),
    **dict.fromkeys(("znver3", "znver4"), _ZEN_3),
    "znver5": _ZEN_5,
    **dict.fromkeys(("skylake-avx512", "cascadelake", "cooperlake", "icelake-server"), _ICE_LAKE),
    **dict.fromkeys(("sapphirerapids", "emeraldrapids", "graniterapids"), _XEON),
}

# A register block leaves a register for each of its vectors of the right factor, and one for a left lane.
_SIXTEEN_REGISTERS = Products(((6, 2), (4, 3), (12, 1)), 192 * KIB, fetched_bytes=1280 * KIB)
_PRODUCTS = (
    ("avx512", Products(((8, 3), (12, 2), (16, 1)), 512 * KIB)),
    ("neon", Products(((8, 3), (6, 4), (10, 2), (16, 1)), 256 * KIB)),
)


def _derived_family(target: Target, caches: Caches) -> CpuFamily:
    """For a processor that the table lacks. It prefetches, since nothing is known of its own prefetcher."""
    step = 16 * target.vector_bytes  # what a micro-tile of bytes moves
    blocks, cells, packed = (way._replace(step_bytes=max(step, 512)) for way, _ in _ZEN_2.pipelines)
    ways = (
        blocks._replace(lead_bytes=caches.l1_bytes // 2),
        cells._replace(lead_bytes=caches.l1_bytes // 2, cell_bytes=caches.l1_bytes // 4),
        packed._replace(lead_bytes=caches.l1_bytes // 4, cell_bytes=caches.l1_bytes // 8),
    )
    tiles = _ZEN_2.tiles._replace(
        roomy_bytes=caches.l1_bytes // 2, most_bytes=min(caches.l2_bytes, 512 * KIB) * 9 // 32
    )
    return CpuFamily(
        "unknown", tuple(zip(ways, (prices for _, prices in _ZEN_2.pipelines), strict=True)), tiles=tiles
    )


@functools.cache
def cpu_machine(target: Target, caches: Caches | None = None) -> CpuMachine:
    caches = caches or Caches()
    return CpuMachine(target, CPU_FAMILIES.get(target.name) or _derived_family(target, caches), caches)
