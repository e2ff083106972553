"""The array libraries of the benchmark: they hold the data, check our results, and run as peers."""

import functools
import importlib
import importlib.util
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

import permutile as pt
from permutile.cli.bench.case import Array, Case, Data, Form
from permutile.cli.bench.clocks import Contender
from permutile.dtypes import DType

# XLA launches on a stream of its own, where our events cannot hide the launch; so one launch does a case
# this many times.
JAX_GPU_REPEATS = 8


class Library(ABC):
    def __init__(self, device: str) -> None:
        self.device = device
        self.on_gpu = device != "cpu"
        self.ordinal = int(device.partition(":")[2] or 0)

    @abstractmethod
    def array(self, data: Data, seed: int) -> Array:
        """From the library's ordinary allocator, with every page touched."""

    @abstractmethod
    def form(self, case: Case) -> Form: ...

    def arrays(self, case: Case) -> list[Array]:
        """The output, then the inputs. Every library has the same values."""
        return [self.array(data, seed) for seed, data in enumerate((case.output, *case.inputs))]

    def contender(self, case: Case) -> Contender:
        return Contender(functools.partial(self.form(case), *self.arrays(case)))


class Host(Library):
    """A library whose arrays permutile is given, and which computes the expected result."""

    def holds(self, dtype: DType) -> bool:
        return True

    @abstractmethod
    def equal(self, result: Array, expected: Array, tolerance: float) -> bool: ...

    def check(self, case: Case, form: Form, inputs: Sequence[Array]) -> bool:
        """Whether `form` turns an output of random bits into what this library does."""
        result = form(self.array(case.output, 0), *inputs)
        return self.equal(result, self.form(case)(self.array(case.output, 0), *inputs), case.tolerance)


class NumPy(Host):
    module = "numpy"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.xp = importlib.import_module(self.module)

    def array(self, data: Data, seed: int) -> Array:
        period = self.xp.asarray(data.period(seed).view(np.uint8))
        return self.xp.tile(period, data.periods)[: data.nbytes].view(data.dtype).reshape(data.shape)

    def form(self, case: Case) -> Form:
        return functools.partial(case.numpy, self.xp)

    def equal(self, result: Array, expected: Array, tolerance: float) -> bool:
        if (result.shape, result.dtype) != (expected.shape, expected.dtype):
            return False
        if tolerance:
            return bool(self.xp.allclose(result, expected, rtol=tolerance, atol=0))
        word = np.uint8 if result.nbytes % 8 else np.uint64
        return bool(self.xp.array_equal(result.reshape(-1).view(word), expected.reshape(-1).view(word)))


class CuPy(NumPy):
    module = "cupy"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.xp.cuda.Device(self.ordinal).use()

    def holds(self, dtype: DType) -> bool:
        return dtype.kind in "biufc" and dtype.isbuiltin == 1


class NoFramework(NumPy):
    """`DeviceArray`s, filled and checked by NumPy on the host."""

    def array(self, data: Data, seed: int) -> Array:
        return pt.copy(super().array(data, seed), device=self.device)

    def check(self, case: Case, form: Form, inputs: Sequence[Array]) -> bool:
        result = form(self.array(case.output, 0), *inputs).to_numpy()
        return self.equal(result, self.form(case)(*NumPy("cpu").arrays(case)), case.tolerance)


class Torch(Host):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.torch = importlib.import_module("torch")
        if not self.on_gpu:
            self.torch.set_num_threads(pt.get_num_threads())
        elif self.torch.cuda.is_available():
            self.torch.cuda.set_device(self.ordinal)
        else:
            raise RuntimeError("this build of torch cannot use the GPU")

    def holds(self, dtype: DType) -> bool:
        return dtype.isnative and isinstance(getattr(self.torch, dtype.name, None), self.torch.dtype)

    def array(self, data: Data, seed: int) -> Array:
        period = self.torch.from_numpy(data.period(seed).view(np.uint8)).to(self.device)
        elements = period.repeat(data.periods)[: data.nbytes].view(getattr(self.torch, data.dtype.name))
        return elements.view(data.shape).clone()  # torch.compile writes in place only to a whole tensor

    def form(self, case: Case) -> Form:
        return functools.partial(case.torch, self.torch)

    def equal(self, result: Array, expected: Array, tolerance: float) -> bool:
        if (result.shape, result.dtype) != (expected.shape, expected.dtype):
            return False
        if tolerance:
            return bool(self.torch.allclose(result, expected, rtol=tolerance, atol=0))
        return bool(self.torch.equal(*(x.reshape(-1).view(self.torch.uint8) for x in (result, expected))))


class CompiledTorch(Torch):
    def __init__(self, device: str) -> None:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # no worker processes beside the timing
        super().__init__(device)

    def form(self, case: Case) -> Form:
        torch = self.torch
        torch.compiler.reset()  # or it gives up compiling after a few shapes

        def function(*arrays: Array) -> Array:
            return case.torch(torch, *arrays)

        compiled: Form = torch.compile(function, fullgraph=True, dynamic=False)
        return compiled


class Jax(Library):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        os.environ.setdefault("PJRT_NPROC", str(pt.get_num_threads()))
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave memory for the others
        self.jax = importlib.import_module("jax")
        self.jax.config.update("jax_enable_x64", True)
        self.place = self.jax.devices("gpu" if self.on_gpu else "cpu")[self.ordinal]

    def array(self, data: Data, seed: int) -> Array:
        def repeat(period: Array) -> Array:
            return self.jax.numpy.tile(period, data.periods)[: data.size].reshape(data.shape)

        return self.jax.jit(repeat)(self.jax.device_put(data.period(seed), self.place))

    def form(self, case: Case) -> Form:
        return functools.partial(case.jax, self.jax)

    def contender(self, case: Case) -> Contender:
        form, repeats = self.form(case), JAX_GPU_REPEATS if self.on_gpu else 1
        out, *inputs = self.arrays(case)
        outs = [out, *(out.copy() for _ in range(repeats - 1))]
        # The inputs are passed once per repeat, so XLA cannot see that it does the same work again.
        each_inputs = [inputs] * repeats

        def run_all(outs: Sequence[Array], each_inputs: Sequence[Sequence[Array]]) -> list[Array]:
            return [form(out, *inputs) for out, inputs in zip(outs, each_inputs, strict=True)]

        jitted = self.jax.jit(run_all, donate_argnums=() if case.allocates else 0, keep_unused=True)
        compiled = jitted.lower(outs, each_inputs).compile()

        def call() -> None:
            outs[:] = compiled(outs, each_inputs)

        return Contender(call, wait=lambda: outs[-1].block_until_ready(), repeats=repeats)


# Per peer: its library, the module that must be installed, and the kinds of device it runs on.
PEERS: dict[str, tuple[Callable[[str], Library], str, tuple[str, ...]]] = {
    "numpy": (NumPy, "numpy", ("cpu",)),
    "cupy": (CuPy, "cupy", ("cuda",)),
    "torch": (Torch, "torch", ("cpu", "cuda")),
    "jax": (Jax, "jax", ("cpu", "cuda")),
    "torch.compile": (CompiledTorch, "torch", ("cpu", "cuda")),
}


def installed_peers(device: str) -> list[str]:
    kind = device.partition(":")[0]
    return [
        name
        for name, (_, module, kinds) in PEERS.items()
        if kind in kinds and importlib.util.find_spec(module)
    ]


def hosts(device: str) -> list[Host]:
    """The libraries to hold the data, best first. The last holds any dtype."""
    if device == "cpu":
        return [NumPy(device)]
    for framework in (Torch, CuPy):
        try:
            return [framework(device), NoFramework(device)]
        except (ImportError, RuntimeError):
            continue
    return [NoFramework(device)]
