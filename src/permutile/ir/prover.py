"""Decides where each check happens: nowhere because it is proved, on the host at launch, or in the kernel."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from permutile.errors import ArgumentError, BoundsError, CompileError
from permutile.ir import host
from permutile.ir import nodes as ir
from permutile.ir.facts import EXTENT_LIMIT, Facts
from permutile.ir.prune import prune
from permutile.ir.reports import format_records, index_error
from permutile.ir.source import located
from permutile.view import Shape

Mode: TypeAlias = Literal["auto", "static", "unsafe"]
Where: TypeAlias = Literal["proved", "launch", "kernel"]

_LOG_HEAD = struct.Struct("=qq")  # bytes claimed, capacity


@dataclass(frozen=True)
class Check:
    """One thing that keeps an access inside its array."""

    kind: Literal["index", "edge"]
    line: int
    description: str
    where: Where


def prove(program: ir.Program, mode: Mode = "auto") -> "Proof":
    return Proof(program, mode)


class Proof:
    """A program with the checks that it still needs, and the host's share of them."""

    def __init__(self, traced: ir.Program, mode: Mode) -> None:
        self._name, self._mode = traced.name, mode
        self._requires = [node for node in traced.body if isinstance(node, ir.Require)]
        self._broadcasts: list[ir.Load] = []
        self._at_launch: list[ir.CheckIndex] = []
        self._in_kernel: dict[int, ir.CheckIndex] = {}
        self._prints: dict[int, ir.Print] = {}
        self._masks: dict[ir.Node, tuple[bool, ...]] = {}
        self._checks: list[Check] = []

        facts = Facts(traced)
        for require in self._requires:
            facts.assume(require.fact)
        self._visit(traced.body, facts, conditional=False)

        self.program = prune(traced, self._in_kernel.values(), self._masks)
        self.checks = tuple(self._checks)
        on_host = [value for node in (*self._requires, *self._at_launch) for value in ir.operands(node)]
        self.reads_scalars = any(host.reads_scalars(value) for value in on_host)

    def check_launch(self, shapes: Sequence[Shape], scalars: Sequence[Any]) -> None:
        """Raises unless these arguments meet everything that the proof took for granted."""
        launch = host.Host(self._name, self.program.arrays, shapes, scalars)
        for require in self._requires:
            launch.require(require.fact, require.location)
        for load in self._broadcasts:
            launch.require_broadcast(load)
        if 0 in launch.grid:
            return
        for array, shape in zip(self.program.arrays, shapes, strict=True):
            if max(shape, default=0) > EXTENT_LIMIT:
                raise ArgumentError(
                    f"{self._name}: {array.name} has shape {shape}; the limit of an extent is {EXTENT_LIMIT}"
                )
        for check in self._at_launch:
            limit = launch.evaluate(check.limit)
            if (index := launch.stray_index(check.index, limit)) is not None:
                raise index_error(self._name, check, index, limit)

    def bounds_error(self, number: int, index: int) -> BoundsError:
        return index_error(self._name, self._in_kernel[number], index)

    def format_log(self, log: bytes) -> str:
        """The text of a log, given with its head."""
        claimed, _ = _LOG_HEAD.unpack_from(log)
        return format_records(log[_LOG_HEAD.size :][:claimed], self._prints)

    def _visit(self, body: ir.Body, facts: Facts, *, conditional: bool) -> None:
        for node in body:
            match node:
                case ir.CheckIndex():
                    self._place(node, facts, conditional)
                case ir.Load():
                    if node.like is not None and node.like != node.array:
                        self._broadcasts.append(node)
                    self._mask_tile(node, facts)
                case ir.Store():
                    self._mask_tile(node, facts)
                case ir.Gather():
                    self._mask_gather(node, facts)
                case ir.Print():
                    self._prints[node.number] = node
                case ir.For():
                    inside = facts.fork()
                    inside.enter_loop(node)
                    self._visit(node.body, inside, conditional=True)
                case ir.While():
                    self._visit(node.test + node.body, facts.fork(), conditional=True)
                case ir.If():
                    for branch, truth in ((node.if_true, True), (node.if_false, False)):
                        inside = facts.fork()
                        inside.assume(node.condition, truth)
                        self._visit(branch, inside, conditional=True)

    def _record(self, kind: Literal["index", "edge"], node: ir.Node, description: str, where: Where) -> None:
        self._checks.append(Check(kind, node.location.line if node.location else 0, description, where))

    def _place(self, check: ir.CheckIndex, facts: Facts, conditional: bool) -> None:
        index = facts.form(check.index)
        goals = index, facts.form(check.limit) - index - 1
        if all(facts.solver.proves(goal) for goal in goals):
            self._record("index", check, check.description, "proved")
            return
        facts.solver.assume(goals)  # nothing after a failed check runs
        if self._mode == "unsafe":
            return
        if not conditional and host.has_exact_range(check.index) and host.is_uniform(check.limit):
            self._at_launch.append(check)
            self._record("index", check, check.description, "launch")
        elif self._mode == "static":
            message = (
                f'{self._name}: checks="static", but {check.description} cannot be proved in range or '
                'checked at launch. Bound it with tl.require, tl.clip or an `if`, or use checks="auto".'
            )
            raise CompileError(located(check.location, message))
        else:
            self._in_kernel[check.number] = check
            self._record("index", check, check.description, "kernel")

    def _mask_tile(self, access: ir.Load | ir.Store, facts: Facts) -> None:
        bound = access.array if isinstance(access, ir.Store) else access.like or access.array
        shape = bound.tile_shape if isinstance(access, ir.Store) else access.shape
        axes = access.axes if isinstance(access, ir.Load) and access.like is None else range(bound.ndim)
        assert shape is not None
        masked = []
        for tile, axis, index in zip(shape, axes, access.index, strict=True):
            assert axis is not None
            # A tile in range has its first lane inside. With no facts, an output's last tile may be ragged.
            hopeless = bound.tile_shape is not None and not facts.solver.assumed
            inside = tile == 1 or (
                not hopeless
                and facts.solver.proves(facts.extent(bound, axis) - (facts.form(index) + 1) * tile)
            )
            masked.append(not inside)
            description = f"tiles of {access.array.name} end within {bound.name}.shape[{axis}]"
            self._record("edge", access, description, "proved" if inside else "kernel")
        self._masks[access] = tuple(masked)

    def _mask_gather(self, gather: ir.Gather, facts: Facts) -> None:
        masked = list(gather.masked)
        for axis in (axis for axis, flag in enumerate(gather.masked) if flag):
            index = facts.form(gather.indices[axis])
            inside = facts.solver.proves(index) and facts.solver.proves(
                facts.extent(gather.array, axis) - index - 1
            )
            masked[axis] = not inside
            description = f"gathered lanes lie within {gather.array.name}.shape[{axis}]"
            self._record("edge", gather, description, "proved" if inside else "kernel")
        self._masks[gather] = tuple(masked)
