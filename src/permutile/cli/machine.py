"""Facts about this machine and installation, for `info` and for the benchmark's record."""

import os
import platform
from contextlib import suppress
from importlib import metadata

from permutile.errors import DeviceError
from permutile.runtime import cuda, disk
from permutile.runtime.host import host_target
from permutile.runtime.threads import get_num_threads

# Distributions that matter to a bug report or to a measurement. CuPy has one per CUDA version.
PACKAGES = ("permutile", "numpy", "llvmlite", "ml_dtypes", "einops", "cuda-bindings")
FRAMEWORKS = ("torch", "jax", "cupy", "cupy-cuda12x", "cupy-cuda13x", "dask")


def describe(device: str) -> str:
    if device != "cpu":
        gpu = cuda.gpu(device)
        return f"{gpu.model}, sm_{gpu.capability}, {gpu.total_bytes / 2**30:.0f} GiB"
    target, threads = host_target(), get_num_threads()
    return f"{target.name} CPU, {target.vector_bytes}-byte vectors, {threads} thread{'s' * (threads > 1)}"


def versions() -> dict[str, str]:
    """Of what is installed. No framework is imported."""
    found = {"python": platform.python_version()}
    for name in (*PACKAGES, *FRAMEWORKS):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def facts() -> dict[str, str]:
    settings = {name: value for name, value in sorted(os.environ.items()) if name.startswith("PERMUTILE_")}
    return {
        "cpu": f"{describe('cpu')} ({' '.join(sorted(host_target().abilities))})",
        **_gpus(),
        "cache": _cache(),
        "environment": " ".join(f"{name}={value}" for name, value in settings.items())
        or "no PERMUTILE_ variable is set",
        "system": platform.platform(),
        **versions(),
    }


def _gpus() -> dict[str, str]:
    try:
        devices = [f"cuda:{ordinal}" for ordinal in range(cuda.device_count())]
        return {**{device: describe(device) for device in devices}, "driver": f"CUDA {cuda.driver_version()}"}
    except DeviceError as error:
        return {"cuda": f"unavailable: {error}"}


def _cache() -> str:
    sizes = []
    with suppress(OSError):  # the cache may be unreadable, or being pruned
        for entry in disk.directory().glob("*" + disk.SUFFIX):
            sizes.append(entry.stat().st_size)
    return (
        f"{disk.directory()} ({len(sizes)} kernels, {sum(sizes) / 2**20:.1f} of {disk.SIZE_LIMIT >> 20} MiB)"
    )
