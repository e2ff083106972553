"""An AArch64 process that calls any function it is told to, on a copy of some of our memory."""

import bisect
import itertools
import math
import mmap
import os
import shutil
import struct
import subprocess
import tempfile
import weakref
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from support.memory import bytes_at
from support.qemu.elf import executable, link
from support.qemu.server import server_image

QEMU = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
PAGE = mmap.PAGESIZE

_BASE = 0x400000
_CODE_BYTES = 64 * 2**20  # within reach of a branch, so that kernels can call memcpy
_MAILBOX = _BASE + _CODE_BYTES - 2**16
_MUNMAP, _MMAP, _PREAD = 215, 222, 67
_READ_WRITE, _PRIVATE_ANONYMOUS, _SHARED_FIXED = 3, 0x22, 0x11


class GuestCrashed(AssertionError):
    """The code faulted, on an unmapped page or an illegal instruction."""


class Guest:
    def __init__(self, target):
        image, self._symbols = server_image(target, _BASE)
        self._free = _BASE + len(image)
        folder = Path(tempfile.mkdtemp())
        program = folder / "guest"
        program.write_bytes(executable(image, _BASE, self._symbols["serve"], _CODE_BYTES))
        program.chmod(0o700)
        self._file, self._post = files = [os.memfd_create(name) for name in ("memory", "post")]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process = subprocess.Popen([QEMU, program], **pipes, bufsize=0, pass_fds=files, cwd=folder)
        weakref.finalize(self, _stop, self._process, files, folder)

    @property
    def alive(self):
        return self._process.poll() is None

    def call(self, function, *arguments):
        self._process.stdin.write(struct.pack("<8q", function, *arguments, *[0] * (7 - len(arguments))))
        answer = self._process.stdout.read(8)
        if not answer:
            self._process.wait()
            raise GuestCrashed(self._process.stderr.read().decode())
        return struct.unpack("<q", answer)[0]

    def _system_call(self, number, *arguments):
        result = self.call(self._symbols["system_call"], *arguments, *[0] * (6 - len(arguments)), number)
        assert result >= 0, os.strerror(-result)
        return result

    def load(self, code):
        """Links an object file, on pages that have never run, and returns its symbols."""
        base = self._free + -self._free % PAGE
        image, symbols = link(code, base, self._symbols)
        self._free = base + len(image)
        assert self._free <= _MAILBOX
        self.put(image, base)
        return symbols

    def put(self, data, address=_MAILBOX):
        """Returns the address. Without one, the data lasts until the next `put`."""
        os.pwrite(self._post, data, 0)
        self._system_call(_PREAD, self._post, address, len(data), 0)
        return address

    @contextmanager
    def mirror(self, spans):
        """Lends the guest the pages of our (low, high) spans, with an unmapped page around each run of them.

        Yields a function from our addresses to the guest's. Every byte that it changes comes back.
        """
        runs = _page_runs(spans)
        offsets = list(itertools.accumulate((high - low for low, high in runs), initial=0))
        os.ftruncate(self._file, offsets[-1])
        shared = np.frombuffer(mmap.mmap(self._file, offsets[-1]), np.uint8)
        before = np.concatenate([bytes_at(*run) for run in runs])
        shared[...] = before
        rooms = []
        for (low, high), offset in zip(runs, offsets, strict=False):
            rooms.append(self._system_call(_MMAP, 0, high - low + 2 * PAGE, 0, _PRIVATE_ANONYMOUS, -1, 0))
            self._system_call(
                _MMAP, rooms[-1] + PAGE, high - low, _READ_WRITE, _SHARED_FIXED, self._file, offset
            )

        def translate(address):
            number = bisect.bisect(runs, (address, math.inf)) - 1
            return rooms[number] + PAGE + address - runs[number][0]

        yield translate
        for (low, high), offset, room in zip(runs, offsets, rooms, strict=False):
            part = slice(offset, offset + high - low)
            np.copyto(bytes_at(low, high), shared[part], where=shared[part] != before[part])
            self._system_call(_MUNMAP, room, high - low + 2 * PAGE)


def _page_runs(spans):
    runs = []
    for low, high in sorted((low - low % PAGE, high + -high % PAGE) for low, high in spans):
        if runs and low < runs[-1][1]:
            runs[-1] = runs[-1][0], max(high, runs[-1][1])
        else:
            runs.append((low, high))
    return runs


def _stop(process, files, folder):
    process.kill()
    process.communicate()
    for file in files:
        os.close(file)
    shutil.rmtree(folder)
