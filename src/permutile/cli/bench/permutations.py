"""Plain permutations: read from a file of cases, or drawn at random."""

import json
import math
import random
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from typing import Any

import permutile as pt
from permutile.axes import normalise_axes
from permutile.cli.bench.case import Array, Case, Data
from permutile.errors import ArgumentError, PermutileError
from permutile.view import Shape

RANDOM_RANKS = range(2, 9)
RANDOM_BYTES = (32 << 20, 256 << 20)  # past the caches of most machines
RANDOM_DTYPES = ("uint8", "float16", "float32", "float64", "complex128")  # one of each size


@dataclass(frozen=True)
class Permutation(Case):
    axes: Shape
    dtype: str

    @property
    def inputs(self) -> tuple[Data, ...]:
        return (Data(self.shape, self.dtype),)

    @property
    def output(self) -> Data:
        return Data(tuple(self.shape[axis] for axis in self.axes), self.dtype)

    @property
    def category(self) -> str:
        return "cached" if self.group == "cached" else "large"

    def problem(self) -> dict[str, Any]:
        return {**super().problem(), "axes": self.axes}

    def permutile(self, out: Array, *inputs: Array) -> Array:
        return pt.permute(inputs[0], self.axes, out=out)

    def numpy(self, xp: Any, out: Array, *inputs: Array) -> Array:
        xp.copyto(out, inputs[0].transpose(self.axes))
        return out

    def torch(self, torch: Any, out: Array, *inputs: Array) -> Array:
        return out.copy_(inputs[0].permute(self.axes))

    def jax(self, jax: Any, out: Array, *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)


def read_cases(file: Traversable) -> list[Case]:
    """A JSON list of objects with `shape` and `axes`, and optionally `dtype`, `name` and `group`."""
    try:
        entries = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{file} is not JSON: {error}") from None
    if not isinstance(entries, list) or not entries:
        raise ArgumentError(f'{file} must hold a list of cases, as in [{{"shape": [3, 4], "axes": [1, 0]}}]')
    cases: list[Case] = []
    for number, entry in enumerate(entries, start=1):
        try:
            cases.append(_permutation(entry, f"case-{number}"))
        except PermutileError as error:
            raise ArgumentError(f"{file}, case {number}: {error}") from None
    return cases


def _permutation(entry: Any, default_name: str) -> Permutation:
    if not isinstance(entry, dict) or not {"shape", "axes"} <= entry.keys():
        raise ArgumentError('a case is an object with "shape" and "axes"')
    if "dtype" not in entry and (unknown := entry.keys() - {"name", "group", "shape", "axes"}):
        raise ArgumentError(f'it has no "dtype", but an unknown key {min(unknown)!r}')
    shape = entry["shape"]
    if not isinstance(shape, list) or not all(type(extent) is int and extent > 0 for extent in shape):
        raise ArgumentError(f"the shape must be a list of positive integers, not {shape!r}")
    case = Permutation(
        str(entry.get("name") or default_name).strip(),
        str(entry.get("group") or "cases").strip(),
        tuple(shape),
        normalise_axes(entry["axes"], tuple(shape)),
        str(entry.get("dtype", "float32")),
    )
    if not case.output.nbytes:
        raise ArgumentError(f"dtype {case.dtype} has no bytes to move")
    return case


def random_cases(count: int, seed: int) -> list[Case]:
    """The first cases are the same for every `count`."""
    draw = random.Random(seed)
    return [_random_permutation(f"random-{number}", draw) for number in range(1, count + 1)]


def _random_permutation(name: str, draw: random.Random) -> Permutation:
    rank, dtype = draw.choice(RANDOM_RANKS), draw.choice(RANDOM_DTYPES)
    least, most = (limit // Data((), dtype).nbytes for limit in RANDOM_BYTES)
    shape: Shape = ()
    while not least <= math.prod(shape) <= most:
        size = least * (most / least) ** draw.random()
        shares = [draw.expovariate(1) for _ in range(rank)]
        shape = tuple(max(2, round(size ** (share / sum(shares)))) for share in shares)
    axes = list(range(rank))
    while axes == sorted(axes):
        draw.shuffle(axes)
    return Permutation(name, "random", shape, tuple(axes), dtype)
