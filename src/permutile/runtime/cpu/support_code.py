"""Emits the native code that shares a launch among threads, so that no worker ever needs the GIL.

The caller opens the team's gate and calls some workers. All then claim chunks of items from one counter. The
caller never waits for a worker to wake: having found no items left, it closes the gate and waits only for
those that are inside. So when it returns, nothing of its launch is running or will run.
"""

from ctypes import Structure

from permutile.codegen.builder import Builder, Module
from permutile.codegen.values import I1, I32, I64, PTR, Operand, Type, Val
from permutile.runtime.cpu.support import NUMPY_DATA_OFFSET, Pair, Team, Worker
from permutile.targets import Target

# Turns of a pause before a thread sleeps, some 0.3 ms: about what waking it costs in a virtual machine.
SPINS = 12000
# A chunk is this fraction of a thread's share of what is left. Early chunks are then long, for the sake of
# prefetching, and late ones short, so that all threads finish together.
CHUNKS_PER_SHARE = 2

_IDLE, _CALLED, _ASLEEP = 0, 1, 2  # a worker's state
_OPEN, _AWAITED, _ONE_INSIDE = 1, 2, 4  # the gate holds two flags and a count


class _Fields:
    """The 8-byte fields of a structure that threads share."""

    def __init__(self, layout: type[Structure], base: Val) -> None:
        self.b, self.layout, self.base = base.b, layout, base

    def address(self, name: str) -> Val:
        return self.base + int(getattr(self.layout, name).offset)

    def get(self, name: str, type_: Type = I64) -> Val:
        return self.b.emit(type_, f"load atomic {type_}, {self.address(name)} seq_cst, align 8")

    def set(self, name: str, value: Operand) -> None:
        value = value if isinstance(value, Val) else self.b.constant(I64, value)
        self.b.do(f"store atomic {value}, {self.address(name)} release, align 8")

    def update(self, name: str, operation: str, number: int) -> Val:
        """Returns the old value."""
        return self.b.emit(I64, f"atomicrmw {operation} {self.address(name)}, i64 {number} seq_cst")

    def replace(self, name: str, old: Val, new: Val) -> Val:
        """Whether the field still held `old`, and so now holds `new`."""
        outcome = self.b.emit(I64, f"cmpxchg {self.address(name)}, {old}, {new} seq_cst seq_cst")
        return self.b.emit(I1, f"extractvalue {{i64, i1}} {outcome.text}, 1")


def _run_items(entry: Val, *arguments: Val) -> Val:
    return entry.b.emit(I32, f"call i32 {entry.text}({', '.join(map(str, arguments))})")


def _sleep_on(lock: Val) -> None:
    lock.b.call("PyThread_acquire_lock", I32, lock, lock.b.i32(1))


def _wake(lock: Val) -> None:
    lock.b.call_void("PyThread_release_lock", lock)


def _spin_until(fields: _Fields, name: str, value: int, label: str) -> None:
    """Goes to `label` if the field soon holds the value."""
    b = fields.b
    with b.loop(0, SPINS):
        b.leave_if(fields.get(name).eq(value), label)
        if "neon" in b.target.abilities:
            b.call_void("llvm.aarch64.isb", b.i32(15))
        else:
            b.call_void("llvm.x86.sse2.pause")


def _work(team: _Fields, scratch: Val) -> None:
    b = team.b
    entry, words = team.get("entry", PTR), team.get("words", PTR)
    stop, least, shares = team.get("stop"), team.get("least"), team.get("threads") * CHUNKS_PER_SHARE
    with b.repeat() as done:
        first = team.get("next")
        b.leave_if(first >= stop, done)
        last = first + b.minimum(b.maximum((stop - first) // shares, least), stop - first)
        with b.when(team.replace("next", first, last)):  # noqa: SIM117
            with b.when(_run_items(entry, words, scratch, first, last).ne(0)):
                team.set("failed", 1)
                team.set("next", stop)


def _serve(b: Builder) -> None:
    """A worker's whole life."""
    worker = _Fields(Worker, b.arguments[0])
    team = _Fields(Team, worker.get("team", PTR))
    with b.repeat():
        called = b.name("called")
        _spin_until(worker, "state", _CALLED, called)
        with b.when(worker.replace("state", b.i64(_IDLE), b.i64(_ASLEEP))):
            _sleep_on(worker.get("bell", PTR))
        b.jump(called)
        b.label(called)
        worker.update("state", "xchg", _IDLE)
        with b.repeat() as done:
            gate = team.get("gate")
            b.leave_if((gate & _OPEN).eq(0), done)
            with b.when(team.replace("gate", gate, gate + _ONE_INSIDE)):
                _work(team, worker.get("scratch", PTR))
                with b.when(team.update("gate", "sub", _ONE_INSIDE).eq(_ONE_INSIDE | _AWAITED)):
                    _wake(team.get("bell", PTR))
                b.leave_if(b.constant(I1, 1), done)
    b.ret()


def _share(b: Builder) -> None:
    """As a kernel's entry, but with help. While another thread has the team, the caller works alone."""
    team = _Fields(Team, b.arguments[0])
    entry, words, scratch, first, stop, least, threads = b.arguments[1:]
    with b.when(team.update("taken", "xchg", 1).ne(0)):
        b.ret(_run_items(entry, words, scratch, first, stop))
        b.label(b.name("unreachable"))
    job = {"entry": entry, "words": words, "next": first, "stop": stop, "least": least, "threads": threads}
    for name, value in job.items():
        team.set(name, value)
    team.set("failed", 0)
    team.set("gate", _OPEN)
    with b.loop(0, threads - 1) as number:
        worker = _Fields(Worker, b.load(PTR, team.address("workers") + number * 8, 8))
        with b.when(worker.update("state", "xchg", _CALLED).eq(_ASLEEP)):
            _wake(worker.get("bell", PTR))
    _work(team, scratch)
    team.update("gate", "and", ~_OPEN)
    empty = b.name("empty")
    _spin_until(team, "gate", 0, empty)
    with b.when(team.update("gate", "or", _AWAITED).ne(0)):
        _sleep_on(team.get("bell", PTR))
    b.jump(empty)
    b.label(empty)
    failed = team.get("failed")
    team.set("taken", 0)
    b.ret(failed.to(I32))


def _between(b: Builder) -> None:
    """Runs a whole launch whose two pointers are those of two NumPy array objects."""
    pair = _Fields(Pair, b.arguments[0])
    scratch, *arrays = b.arguments[1:]
    count = pair.get("count")
    words = b.emit(PTR, f"alloca i64, {count + len(arrays)}")
    for position, array in enumerate(arrays):
        b.store(b.load(I64, array + NUMPY_DATA_OFFSET, 8), words + 8 * position, 8)
    last_words = pair.get("last_words", PTR)
    with b.loop(0, count) as number:
        b.store(b.load(I64, last_words + number * 8), words + (number + len(arrays)) * 8, 8)
    _run_items(pair.get("entry", PTR), words, scratch, b.i64(0), pair.get("items"))
    b.ret()


def generate(target: Target) -> str:
    module = Module(target)
    _serve(module.function("serve", [PTR]))
    _share(module.function("share", [PTR, PTR, PTR, PTR, I64, I64, I64, I64], I32))
    _between(module.function("between", [PTR] * 4))
    return str(module)
