"""Decides what becomes of each array, before anything is written."""

import fnmatch
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import permutile as pt
from permutile.arrays.host import NumpyArray
from permutile.cli.files import digits
from permutile.cli.files.chunks import LIBRARY_COPIES
from permutile.cli.files.contents import Attributes, Contents, DimensionNames, StoredArray
from permutile.dtypes import DType, after_cast, as_dtype
from permutile.errors import ArgumentError, PermutileError, UnsupportedError
from permutile.layout.patterns import Recipe
from permutile.view import Shape

MOST_CHUNKS = 10_000_000  # of one array; a library takes hours over more
NAMES_SHOWN = 5


@dataclass
class FileRequest:
    source: Path
    target: Path
    recipe_for: Callable[[Shape], Recipe]
    keys: list[str]
    from_dtype: str | None
    dtype: str | None
    chunks: Shape | None
    zarr_format: int | None
    memory: int
    allow_loss: bool
    force: bool


@dataclass
class Job:
    """What one array becomes. One that was not chosen keeps its shape and type."""

    array: StoredArray
    name: str
    chosen: bool
    recipe: Recipe
    origins: digits.Origins
    from_dtype: DType
    dtype: DType
    asked_chunks: Shape | None = None
    rewritten: Attributes = field(default_factory=dict)  # the attributes that a cast changes; None drops one
    dimension_names: DimensionNames | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if (names := self.array.dimension_names) is not None:
            self.dimension_names = digits.follow_names(names, self.array.shape, self.recipe, self.origins)

    @property
    def shape(self) -> Shape:
        return self.recipe.final

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunks(self) -> Shape | None:
        if self.asked_chunks is not None or self.array.chunks is None:
            return self.asked_chunks
        return self.follow(self.array.chunks)

    def follow(self, chunks: Shape) -> Shape:
        return digits.follow_chunks(chunks, self.array.shape, self.recipe, self.origins)

    @property
    def attributes(self) -> Attributes:
        merged = self.array.attributes | self.rewritten
        return {
            name: value for name, value in merged.items() if value is not None or name not in self.rewritten
        }

    @property
    def fill(self) -> NumpyArray | None:
        return None if self.array.fill is None else self.cast(self.array.fill)

    def cast(self, stored: NumpyArray) -> NumpyArray:
        elements = stored.view(self.from_dtype)
        return elements if self.from_dtype == self.dtype else np.asarray(pt.copy(elements, dtype=self.dtype))


@dataclass
class Conversion:
    request: FileRequest
    contents: Contents
    format: str  # of the output
    jobs: list[Job] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    replaces_input: bool = False

    @property
    def keeps_format(self) -> bool:
        return self.format == self.contents.format

    def label(self, array: StoredArray) -> str:
        return f"{array.name!r} in {self.contents.path}" if array.name else str(self.contents.path)

    def lose(self, thing: str) -> None:
        """Refuses to go on without `thing`, unless the user has allowed that."""
        problem = f"{self.request.target} cannot hold {thing}"
        if self.replaces_input:
            raise UnsupportedError(f"{problem}, and it would replace the input; give another output")
        if not self.request.allow_loss:
            raise UnsupportedError(f"{problem}; add --allow-loss to leave out what it cannot hold")
        self.losses.append(thing)

    def lose_array(self, job: Job, reason: str) -> None:
        thing = f"{self.label(job.array)}: {reason}"
        if job.chosen:
            raise UnsupportedError(f"{self.request.target} cannot hold {thing}")
        self.lose(thing)
        self.jobs = [other for other in self.jobs if other is not job]

    def lose_metadata(self, *, keep_root: bool = False) -> None:
        """For a format that has only names, shapes and types."""
        for job in self.jobs:
            if job.array.attributes:
                self.lose(f"the attributes of {self.label(job.array)} ({listed(list(job.array.attributes))})")
            if job.array.dimension_names:
                self.lose(f"the dimension names of {self.label(job.array)}")
        filled = {parent for array in self.contents.arrays for parent in parents(array.name)}
        for name, attributes in self.contents.groups.items():
            if attributes and (name or not keep_root):
                owner = f"the group {name!r}" if name else self.contents.path
                self.lose(f"the metadata of {owner} ({listed(list(attributes))})")
            elif name and name not in filled:
                self.lose(f"the empty group {name!r}")

    def check_memory(self, job: Job, chunks: Shape | None = None) -> None:
        """Refuses a job that cannot be done within `--memory`, if the output is written in these chunks."""
        least = 0
        both_sizes = job.from_dtype.itemsize + job.dtype.itemsize
        for shape, unit, dtype in (
            (job.array.shape, job.array.chunks, job.from_dtype),
            (job.shape, chunks, job.dtype),
        ):
            if unit is None:
                least = max(least, both_sizes)
                continue
            least = max(least, math.prod(unit) * (LIBRARY_COPIES + 3) * dtype.itemsize)
            if math.prod(-(-extent // step) for extent, step in zip(shape, unit, strict=True)) > MOST_CHUNKS:
                raise UnsupportedError(
                    f"{self.label(job.array)}: shape {shape} is more than {MOST_CHUNKS:,} chunks of {unit}, "
                    "which is the limit"
                )
        if job.nbytes and least > self.request.memory:
            pieces = "chunks" if chunks or job.array.chunks else "elements"
            raise ArgumentError(
                f"--memory is {self.request.memory:,} bytes, and the {pieces} of {self.label(job.array)} "
                f"need at least {least:,}; give --memory {-(-least >> 20)}MiB or more"
            )


def parents(name: str) -> list[str]:
    """Of "a/b/c", they are "a" and "a/b"."""
    return [name[:place] for place, letter in enumerate(name) if letter == "/"]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(repr(name[:100]) for name in names[:NAMES_SHOWN]) + more


def add_jobs(conversion: Conversion) -> None:
    request, contents = conversion.request, conversion.contents
    chosen = _chosen_names(contents, request.keys)
    for array in contents.arrays:
        if array.name in chosen:
            with _naming(conversion, array):
                conversion.jobs.append(_changed(array, request))
        else:
            recipe = digits.unchanged(array.shape)
            conversion.jobs.append(
                Job(array, array.name, False, recipe, recipe.axes, array.dtype, array.dtype)
            )
    for thing in contents.unreadable + ([] if conversion.keeps_format else contents.peculiar):
        conversion.lose(thing)
    if not conversion.keeps_format:
        for job in conversion.jobs:
            retyped = job.chosen and request.from_dtype
            if reason := job.array.unreadable or (None if retyped else job.array.peculiar):
                conversion.lose_array(job, reason)


def _chosen_names(contents: Contents, keys: list[str]) -> set[str]:
    names = [array.name for array in contents.arrays]
    if not names:
        reason = f" that can be read: it has {contents.unreadable[0]}" if contents.unreadable else ""
        raise ArgumentError(f"{contents.path} holds no array{reason}")
    if names == [""] and len(keys) > 1:
        raise ArgumentError(f"{contents.path} is one array with no name, so --key can only give it one name")
    if names == [""] or not keys:
        return set(names)
    known = {alias: array.name for array in contents.arrays for alias in (array.name, *array.aliases)}
    chosen: set[str] = set()
    for key in keys:
        # A name may itself look like a pattern, and HDF5's tools print names with a leading slash.
        spellings = (key, key.removeprefix("/"))
        found = [name for name in spellings if name in known][:1] or [
            name for name in known if any(fnmatch.fnmatchcase(name, glob) for glob in spellings)
        ]
        if not found:
            raise ArgumentError(
                f"--key {key!r} matches no array of {contents.path}, which has {listed(names)}"
            )
        chosen.update(known[name] for name in found)
    return chosen


@contextmanager
def _naming(conversion: Conversion, array: StoredArray) -> Iterator[None]:
    try:
        yield
    except PermutileError as error:
        if not array.name:
            raise
        choice = len(conversion.contents.arrays) > 1 and not conversion.request.keys
        remedy = "; choose the arrays to change with --key" if choice else ""
        raise type(error)(f"{conversion.label(array)}: {str(error).rstrip('.')}{remedy}") from None


def _changed(array: StoredArray, request: FileRequest) -> Job:
    if array.unreadable:
        raise UnsupportedError(array.unreadable if array.name else f"{request.source}: {array.unreadable}")
    recipe = request.recipe_for(array.shape)
    from_dtype = array.dtype if request.from_dtype is None else _retyped(array.dtype, request.from_dtype)
    if request.dtype and from_dtype.type is np.void and not from_dtype.names:
        raise UnsupportedError(f"raw bytes ({from_dtype}) cannot be cast; name their type with --from-dtype")
    if request.chunks is not None and len(request.chunks) != len(recipe.final):
        raise ArgumentError(
            f"--chunks {request.chunks} needs one size for each axis of the output, {recipe.final}"
        )
    chunks = request.chunks and tuple(
        max(extent, 1) if size == -1 else size
        for size, extent in zip(request.chunks, recipe.final, strict=True)
    )
    origins = digits.origins_of(array.shape, request.recipe_for)
    name = array.name or next(iter(request.keys), "")
    return Job(array, name, True, recipe, origins, from_dtype, after_cast(from_dtype, request.dtype), chunks)


def _retyped(stored: DType, name: str) -> DType:
    """Programs without bfloat16 or float8 save them as raw bytes, or as integers of the same size."""
    dtype = as_dtype(name)
    raw = (stored.type is np.void and not stored.names) or (stored.kind in "iu" and stored.isnative)
    if dtype != stored and not raw:
        raise ArgumentError(
            f"--from-dtype names the type of raw bytes, and these are {stored}; --dtype casts"
        )
    if dtype.itemsize != stored.itemsize:
        raise ArgumentError(
            f"--from-dtype {name} has {dtype.itemsize}-byte elements, and these have {stored.itemsize} bytes"
        )
    return dtype
