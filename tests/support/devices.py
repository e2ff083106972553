"""The places where a test's kernels can run. Each takes NumPy arrays there and back."""

import contextlib
import functools

import numpy as np

import permutile as pt
from permutile.runtime.backends import replace_backend
from support.memory import aligned_like, bytes_at, view_of, window

NAMES = ("cpu", "emulated", "cuda", "aarch64")


class Host:
    """NumPy arrays, under the CPU's own backend or one that stands in for it."""

    string = "cpu"

    def __init__(self, name, backend=None):
        self.name, self.backend = name, backend

    def __repr__(self):
        return self.name

    def active(self):
        return replace_backend("cpu", self.backend) if self.backend else contextlib.nullcontext()

    def put(self, array):
        """A copy with the same strides and alignment, and the same bytes in its gaps."""
        view = view_of(array)
        low, high = view.span()
        memory = aligned_like(low, high - low)
        memory[...] = bytes_at(low, high)
        memory.flags.writeable = array.flags.writeable
        return window(memory, 0, view)

    def lend(self, array):
        """As `put`, but where the device can reach the array's own memory it uses that."""
        return array

    def window(self, memory, start, like):
        """An array laid out as the view `like`, from byte `start` of a byte array on this device."""
        return window(memory, start, like)

    def get(self, array):
        assert isinstance(array, np.ndarray), type(array)
        return array


class Gpu:
    """DeviceArrays. Each that `put` makes ends where its allocation does, for compute-sanitizer to guard."""

    name = string = "cuda"

    def __repr__(self):
        return self.name

    @contextlib.contextmanager
    def active(self):
        yield
        pt.synchronize()

    def put(self, array):
        from permutile.runtime import cuda

        view = view_of(array)
        low, high = view.span()
        start = low % 16  # all that the CUDA schedule sees of an address
        memory = pt.empty(start + high - low, np.uint8, device="cuda")
        if low < high:
            cuda.copy_to_device(memory._view.pointer + start, low, high - low, memory.device, 0)
        return self.window(memory, start, view)

    lend = put

    def window(self, memory, start, like):
        pointer = memory._view.pointer + start + like.pointer - like.span()[0]
        return memory._with_view(like._replace(pointer=pointer, device=memory.device))

    def get(self, array):
        pt.synchronize()
        return array.to_numpy()


class Unavailable(Exception):
    """This machine lacks what the device needs."""


@functools.cache
def device_named(name):
    if name == "emulated":
        from support.emulation.backend import EmulatedBackend

        return Host(name, EmulatedBackend())
    if name == "aarch64":
        from support.qemu.backend import QemuBackend
        from support.qemu.guest import QEMU

        if QEMU is None:
            raise Unavailable("qemu-aarch64 is not installed; Debian's package is qemu-user")
        return Host(name, QemuBackend())
    if name == "cuda":
        from permutile.runtime import cuda

        try:
            cuda.check_device("cuda:0")
        except pt.DeviceError as error:
            raise Unavailable(str(error)) from None
        return Gpu()
    assert name == "cpu", f"{name!r} is none of {NAMES}"
    return Host(name)
