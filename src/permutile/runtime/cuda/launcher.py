"""Loads PTX and launches it."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from permutile import shelter
from permutile.abi import ENTRY, TENSOR_MAP_BYTES, TENSOR_MAP_WORDS, Footprint
from permutile.errors import UnsupportedError
from permutile.runtime import log
from permutile.runtime.cuda import faults
from permutile.runtime.cuda.driver import OLDEST_DRIVER, Gpu, api, call, failure, for_driver
from permutile.runtime.cuda.graphs import is_capturing
from permutile.runtime.cuda.lifetimes import keep_alive, tidy
from permutile.runtime.cuda.memory import allocate
from permutile.runtime.cuda.structures import FUNCTIONS, Driver
from permutile.runtime.cuda.transfers import transfer
from permutile.runtime.entry import HEAD, MISPLACED, Entry, Run
from permutile.runtime.executable import (
    SERVICES,
    Binder,
    Executable,
    NativeStart,
    can_fault,
    prints,
    word_count,
)
from permutile.targets import Target

if TYPE_CHECKING:
    from permutile.ir.prover import Proof
    from permutile.schedule.variant import Variant

# The driver's limits.
PARAMETER_BYTES = 4096
MOST_BLOCKS = (1 << 31) - 1
DEFAULT_SHARED_BYTES = 48 << 10  # a kernel has to ask for more
# Unloading waits for the device, so dead modules are left until there are this many.
DEAD_MODULES_KEPT = 512


def _generate(target: Target) -> str:
    from permutile.runtime.cuda.launch_code import generate

    return generate(target)


@functools.cache
@shelter.exclusive
def _entry() -> Entry:
    return Entry("cuda", _generate)


@functools.cache
def _driver_of(device: Gpu) -> Driver:
    return Driver(int(device.context), *map(_address_of, FUNCTIONS))


def _address_of(name: str) -> int:
    flags = int(api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    return int(call("cuGetProcAddress", name.encode(), OLDEST_DRIVER, flags))


def _map_table(words: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    """As `tensor_maps.encode_maps` reads it."""
    listed = _address_of("cuTensorMapEncodeTiled"), len(words) // TENSOR_MAP_WORDS, *words
    return (ctypes.c_int64 * len(listed))(*listed)


class CudaExecutable(Executable):
    _module: Any = None

    def __init__(self, device: Gpu, code: bytes, footprint: Footprint) -> None:
        super().__init__(footprint)
        self._gpu, self._driver, self._entry = device, _driver_of(device), _entry()
        self._maps = _map_table(footprint.tensor_maps) if footprint.tensor_maps else None
        with device.active():
            self._module = call("cuModuleLoadData", code + b"\0")
            self._function = call("cuModuleGetFunction", self._module, ENTRY.encode())
            if footprint.scratch_bytes > DEFAULT_SHARED_BYTES:
                attribute = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", self._function, attribute, footprint.scratch_bytes)

    def __del__(self, clutter: float = 1 / DEAD_MODULES_KEPT) -> None:  # globals are gone at exit
        if self._module is not None:
            self._gpu.release_when_idle("cuModuleUnload", self._module, clutter)

    def binder(self, proof: Proof, variant: Variant) -> Binder:
        name, footprint = proof.program.name, self.footprint
        maps = ctypes.addressof(self._maps) if self._maps else 0
        map_bytes = (len(footprint.tensor_maps) // TENSOR_MAP_WORDS + bool(maps)) * TENSOR_MAP_BYTES
        if (nbytes := 8 * word_count(variant) + map_bytes) > PARAMETER_BYTES:
            raise UnsupportedError(
                f"{name}: its layouts and scalars take {nbytes} bytes, and the limit of a CUDA "
                f"launch is {PARAMETER_BYTES}. Use fewer arguments or fewer axes"
            )
        run, driver, function = self._plain_run(), ctypes.addressof(self._driver), int(self._function)
        is_served = footprint.spill_bytes or prints(proof) or can_fault(proof)
        services = _Services(self._gpu, proof, run) if is_served else None

        def bind(tiles: int, elements: int) -> tuple[Run, bytes]:
            items = tiles * footprint.parts
            if items > MOST_BLOCKS:
                raise UnsupportedError(
                    f"{name}: {items} blocks are over CUDA's limit of {MOST_BLOCKS}. Use a larger tile"
                )
            blocks = footprint.blocks(items)
            head = HEAD.pack(driver, function, blocks, footprint.threads, footprint.scratch_bytes, maps)
            return functools.partial(services.run, blocks * footprint.spill_bytes) if services else run, head

        return bind

    def native_start(self, proof: Proof, record: bytes) -> NativeStart:
        pending, tag = faults.faults_of(self._gpu), faults.new_tag()
        services = SERVICES.pack(pending.device_address(), tag, 0, 0)
        if can_fault(proof):
            faults.expect(tag, proof.bounds_error)
        launch, context_of = self._entry.library["launch"], _address_of("cuStreamGetCtx")
        return NativeStart(
            launch, 0, services, self._driver.context, context_of, ctypes.addressof(pending.record)
        )

    def _plain_run(self) -> Run:
        """The warm path, so everything that can be looked up now is."""
        device, pending, launch = self._gpu, faults.faults_of(self._gpu), self._entry.call

        def run(record: bytes, addresses: list[Any], scalars: bytes, stream: int) -> int:
            if stream or pending.record[0] or device.untidy:
                _before_launch(device, self, stream)
            status = launch(record, addresses, scalars, stream)
            if status > 0:
                raise failure("cuLaunchKernel", api().CUresult(status))
            return status

        return run


def _before_launch(device: Gpu, code: object, stream: int) -> None:
    if (pending := faults.faults_of(device)).record[0] or device.untidy:
        tidy(device, stream)
        pending.raise_pending(stream)
    if stream and is_capturing(device.name, stream):
        keep_alive(code, 0, device.name, stream)  # The graph needs the module to stay loaded.


def launch_unbroken(
    device: Gpu, code: object, launches: Sequence[tuple[bytes, list[int]]], stream: int
) -> None:
    """Queues kernels that take no scalars and never fail, print or spill, by their records and addresses.

    No bytecode runs from the first to the last, so no signal's handler can come between two of them.
    `code` is anything that keeps their modules loaded.
    """
    _before_launch(device, code, stream)
    arguments = [(record, addresses, b"", stream) for record, addresses in launches]
    status = next(filter(None, itertools.starmap(_entry().call, arguments)), 0)
    assert status != MISPLACED
    if status:
        raise failure("cuLaunchKernel", api().CUresult(status))


class _Services:
    """Launches a kernel that needs its service words: one that can fail a check, print or spill."""

    def __init__(self, device: Gpu, proof: Proof, run: Run) -> None:
        self._gpu, self._proof, self._run, self._prints = device, proof, run, prints(proof)
        self._fault_address, self._tag = faults.faults_of(device).device_address(), faults.new_tag()

    def run(self, spill_bytes: int, record: bytes, addresses: list[Any], scalars: bytes, stream: int) -> int:
        faults.expect(self._tag, self._proof.bounds_error)
        launch = functools.partial(self._launch, spill_bytes, record, addresses, scalars, stream)
        return self._with_log(launch, stream) if self._prints else launch(0)

    def _launch(
        self, spill_bytes: int, record: bytes, addresses: list[Any], scalars: bytes, stream: int, log_at: int
    ) -> int:
        """A launch that spills gets memory of its own, which is freed in the stream's order."""
        spill = allocate(spill_bytes, self._gpu.name, stream) if spill_bytes else None
        words = SERVICES.pack(self._fault_address, self._tag, log_at, spill.pointer if spill else 0)
        try:
            return self._run(record, addresses, scalars + words, stream)
        finally:
            if spill:
                spill.used_on(stream)

    def _with_log(self, launch: functools.partial[int], stream: int) -> int:
        device, name = self._gpu.name, self._proof.program.name
        if is_capturing(device, stream):
            raise UnsupportedError(
                f"{name}: a kernel with tl.print blocks, so a CUDA graph cannot capture it"
            )
        records = log.empty()
        memory = allocate(records.nbytes, device, stream)
        self._gpu.call("cuMemsetD8Async", memory.pointer, log.UNWRITTEN, records.nbytes, for_driver(stream))
        transfer("cuMemcpyHtoDAsync", memory.pointer, records.ctypes.data, log.HEADER.size, device, stream)
        status = launch(memory.pointer)
        transfer("cuMemcpyDtoHAsync", records.ctypes.data, memory.pointer, records.nbytes, device, stream)
        log.show(self._proof, records)
        return status
