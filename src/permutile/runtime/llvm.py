"""LLVM text to machine code or PTX, and machine code into this process. No other module imports llvmlite."""

import functools
import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from permutile.errors import CompileError
from permutile.runtime.ptx import with_explicit_truncation, with_wide_fetches
from permutile.targets import Target

# A JIT costs 250 KiB, and returns all its memory only when it is destroyed: so a few libraries share one.
LIBRARIES_PER_JIT = 16
# What every CUDA 12 driver reads, and the last processor it covers. LLVM picks the version for later ones.
PTX_VERSION, PTX_VERSION_CAPABILITY = "+ptx80", 90

# Held around all use of LLVM. A fork waits for it, so that no child inherits LLVM in the middle of a job.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@functools.cache
def _binding() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@contextmanager
def _llvm(doing: str) -> Iterator[Any]:
    with lock:
        try:
            yield _binding()
        except RuntimeError:
            # LLVM's own words stay in `__context__`, for a maintainer.
            raise CompileError(
                f"permutile failed while {doing}. This is a fault in permutile: please report it"
            ) from None


def version() -> str:
    """Of llvmlite, which fixes LLVM's."""
    with lock:
        import llvmlite

        return str(llvmlite.__version__)


def host() -> tuple[str, str, dict[str, bool]]:
    """This machine's triple, its processor's name, and whether it has each feature that LLVM asks about."""
    with _llvm("identifying the processor") as llvm:
        return llvm.get_process_triple(), llvm.get_host_cpu_name(), dict(llvm.get_host_cpu_features())


def knows_processor(triple: str, name: str) -> bool:
    """LLVM's only answer to an unknown name is a warning on descriptor 2, and later an abort. So listen."""
    with _llvm("identifying the processor") as llvm:
        family = llvm.Target.from_triple(triple)
        saved, (reader, writer) = os.dup(2), os.pipe()
        try:
            os.dup2(writer, 2)
            family.create_target_machine(cpu=name).close()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            os.write(writer, b"\n")  # so that the read cannot block
            heard = os.read(reader, 1 << 16)
            os.close(writer)
            os.close(reader)
    return b"not a recognized processor" not in heard


@functools.cache
def _machine(target: Target) -> Any:
    family = _binding().Target.from_triple(target.triple)
    if "ptx" in target.abilities:
        features = PTX_VERSION if target.capability <= PTX_VERSION_CAPABILITY else ""
        return family.create_target_machine(target.name, features, opt=2, codemodel="default")
    # Absolute addresses suit any placement, but on x86-64 they would tie up a register for each constant.
    reloc, model = ("default", "large") if "neon" in target.abilities else ("pic", "small")
    return family.create_target_machine(
        target.name, target.features, opt=2, reloc=reloc, codemodel=model, jit=True
    )


@contextmanager
def _optimised(text: str, target: Target) -> Iterator[Any]:
    # A context never frees its constants and types, so each module gets its own.
    with _llvm("compiling a kernel") as llvm, llvm.create_context() as context:
        machine = _machine(target)
        with llvm.parse_assembly(text, context) as module, machine.target_data as layout:
            module.data_layout = str(layout)
            module.verify()
            _run_passes(llvm, module, target)
            yield module


def _run_passes(llvm: Any, module: Any, target: Target) -> None:
    """The schedules unroll and vectorise by themselves. LLVM's attempts would only cost time."""
    with llvm.create_pipeline_tuning_options(speed_level=1) as options:
        options.loop_unrolling = options.loop_interleaving = False
        options.loop_vectorization = options.slp_vectorization = False
        # llvmlite leaks 1.5 KiB with each builder. Yet one cannot be reused: a run leaves it dead callbacks.
        with llvm.create_pass_builder(_machine(target), options) as builder:
            passes = builder.getModulePassManager() if "ptx" in target.abilities else _cpu_passes(llvm)
            try:
                passes.run(module, builder)
            finally:
                # Its own `close` finds an empty method first, and would leak 45 KiB for each kernel.
                llvm.NewPassManager._dispose(passes)
                passes.detach()


def _cpu_passes(llvm: Any) -> Any:
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.add_simplify_cfg_pass()
    return passes


def optimise(text: str, target: Target) -> str:
    with _optimised(text, target) as module:
        return str(module)


def assembly(text: str, target: Target) -> str:
    with _optimised(text, target) as module:
        listing = str(_machine(target).emit_assembly(module))
    return with_explicit_truncation(with_wide_fetches(listing)) if "ptx" in target.abilities else listing


def machine_code(text: str, target: Target) -> bytes:
    """What a loader takes: an object file, or PTX."""
    if "ptx" in target.abilities:
        return assembly(text, target).encode()
    with _optimised(text, target) as module:
        return bytes(_machine(target).emit_object(module))


class _Jit:
    def __init__(self, llvm: Any) -> None:
        # JITLink keeps a library's code and constants together, within reach of relative addresses.
        self.engine = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self.trackers: list[Any] = []
        self.users = 0

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.close()
        self.engine.close()


_library_numbers = itertools.count()  # a JIT never takes a name twice
_jits: list[_Jit] = []
_released: list[_Jit] = []  # one entry for each dead library


def _jit_with_room(llvm: Any) -> _Jit:
    while _released:
        jit = _released.pop()
        jit.users -= 1
        if not jit.users:
            _jits.remove(jit)
            jit.close()
    if not _jits or len(_jits[-1].trackers) == LIBRARIES_PER_JIT:
        _jits.append(_Jit(llvm))
    return _jits[-1]


class Library:
    """An object file, linked into this process. Its addresses are valid for as long as it is referenced."""

    _jit: _Jit | None = None

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None) -> None:
        with _llvm("loading a kernel") as llvm:
            # LLVM may call memcpy and memset, which the process has.
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in exports:
                builder.export_symbol(name)
            for name, address in (imports or {}).items():
                builder.import_symbol(name, address)
            jit = _jit_with_room(llvm)
            tracker = builder.link(jit.engine, f"library{next(_library_numbers)}")
            jit.trackers.append(tracker)
            jit.users += 1
            self._jit = jit
            self._addresses: dict[str, int] = {name: tracker[name] for name in exports}

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]

    def __del__(self, released: list[_Jit] = _released) -> None:
        # A finaliser can run anywhere, so it must not wait for the lock. The next load does the unloading.
        if self._jit is not None:
            released.append(self._jit)
