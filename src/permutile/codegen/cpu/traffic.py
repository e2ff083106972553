"""Keeps memory busy while a block is computed: prefetches the next block's rows and streams out the last one's.

Both are queues of rows in scratch, which the stage's loops advance a few cache lines at a time. Row order is
what DRAM and the hardware prefetchers want; the micro-tiles' own order would be up to twice as slow.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from permutile.codegen.builder import Builder
from permutile.codegen.cpu import memory
from permutile.codegen.values import I64, PTR, U8, U64, Val

LINE = 64
_LINE_TYPE = U64.times(LINE // 8)

# A queue is these words, then its rows.
_NEXT, _END, _AT, _STOP, _SHIFT = range(0, 40, 8)
HEADER = LINE

# A row to prefetch is its first and its end address.
FETCH_ROW = 16
# A row to drain adds its address in scratch, and the end of the row that last had its slot.
_FIRST, _LAST, _SOURCE, _HELD_END = range(0, 32, 8)
# That row's last bytes follow: its final, partial line is held back for the row that continues it.
_HELD = 32
DRAIN_ROW = _HELD + LINE


def _get(address: Val) -> Val:
    return address.b.load(I64, address, 8)


def _put(address: Val, value: Val) -> None:
    address.b.store(value.to(I64), address, 8)


def prefetch(b: Builder, address: Val) -> None:
    """Into L2: a block is far larger than L1."""
    b.call_void("llvm.prefetch.p0", address.to(PTR), b.i32(0), b.i32(2), b.i32(1))


class Queue:
    def __init__(self, address: Val, row_bytes: int) -> None:
        self.b, self.address, self.row_bytes = address.b, address, row_bytes

    def clear(self) -> None:
        for field in (_NEXT, _END, _AT, _STOP):
            _put(self.address + field, self.b.i64(0))

    @contextmanager
    def refill(self) -> Iterator["Queue"]:
        self.clear()
        self._end = self.b.variable(self.address + HEADER)
        yield self
        _put(self.address + _NEXT, self.address + HEADER)
        _put(self.address + _END, self._end.get())

    def _append(self, first: Val, nbytes: Val) -> Val:
        row = self._end.get()
        _put(row + _FIRST, first)
        _put(row + _LAST, first + nbytes)
        self._end.set(row + self.row_bytes)
        return row

    def _function(self, name: str) -> Builder | None:
        """Starts `name(queue, bytes)`, unless the module has it."""
        module = self.b.module
        return (
            None
            if name in module.functions
            else module.function(name, [PTR, I64], prefix="internal", attributes="noinline")
        )


@contextmanager
def _lines(b: Builder, row_bytes: int, begin_row: "object") -> Iterator[Val]:
    """Yields the address of each line that the function's budget covers."""
    queue, budget = b.arguments[0], b.variable(b.arguments[1])
    at, stop = b.variable(_get(queue + _AT)), b.variable(_get(queue + _STOP))
    with b.repeat() as done:
        with b.when(at.get() >= stop.get()):
            row = _get(queue + _NEXT)
            b.leave_if(row.eq(_get(queue + _END)), done)
            _put(queue + _NEXT, row + row_bytes)
            first, last = begin_row(row.to(PTR))  # type: ignore[operator]
            at.set(first)
            stop.set(last)
        start = at.get()
        count = b.minimum(stop.get() - start, budget.get())
        with b.loop(start, start + count, LINE) as line:
            yield line
        at.set(start + count)
        budget.set(budget.get() - count)
        b.leave_if(budget.get() <= 0, done)
    _put(queue + _AT, at.get())
    _put(queue + _STOP, stop.get())
    b.ret()


class Fetch(Queue):
    def __init__(self, address: Val) -> None:
        super().__init__(address, FETCH_ROW)

    def add(self, first: Val, nbytes: Val) -> None:
        self._append(first, nbytes)

    def advance(self, nbytes: int) -> None:
        if b := self._function("fetch"):
            with _lines(
                b, FETCH_ROW, lambda row: (_get(row + _FIRST) & -LINE, _get(row + _LAST) + (LINE - 1) & -LINE)
            ) as line:
                prefetch(b, line)
        self.b.call_void("fetch", self.address, self.b.i64(nbytes))


class Drain(Queue):
    """Rows in scratch need a spare line before them."""

    def __init__(self, address: Val, rows: int) -> None:
        super().__init__(address, DRAIN_ROW)
        self.rows = rows

    def start(self) -> None:
        self.clear()
        with self.b.loop(0, self.rows * DRAIN_ROW, DRAIN_ROW) as row:
            _put(self.address + HEADER + row + _HELD_END, self.b.i64(0))

    def add(self, first: Val, nbytes: Val, source: Val) -> None:
        b, row = self.b, self._append(first, nbytes)
        _put(row + _SOURCE, source)
        held_end = _get(row + _HELD_END)
        with b.when(held_end.ne(first.to(I64))):  # two partial lines will need their old contents
            for edge in (held_end, first.to(I64)):
                with b.when((edge & (LINE - 1)).ne(0)):
                    prefetch(b, edge)

    def advance(self, nbytes: int = 1 << 62) -> None:
        if b := self._function("drain"):
            with _lines(b, DRAIN_ROW, _begin_drain) as line:
                value = b.load(_LINE_TYPE, (line + _get(b.arguments[0] + _SHIFT)).to(PTR))
                b.store(value, line.to(PTR), LINE, streaming=True)
        self.b.call_void("drain", self.address, self.b.i64(nbytes))

    def finish(self) -> None:
        self.advance()
        with self.b.loop(0, self.rows * DRAIN_ROW, DRAIN_ROW) as row:
            _release(self.address + HEADER + row)


def _begin_drain(row: Val) -> tuple[Val, Val]:
    """Deals with the row's partial lines, and returns the whole ones."""
    b = row.b
    first, last, source = _get(row + _FIRST), _get(row + _LAST), _get(row + _SOURCE)
    shift = source - first
    _put(b.arguments[0] + _SHIFT, shift)
    start = b.variable(first & -LINE)

    def continued() -> None:
        b.store(b.load(_LINE_TYPE, row + _HELD), (source - LINE).to(PTR))

    def fresh() -> None:
        _release(row)
        start.set(first + (LINE - 1) & -LINE)
        _store_part(first, b.minimum(start.get(), last), shift)

    b.either(_get(row + _HELD_END).eq(first), continued, fresh)
    owns_last_line = start.get() <= last
    b.store(b.load(_LINE_TYPE, (last + shift - LINE).to(PTR)), row + _HELD)
    _put(row + _HELD_END, b.select(owns_last_line, last, 0))
    return start.get(), b.maximum(last & -LINE, start.get())


def _release(row: Val) -> None:
    end = _get(row + _HELD_END)
    _store_part(end & -LINE, end, (row + _HELD + LINE).to(I64) - end)


def _store_part(first: Val, last: Val, shift: Val) -> None:
    """Writes bytes within one line, from `shift` bytes away."""
    b = first.b
    with b.when(first < last):
        if "avx512" in b.target.abilities:
            # On the line's boundary: a masked store that reaches into a line just streamed is very slow.
            line = first & -LINE
            lanes = b.vector(U8, range(LINE))
            mask = (lanes >= (first - line).to(U8)) & (lanes < (last - line).to(U8))
            memory.store(b, memory.load(b, U8.times(LINE), (line + shift).to(PTR), mask), line.to(PTR), mask)
            return

        def copy(width: int) -> None:
            with b.loop(first, last, width) as start:
                at = b.minimum(start, last - width)
                b.store(b.load(U8.times(width), (at + shift).to(PTR)), at.to(PTR))

        b.either(last - first >= 8, lambda: copy(8), lambda: copy(1))
