"""Measures what a call costs beside moving its bytes: warm calls, one-off calls, compiling and importing.

    python benchmarks/small_calls.py [--device cuda] [SECTION ...]

Each section runs in a new process with an empty kernel cache.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np

import permutile as pt

DTYPES = ("uint8", "float16", "float32", "float64", "complex128")
ROUNDS = 9
ROUND_SECONDS = 2e-3
WARM_UP_CALLS = 200  # enough for any call that will be compiled to be so


def seconds_per_call(*calls, between_rounds=lambda: None):
    """The median for each, over interleaved rounds."""
    timers = [timeit.Timer(call) for call in calls]
    for timer in timers:
        timer.timeit(WARM_UP_CALLS)
    counts = [math.ceil(ROUND_SECONDS * 5 / timer.timeit(5)) for timer in timers]
    rounds = []
    for _ in range(ROUNDS):
        between_rounds()
        rounds.append([timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True)])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def seconds_once(call, *args, **keywords):
    start = time.perf_counter()
    call(*args, **keywords)
    return time.perf_counter() - start


def random_problem(rng, least_bytes, most_bytes):
    """Rank 2 to 8, with a size that is uniform in its logarithm."""
    dtype, rank = np.dtype(rng.choice(DTYPES)), int(rng.integers(2, 9))
    while True:
        size = math.exp(rng.uniform(math.log(least_bytes), math.log(most_bytes))) / dtype.itemsize
        shape = tuple(max(1, round(size**share)) for share in rng.dirichlet([2] * rank))
        if least_bytes <= math.prod(shape) * dtype.itemsize <= most_bytes:
            return shape, tuple(rng.permutation(rank).tolist()), dtype


def warm(device):
    """A repeated call, against NumPy's transposed copy or torch's `permute().contiguous()`."""
    return warm_numpy() if device == "cpu" else warm_torch(device)


def warm_numpy():
    print(f"{'us a call':46}{'ours':>8}{'NumPy':>8}{'with out':>10}{'NumPy':>8}  within 1.1x + 3 us")
    problems = [((n, n + 1), (1, 0), "float32") for n in (2, 16, 40, 64, 256, 700)]
    problems += [((n, n, 3), (2, 0, 1), "uint8") for n in (8, 32, 224)]
    problems += [((n, 8, 256), (1, 0, 2), "float32") for n in (2, 16, 128)]
    problems += [((n, 1000), (0, 1), "float64") for n in (2, 100)]
    for shape, axes, dtype in problems:
        times = warm_permutation(np.ones(shape, dtype), axes)
        within = all(ours <= 1.1 * theirs + 3 for ours, theirs in (times[:2], times[2:]))
        print(f"{f'{dtype} {shape} {axes}':46}{as_cells(times)}  {'yes' if within else 'NO'}")
    warm_functions(np.ones((48, 64), "float32"))


def as_cells(microseconds):
    return "".join(f"{us:{width}.2f}" for us, width in zip(microseconds, (8, 8, 10, 8), strict=True))


def warm_permutation(x, axes):
    out = x.transpose(axes).copy()
    times = seconds_per_call(
        lambda: pt.permute(x, axes),
        lambda: x.transpose(axes).copy(),
        lambda: pt.permute(x, axes, out=out),
        lambda: np.copyto(out, x.transpose(axes)),
    )
    return [seconds * 1e6 for seconds in times]


def warm_torch(device):
    import torch

    x, out = torch.ones(48, 64, device=device), torch.empty(64, 48, device=device)
    times = seconds_per_call(
        lambda: pt.permute(x, (1, 0)),
        lambda: x.permute(1, 0).contiguous(),
        lambda: pt.permute(x, (1, 0), out=out),
        lambda: out.copy_(x.permute(1, 0)),
        between_rounds=torch.cuda.synchronize,
    )
    print(f"{'us of host time a call':46}{'ours':>8}{'torch':>8}{'with out':>10}{'torch':>8}")
    print(f"{'float32 (48, 64) (1, 0)':46}{as_cells([seconds * 1e6 for seconds in times])}")
    warm_functions(x, device, pt.synchronize)


def warm_functions(x, device="cpu", wait=lambda: None):
    plan, out = pt.PermutePlan(x.shape, (1, 0), x.dtype, device=device), pt.permute(x)
    calls = {
        "permute": lambda: pt.permute(x, (1, 0)),
        "permute with out": lambda: pt.permute(x, (1, 0), out=out),
        "permute with dtype": lambda: pt.permute(x, (1, 0), dtype="float16"),
        "plan": lambda: plan(x),
        "rearrange": lambda: pt.rearrange(x, "(a b) c -> b (c a)", a=4),
        "elementwise": lambda: pt.elementwise(lambda v, scale: v * scale, x, 2.0),
        "fill": lambda: pt.fill(out, 1.5),
        "full": lambda: pt.full((48, 64), 1.5, like=x),
        "arange": lambda: pt.arange(3072, like=x),
    }
    for name, call in calls.items():
        (seconds,) = seconds_per_call(call, between_rounds=wait)
        print(f"{f'{name}, float32 {tuple(x.shape)}':46}{seconds * 1e6:8.2f}")


def report_once_each(problems):
    """Our total and NumPy's. They take turns to go first, which pays for the page faults of the result."""
    calls, totals = (pt.permute, lambda x, axes: x.transpose(axes).copy()), [0.0, 0.0]
    for number, (shape, axes, dtype) in enumerate(problems):
        x = np.ones(shape, dtype)
        for who in (number % 2, 1 - number % 2):
            totals[who] += seconds_once(calls[who], x, axes)
    compiled, _, launches = pt.cache_info()
    ours, theirs = totals
    print(f"{ours * 1e3:.0f} ms, {ours / theirs:.2f} times NumPy's; {compiled=}, {launches=} so far")


def one_off(device):
    """2,000 different problems of up to 1 MiB, each called once."""
    rng = np.random.default_rng(0)
    report_once_each([random_problem(rng, 256, 1 << 20) for _ in range(2000)])


def images(device):
    """Batches of 200 uint8 images of ever new sizes, from HWC to CHW."""
    rng = np.random.default_rng(0)
    for _ in range(8):
        report_once_each([((*rng.integers(300, 1000, 2), 3), (2, 0, 1), "uint8") for _ in range(200)])


def compiling(device):
    """Plans for 30 random large problems. The second pass, in a new process, finds them on disk."""
    rng = np.random.default_rng(0)
    first = seconds_once(pt.PermutePlan, (100, 200), None, "float32", device=device)
    problems = [random_problem(rng, 32 << 20, 256 << 20) for _ in range(30)]
    times = [seconds_once(pt.PermutePlan, *problem, device=device) * 1e3 for problem in problems]
    compiled, loaded, _ = pt.cache_info()
    print(
        f"median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms; {compiled=}, {loaded=}; "
        f"the first of the process {first * 1e3:.0f} ms"
    )


def planning(device):
    """Plans with every extent 2, loaded from disk in the second pass so that nothing compiles."""
    rng = np.random.default_rng(0)
    pt.PermutePlan((100, 200), None, "float32", device=device)
    times = {
        rank: seconds_once(pt.PermutePlan, (2,) * rank, rng.permutation(rank), "complex64", device=device)
        for rank in (7, 14, 28)
    }
    cells = ", ".join(f"rank {rank} {seconds * 1e3:.1f} ms" for rank, seconds in times.items())
    print(f"{cells}; {pt.cache_info().compiled} compiled")


def importing(device):
    """`import permutile`, after NumPy's."""
    program = "import time, numpy; t = time.perf_counter(); import permutile; print(time.perf_counter() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)]
    print(f"{statistics.median(times) * 1e3:.0f} ms")


SECTIONS = {section.__name__: section for section in (warm, one_off, images, compiling, planning, importing)}
RUN_TWICE = ("compiling", "planning")
CPU_ONLY = ("one_off", "images", "importing")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--here", action="store_true", help="run in this process, with the usual cache")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    for name in options.sections or [n for n in SECTIONS if options.device == "cpu" or n not in CPU_ONLY]:
        if options.here:
            SECTIONS[name](options.device)
            continue
        print(f"\n{name}: {SECTIONS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "PERMUTILE_CACHE_DIR": cache}
            command = [sys.executable, __file__, name, "--here", "--device", options.device]
            for _ in range(2 if name in RUN_TWICE else 1):
                subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
