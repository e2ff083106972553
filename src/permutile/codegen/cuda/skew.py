"""Copies rows that start anywhere between an array and shared memory, as aligned 16-byte vectors.

Narrow elements need this: one at a time, they are too many instructions and too few bytes in flight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from permutile.codegen.cuda.intrinsics import Intrinsics
from permutile.codegen.cuda.threads import BANK_BYTES, VECTOR_BYTES, plan_slots
from permutile.codegen.emitter import Emitter, alignment
from permutile.codegen.microtile import room
from permutile.codegen.values import I32, I64, U32, Type, Val
from permutile.ir.nodes import Array
from permutile.lower import stages as s
from permutile.lower.layouts import SKEWED_ITEMSIZE, contiguous_axes
from permutile.view import Shape

MIN_ROW_BYTES = 48  # a shorter row is mostly ends
_WORDS = VECTOR_BYTES // BANK_BYTES
_VECTOR = U32.times(_WORDS)


def is_skewed(access: s.Access, box: Shape) -> bool:
    if not isinstance(access.memory, Array) or access.itemsize > SKEWED_ITEMSIZE:
        return False
    if any(alignment(access, 0, x.scale if not x.word else 0) < access.itemsize for x in access.strides):
        return False
    run, elements = contiguous_axes(access, box)
    pitches = [
        stride.scale for axis, stride in enumerate(access.strides) if axis not in run and not stride.word
    ]
    return (
        elements * access.itemsize >= MIN_ROW_BYTES
        and any(alignment(access, 0, step) < BANK_BYTES for step in (*pitches, elements * access.itemsize))
        and all(limit.weights[run[-1]] in (0, sum(map(abs, limit.weights)) == 1) for limit in access.limits)
    )


class _Slot(NamedTuple):
    """One turn of one thread."""

    number: Val  # along the row
    array: Val  # where the row starts
    shared: Val
    nbytes: Val  # of the row that are inside the limits


class RowCopy:
    """A stage that only copies, and whose rows are one axis."""

    def __init__(self, emitter: Emitter, gpu: Intrinsics, stage: s.Stage) -> None:
        self.emitter, self.gpu, self.b, self.box = emitter, gpu, gpu.b, stage.box
        sink, source = stage.accesses
        self.loading = isinstance(sink.memory, s.Buffer)
        self.array, self.shared = (source, sink) if self.loading else (sink, source)
        self.along, self.element = self.array.order[0], Type("uint", 8 * sink.itemsize)
        self.row_bytes = self.box[self.along] * sink.itemsize

    def emit(self) -> None:
        if self.loading:
            self._fill()
        else:
            self._drain_vectors()
            self._drain_ends()

    @contextmanager
    def _slots(self, count: int, turns: int) -> Iterator[list[_Slot]]:
        b, emitter, along, thread = self.b, self.emitter, self.along, self.gpu.thread_index()
        box = tuple(count if axis == along else extent for axis, extent in enumerate(self.box))
        plan = plan_slots(box, self.array.order, self.gpu.threads, turns)
        points, slots = plan.points(), []
        with b.when(thread < plan.used), plan.loops(b, plan.origin(thread), plan.order) as origin:
            for turn in range(len(points)):
                point = [start + step for start, step in zip(origin, points[turn], strict=True)]
                inside = [
                    point[axis] < extent for axis, extent in enumerate(box) if extent % plan.stride(axis)
                ]
                number, point[along], nbytes = point[along], b.i32(0), b.i32(self.row_bytes)
                for limit in self.array.limits:
                    left = room(emitter, limit, point)
                    if limit.weights[along]:
                        nbytes = b.minimum(nbytes, b.minimum(left, self.box[along]) * self.array.itemsize)
                    else:
                        inside.append(left > 0)
                array, shared = (
                    emitter.base(access)
                    + sum(
                        x.to(type_) * emitter.stride(stride, type_)
                        for x, stride in zip(point, access.strides, strict=True)
                    )
                    for access, type_ in ((self.array, emitter.offset), (self.shared, I32))
                )
                slots.append(_Slot(number, array, shared, b.select(b.every(inside), nbytes, 0)))
            yield slots

    def _fill(self) -> None:
        """Each vector of shared memory is cut from the two aligned ones around it."""
        b, emitter, memory = self.b, self.emitter, self.array.memory
        assert isinstance(memory, Array)
        low, high = (
            emitter.memory(memory).to(I64) + emitter.layout_word("span", memory.number, end) for end in (0, 1)
        )
        with self._slots(-(-self.row_bytes // VECTOR_BYTES), 4) as slots:
            pending = []
            for slot in slots:
                start = slot.number * VECTOR_BYTES
                skew = slot.array.to(I64).to(I32) & (VECTOR_BYTES - 1)
                aligned = slot.array + (start - skew)
                # Reading beside the row is harmless, but not beside the array.
                safe = (aligned.to(I64) >= low) & (aligned.to(I64) <= high - 2 * VECTOR_BYTES)
                wanted = start < slot.nbytes
                masks = wanted & safe, wanted & safe & (start + VECTOR_BYTES - skew < slot.nbytes)
                pair = [
                    emitter.load(memory, _VECTOR, aligned + k * VECTOR_BYTES, VECTOR_BYTES, mask)
                    for k, mask in enumerate(masks)
                ]
                pending.append((slot, start, skew, pair, wanted, safe))
            for slot, start, skew, pair, wanted, safe in pending:
                words = [b.lane(vector, k) for vector in pair for k in range(_WORDS)]
                for distance in (2, 1):
                    further = (skew & distance * BANK_BYTES).ne(0)
                    words = [b.select(further, y, x) for x, y in zip(words, words[distance:], strict=False)]
                with b.when(wanted & safe):
                    for k, word in enumerate(_shifted(words, skew)):
                        self.gpu.store(word, slot.shared + start + k * BANK_BYTES, BANK_BYTES)
                stop = b.minimum(start + VECTOR_BYTES, slot.nbytes)
                with b.when(wanted & ~safe), b.loop(start, stop, self.array.itemsize) as at:
                    self._copy_element(slot.array + at, slot.shared + at)

    def _copy_element(self, source: Val, target: Val) -> None:
        align = alignment(self.array, 0, self.array.itemsize)
        self.gpu.store(self.gpu.load(self.element, source, align), target, align)

    def _head(self, slot: _Slot) -> Val:
        """The bytes of a row before its first aligned vector."""
        return -slot.array.to(I64).to(I32) & (VECTOR_BYTES - 1)

    def _drain_vectors(self) -> None:
        b = self.b
        with self._slots(self.row_bytes // VECTOR_BYTES, 4) as slots:
            for slot in slots:
                start = self._head(slot) + slot.number * VECTOR_BYTES
                with b.when(start + VECTOR_BYTES <= slot.nbytes):
                    first = slot.shared + (start & -BANK_BYTES)
                    words = [
                        self.gpu.load(U32, first + k * BANK_BYTES, BANK_BYTES) for k in range(_WORDS + 1)
                    ]
                    self.gpu.store(b.join(_shifted(words, start)), slot.array + start, VECTOR_BYTES)

    def _drain_ends(self) -> None:
        """What the vectors leave of a row, an element a thread, so that each end is one transaction."""
        b, size = self.b, self.array.itemsize
        with self._slots(2 * VECTOR_BYTES // size, 8) as slots:
            for slot in slots:
                head, byte = self._head(slot), slot.number * size
                tail = head + (b.maximum(slot.nbytes - head, 0) & -VECTOR_BYTES)
                in_tail = byte >= VECTOR_BYTES
                at = b.select(in_tail, tail + byte - VECTOR_BYTES, byte)
                with b.when((at < slot.nbytes) & (in_tail | (at < head))):
                    self._copy_element(slot.shared + at, slot.array + at)


def _shifted(words: list[Val], skew: Val) -> list[Val]:
    """The words that start `skew % 4` bytes into these."""
    bits = (skew << 3).to(U32)
    return [
        skew.b.intrinsic("llvm.fshr.i32", U32, y, x, bits) for x, y in zip(words, words[1:], strict=False)
    ]
