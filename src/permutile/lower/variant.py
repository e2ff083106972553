"""A variant is everything that decides a kernel's code, and so the key of every cache of it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from permutile.ir.nodes import Array, Program
from permutile.ir.printer import render
from permutile.lower.layouts import SKEWED_ITEMSIZE, Layout
from permutile.targets import Target
from permutile.view import Shape

# ("grid" or "divisor", 0, grid axis), ("extent" or "stride", array, axis), or ("span", array, which end)
WordName: TypeAlias = tuple[str, int, int]


@dataclass(frozen=True)
class Variant:
    program: Program
    layouts: tuple[Layout, ...]
    target: Target
    block_order: Shape  # the grid axes that may hold several tiles, fastest first
    threads: int | None  # per CUDA block, if the user chose
    streaming: bool  # the launch is too large for the CPU's caches
    sweeps: bool  # a GPU reads every large array from DRAM in long runs
    index_bits: int  # of offsets within a tile

    def identity(self) -> str:
        """The same in every process."""
        target = self.target
        machine = (target.schedule, target.triple, target.name, target.features, sorted(target.abilities))
        choices = (self.layouts, self.block_order, self.threads, self.streaming, self.sweeps, self.index_bits)
        return f"{render(self.program)}\n{machine}\n{choices}"

    @cached_property
    def words(self) -> dict[WordName, int]:
        """The layout words, each with its position."""
        names = [("grid", 0, axis) for axis in self.block_order]
        if self.target.schedule == "cuda":
            names += [("divisor", 0, axis) for axis in self.block_order[:-1]]
        for number, layout in enumerate(self.layouts):
            names += [
                ("extent", number, axis) for axis, extent in enumerate(layout.extents) if extent is None
            ]
            names += [
                ("stride", number, axis) for axis, stride in enumerate(layout.strides) if stride is None
            ]
            array = self.program.arrays[number]
            narrow_input = array.tile_shape is None and array.dtype.itemsize <= SKEWED_ITEMSIZE
            if self.target.schedule == "cuda" and narrow_input:
                names += [("span", number, 0), ("span", number, 1)]
        return {name: position for position, name in enumerate(names)}

    def layout(self, array: Array) -> Layout:
        return self.layouts[array.number]
