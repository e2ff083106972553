"""Launches compiled code on the CPU: alone or with workers, at once or in rounds."""

import ctypes
import mmap
import time
from ctypes import CFUNCTYPE, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

from permutile.errors import CompileError
from permutile.lower.launch import ENTRY, Schedule
from permutile.runtime import llvm, log
from permutile.runtime.counters import counters
from permutile.runtime.cpu import effort
from permutile.runtime.cpu.support import SCRATCH_BYTES, Pair, support
from permutile.runtime.executable import BetweenNumpy, Executable, Runner, Work
from permutile.runtime.threads import get_num_threads

# The effort that earns a thread. With less, moving the data to another core costs more than that core saves.
THREAD_EFFORT = 512 << 10
# The smallest chunk: every call of a kernel starts with a cold pipeline.
CHUNK_EFFORT = 128 << 10
# Python handles Ctrl-C only between native calls, so a long launch is cut into rounds of about this long,
ROUND_SECONDS = 0.2
# of which the first is sized by this much effort for each thread.
ROUND_EFFORT = 2 << 30
# A short round says little about a long one, so the next is at most this many times larger.
ROUND_GROWTH = 16

_Entry = CFUNCTYPE(c_int32, c_char_p, c_void_p, c_int64, c_int64)


class _Scratch:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, SCRATCH_BYTES, flags=mmap.MAP_PRIVATE)
        self.address = c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self._memory)))


# Callers borrow from here. Unlike thread-local storage, it also serves threads that Python did not start.
_spare_scratch: list[_Scratch] = []


def _borrow_scratch() -> _Scratch:
    try:
        return _spare_scratch.pop()
    except IndexError:
        return _Scratch()


class CpuExecutable(Executable):
    def __init__(self, code: bytes, schedule: Schedule) -> None:
        if schedule.scratch_bytes > SCRATCH_BYTES:
            raise CompileError(
                f"this kernel needs {schedule.scratch_bytes} bytes of scratch memory for each thread, and "
                f"the limit is {SCRATCH_BYTES}. Use a smaller tile"
            )
        super().__init__(schedule)
        self._library = llvm.Library(code, [ENTRY])
        self.address = self._library[ENTRY]
        self.entry = _Entry(self.address)

    def bind(self, work: Work) -> Runner:
        job = _Job(self, work)
        return job.run_and_report if work.can_fault or work.prints else job.run

    def bind_numpy(self, work: Work) -> BetweenNumpy | None:
        if work.can_fault or work.prints or not _Job(self, work).is_small:
            return None
        words = work.last_words()
        pair = Pair(self.address, self.items(work), len(words) // 8, words)
        pair.executable = self  # keeps the code loaded
        between, reference, spare = support().between, ctypes.byref(pair), _spare_scratch

        def run(out: Any, x: Any) -> None:
            try:  # _borrow_scratch, without the cost of a call
                scratch = spare.pop()
            except IndexError:
                scratch = _Scratch()
            counters.launches += 1
            between(reference, scratch.address, out, x)
            spare.append(scratch)

        return run


class _Job:
    """An executable, and how to divide the items of one launch."""

    def __init__(self, executable: CpuExecutable, work: Work) -> None:
        self._executable, self._work, self._prints = executable, work, work.prints
        self._last_words = work.last_words()
        self._items = items = executable.items(work)
        total = effort.estimate(work.proof.program, work.views)
        if total is None:
            self._useful_threads, self._least, self._round = items, 1, 1
        else:
            per_item = max(total / items, 1)
            self._useful_threads = max(1, min(items, int(total / THREAD_EFFORT)))
            self._least = max(1, int(CHUNK_EFFORT / per_item))
            self._round = max(1, int(ROUND_EFFORT / per_item))  # items for each thread
        self.is_small = self._useful_threads == 1

    def run(self, words: bytes, stream: int) -> None:
        self._execute(words + self._last_words)

    def run_and_report(self, words: bytes, stream: int) -> None:
        work, room = self._work, (c_int64 * 3)()
        fault_address = ctypes.addressof(room) + -ctypes.addressof(room) % 16
        if self._prints:
            records = log.empty()
            failed = self._execute(words + work.last_words(fault_address, 0, records.ctypes.data))
            log.show(work.proof, records)
        else:
            failed = self._execute(words + work.last_words(fault_address))
        if failed:
            raise work.proof.bounds_error(*(c_int64 * 2).from_address(fault_address))

    def _execute(self, words: bytes) -> bool:
        """Returns whether an index check failed."""
        scratch = _borrow_scratch()
        if self.is_small:
            failed = bool(self._executable.entry(words, scratch.address, 0, self._items))
        else:
            failed = self._execute_in_rounds(words, scratch.address)
        _spare_scratch.append(scratch)
        return failed

    def _execute_in_rounds(self, words: bytes, scratch: c_void_p) -> bool:
        executable, first = self._executable, 0
        threads = min(get_num_threads(), self._useful_threads)
        while first < self._items:
            stop, start = min(first + self._round * threads, self._items), time.perf_counter()
            if threads == 1:
                failed = executable.entry(words, scratch, first, stop)
            else:
                failed = support().share(
                    executable.address, words, scratch, first, stop, self._least, threads
                )
            if failed:
                return True
            rate = (stop - first) / threads / max(time.perf_counter() - start, 1e-9)
            self._round = max(1, min(int(rate * ROUND_SECONDS), self._round * ROUND_GROWTH))
            first = stop
        return False
