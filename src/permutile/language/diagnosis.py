"""Runs a kernel's Python, and words what goes wrong there in the language's terms."""

import contextvars
import dis
import inspect
import itertools
import re
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import TypeVar

from permutile.errors import CompileError, PermutileError
from permutile.ir.nodes import Location
from permutile.ir.source import located
from permutile.language.author.arguments import Block, Input, InputPartition, Output, ScatteredOutput
from permutile.language.author.tile import Tile
from permutile.language.engine import RUNNING, Engine
from permutile.language.origins import is_users
from permutile.language.tracing.recorder import Recorder
from permutile.other_names import IN_KERNELS

_Outcome = TypeVar("_Outcome")

_RAISE = dis.opmap["RAISE_VARARGS"]
# For each of Python's usual complaints, a CompileError that its handlers still catch.
_MEMBERS = {"__module__": CompileError.__module__, "__reduce__": lambda self: (CompileError, self.args)}
_SLIPS: dict[type, type[Exception]] = {
    slip: type(CompileError.__name__, (CompileError, slip), _MEMBERS)
    for slip in (
        TypeError,
        AttributeError,
        NameError,
        UnboundLocalError,
        IndexError,
        ValueError,
        ZeroDivisionError,
    )
}
_ADVICE = {
    Tile: "Its functions are in tl, as in tl.sum(tile).",
    Input: "Only an array passed as pt.partition(...) or pt.scattered(...) is an output.",
    Output: "An output reaches only this block's own tile. To write anywhere, pass pt.scattered(array).",
    Block: "It has no memory. To store, pass an array as pt.partition(array, tile_shape).",
    ScatteredOutput: "No block may read it. To read its earlier contents, pass a copy as an input.",
    InputPartition: "A partition of an input is read-only.",
}


def run_on(engine: Engine, action: Callable[[], _Outcome]) -> _Outcome:
    """Calls the action with its operations going to this engine."""

    def run() -> _Outcome:
        RUNNING.set(engine)
        with _Diagnosis(engine):
            return action()

    # A context that is thrown away needs no undoing, which an interrupt could skip.
    return contextvars.copy_context().run(run)


class _Diagnosis:
    """Errors leave it with the user's frames only."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __enter__(self) -> None:
        self._engine.caller = sys._getframe(1)

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._engine.caller = None
        if not isinstance(error, Exception):
            return
        entries = []
        while traceback is not None:
            if _is_signal_handler(traceback.tb_frame):
                return  # a timeout, say, which is no fault of the kernel
            if is_users(traceback.tb_frame.f_globals):
                entries.append(traceback)
            traceback = traceback.tb_next
        if isinstance(error, PermutileError):
            error.__traceback__ = _chain(entries)
        elif entries and (problem := _misuse(error, entries[-1], self._engine)):
            location = Location(entries[-1].tb_frame.f_code.co_filename, entries[-1].tb_lineno)
            message = located(location, f"{self._engine.name}: {problem}")
            worded = _SLIPS.get(type(error), CompileError)(message)
            raise worded.with_traceback(_chain(entries[:1])) from None


def _is_signal_handler(frame: FrameType) -> bool:
    """Python passes a handler the signal's number, and then the frame that it interrupts."""
    arguments = inspect.getargvalues(frame)
    given = [arguments.locals.get(name) for name in arguments.args]
    if arguments.varargs and isinstance(rest := arguments.locals.get(arguments.varargs), tuple):
        given += rest
    return any(
        type(number) is int and isinstance(after, FrameType) for number, after in itertools.pairwise(given)
    )


def _chain(entries: list[TracebackType]) -> TracebackType | None:
    chain = None
    for entry in reversed(entries):
        chain = TracebackType(chain, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return chain


def _misuse(error: Exception, entry: TracebackType, engine: Engine) -> str | None:
    """What an exception says about the kernel; None for one that its author raised, or may expect."""
    if entry.tb_frame.f_code.co_code[entry.tb_lasti] == _RAISE:
        if isinstance(engine, Recorder) and engine.depth:
            return (
                f"{type(error).__name__} is raised under a run-time condition, but compiled code has no "
                "exceptions. State a precondition with tl.require."
            )
        return None
    match error:
        case NameError() if isinstance(engine, Recorder):
            name = re.search(r"'([^']+)'", str(error))
            if name and name[1] in engine.lost:
                return engine.lost[name[1]]
        case AttributeError() if isinstance(error.obj, tuple(_ADVICE)):
            owner = next(kind for kind in _ADVICE if isinstance(error.obj, kind))
            offered = ", ".join(name for name in dir(owner) if not name.startswith("_"))
            instead = IN_KERNELS.get(error.name or "") if owner is Tile else None
            advice = f"{instead}." if instead else _ADVICE[owner]
            return f"{owner.__name__} has no `{error.name}`; it offers {offered}. {advice}"
        case RecursionError():
            return "calls nest past the recursion limit, as both sides of an `if` are traced. Use a loop."
        case TypeError() if "ufunc" in str(error):
            return "NumPy's functions do not take tiles. Use the function of the same name in tl."
        case TypeError() if "Tensor, not Tile" in str(error):
            return "torch's functions do not take tiles. Use the function of the same name in tl."
        case TypeError() if re.search(r"\b(Input|Output|InputPartition)'", str(error)):
            return f"{error}. Read a tile from the array first, with load, load_like or gather."
    return f"{type(error).__name__}: {error}" if type(error) in _SLIPS else None
