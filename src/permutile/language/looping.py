"""Traces a run-time loop's body, again if need be, until its variables keep their types from turn to turn."""

from typing import Any

from permutile.ir import nodes as ir
from permutile.language import values
from permutile.language.engine import here, refusal
from permutile.language.jumps import RESULT
from permutile.language.merging import (
    UNBOUND,
    Mismatch,
    Provisional,
    Variables,
    combine,
    is_same,
    joint_type,
    placeholder,
)
from permutile.language.recorder import Recorder, Region
from permutile.language.tile import Tile

CONDITION = "<condition>"


class Loop:
    """Call `begin` and `end` around the body until `end` is satisfied, then `finish` with the statement.

    A `while` carries its condition like one more variable.
    """

    def __init__(self, recorder: Recorder, variables: Variables, condition: Tile | None = None) -> None:
        self._recorder, self._variables = recorder, variables
        self._before = variables.read() | {CONDITION: condition}
        self._reasons: dict[str, str] = {}
        self.location = here()
        self.carries: list[ir.Carry] = []

    def begin(self, counter: ir.Variable | None = None) -> None:
        self._initial: dict[ir.Value, tuple[Any, ir.Value]] = {}
        self._inside = {name: combine(value, value, self._carried) for name, value in self._before.items()}
        self.condition = self._inside[CONDITION]
        self._write(self._inside)
        self._surroundings = self._variables.surroundings()
        self.region = Region()
        self._recorder.open(self.region)
        for variable in (*self._initial, *([counter] if counter else [])):
            self._recorder.define(variable)

    def _carried(self, leaf: Any, _: Any) -> Tile:
        operand = values.as_operand(leaf)
        initial = values.held(operand)
        variable = ir.Variable(initial.shape, initial.dtype, location=self.location)
        self._initial[variable] = leaf, initial
        if type(operand) is int or isinstance(operand, Provisional):
            return Provisional(variable, operand)
        return Tile(variable, values.type_of(operand).weak)

    def _write(self, state: dict[str, Any]) -> None:
        self._variables.write({name: value for name, value in state.items() if name != CONDITION})
        self._recorder.lost |= self._reasons

    def end(self, condition: Any = None) -> bool:
        """Whether this trace of the body serves for every turn."""
        after = self._variables.read() | {CONDITION: condition}
        self.carries, self._outcome = [], {}
        unsettled: dict[str, Any] = {}
        for name, inside in self._inside.items():
            if inside is UNBOUND:
                self._outcome[name] = UNBOUND
                self._reasons.setdefault(name, self._unassigned(name))
                if name == RESULT and after[name] is not UNBOUND:
                    unsettled[name] = after[name]
                continue
            try:
                self._widened = False
                self._outcome[name] = combine(inside, after[name], self._close_carry)
                if self._widened:
                    unsettled[name] = after[name]
            except Mismatch as mismatch:
                if name == RESULT:
                    raise refusal(
                        "a function must return one type, and this loop returns both {} and {}.".format(
                            *mismatch.args
                        )
                    ) from None
                unsettled[name], self._reasons[name] = UNBOUND, self._changed(name, mismatch)
        self._recorder.close(self.region)
        self._surroundings.require_unchanged()
        for name, last in unsettled.items():
            if last is UNBOUND:  # harmless, unless the body reads the variable before it assigns it
                self._before[name] = UNBOUND
            elif self._before[name] is UNBOUND:
                self._before[name] = placeholder(last)
            else:
                self._before[name] = combine(self._before[name], last, _widen)
        return not unsettled

    def _close_carry(self, inside: Tile, last: Any) -> Any:
        """What the variable is after the loop."""
        variable = inside._value
        assert isinstance(variable, ir.Variable)
        leaf, initial = self._initial[variable]
        if joint_type(inside, last) != values.type_of(inside) or getattr(inside, "_narrowed", False):
            self._widened = True
            return inside
        following = values.convert(values.as_operand(last), inside.dtype)
        self._recorder.require_visible(following)
        self.carries.append(ir.Carry(variable, initial, following))
        return leaf if is_same(last, inside) or is_same(last, leaf) else inside

    def finish(self, statement: ir.For | ir.While) -> None:
        statement.location = self.location
        self._recorder.require_visible(*[carry.initial for carry in self.carries])
        self._recorder.append(statement)
        for carry in self.carries:
            self._recorder.define(carry.variable)
        self._write(self._outcome)

    def _place(self) -> str:
        return f"the run-time loop on line {self.location.line}" if self.location else "a run-time loop"

    def _unassigned(self, name: str) -> str:
        return f"`{name}` has no value before {self._place()}, which may run no turn. Give it one beforehand."

    def _changed(self, name: str, mismatch: Mismatch) -> str:
        before, after = mismatch.args
        return (
            f"`{name}` is {before} before {self._place()}, and {after} after a turn. A carried variable "
            "keeps its shape and dtype: start it with tl.zeros(shape, dtype), or convert it with .astype."
        )


def _widen(initial: Any, last: Any) -> Any:
    dtype, weak = joint_type(initial, last)
    return Tile(values.convert(values.as_operand(initial), dtype), weak)
