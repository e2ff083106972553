"""Times `permutile permute` on big files beside `cp`, and records its peak resident memory.

    python benchmarks/big_file.py DIRECTORY [--mib 400 4096] [--memory 256MiB] [--repeats 3]

The input is in the page cache and both outputs are synced to disk. Times are medians of runs in turn, and
include starting the process. DIRECTORY needs room for twice the largest size, and is left as it was.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CHUNK = 1 << 22  # elements made at a time
DTYPE = np.dtype(np.uint32)  # each element holds its own index, so any misplaced one shows


def write_input(path: Path, shape: tuple[int, ...]) -> None:
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": DTYPE.str, "fortran_order": False, "shape": shape}
        )
        size = math.prod(shape)
        for start in range(0, size, CHUNK):
            file.write(np.arange(start, min(start + CHUNK, size), dtype=DTYPE).data)
        file.flush()
        os.fsync(file.fileno())


def is_right(path: Path, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    """Checks every element, one slice of the output at a time."""
    steps = [math.prod(shape[axis + 1 :]) for axis in axes]
    extents = tuple(shape[axis] for axis in axes)
    inner = sum(index * step for index, step in zip(np.indices(extents[1:], DTYPE), steps[1:], strict=True))
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        return np.lib.format.read_array_header_1_0(file) == (extents, False, DTYPE) and all(
            file.read(inner.nbytes) == (inner + outer * steps[0]).tobytes() for outer in range(extents[0])
        )


def timed(command: list[str | Path], output: Path) -> tuple[float, int]:
    """Seconds until the output is on the disk, and the peak resident bytes."""
    output.unlink(missing_ok=True)
    os.sync()
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    if status:
        sys.exit(f"{command} failed")
    subprocess.run(["sync", output], check=True)
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def spread(times: tuple[float, ...]) -> str:
    return f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"


def measure(folder: Path, mebibytes: int, axes: tuple[int, ...], memory: str, repeats: int) -> None:
    shape = (round((mebibytes * 2**20 / DTYPE.itemsize) ** (1 / len(axes))),) * len(axes)
    source, output = folder / "in.npy", folder / "out.npy"
    write_input(source, shape)
    copy = ["cp", "--reflink=never", source, output]
    permute = [
        sys.executable,
        "-m",
        "permutile",
        "permute",
        source,
        output,
        "--axes",
        str(axes),
        "--memory",
        memory,
    ]
    runs = [(timed(copy, output)[0], *timed(permute, output)) for _ in range(repeats)]
    copy_times, times, peaks = zip(*runs, strict=True)
    ratio = statistics.median(times) / statistics.median(copy_times)
    if not is_right(output, shape, axes):
        sys.exit(f"wrong result for shape {shape} and axes {axes}")
    print(
        f"{mebibytes:5} MiB {shape!s:20} {axes!s:10} cp {spread(copy_times)}, permutile {spread(times)}, "
        f"{ratio:.2f} times cp, peak {max(peaks) / 2**20:.0f} MiB, verified",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--mib", type=int, nargs="+", default=[400, 4096])
    parser.add_argument("--memory", default="256MiB")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        for mebibytes in options.mib:
            for axes in ((1, 0), (2, 0, 1)):
                measure(Path(folder), mebibytes, axes, options.memory, options.repeats)


if __name__ == "__main__":
    main()
