"""What a file holds, in terms that all formats share."""

import math
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from permutile.arrays.host import NumpyArray
from permutile.cli.files.blocks import Box
from permutile.cli.files.progress import Workspace
from permutile.cli.messages import first_line
from permutile.dtypes import DType
from permutile.errors import ArgumentError, PermutileError, UnsupportedError
from permutile.view import Shape, View, dense_strides

# What describes a file is held in memory beside the buffers, so it has limits of its own.
MOST_OBJECTS = 100_000
METADATA_LIMIT = 64 << 20  # bytes

Attributes = dict[str, Any]  # The values are those of JSON, but for the mark of missing data.
DimensionNames = tuple[str | None, ...]


class FlatStorage(NamedTuple):
    """Elements that lie together in a file, where any run of them can be read or written."""

    descriptor: int
    view: View  # Its pointer is an offset in the file.
    settle: Callable[[int, int], None] | None = None  # This is told, in order, each range that is final.


class ChunkedStorage(NamedTuple):
    """Elements that a library reads or writes, one whole chunk at a time."""

    dtype: DType
    chunks: Shape
    read: Callable[[Box, NumpyArray], None] | None = None  # This fills the array, of any strides.
    write: Callable[[Box, NumpyArray], None] | None = None
    fill: NumpyArray | None = None  # A chunk that is never written reads as this element.


Storage = FlatStorage | ChunkedStorage


@dataclass
class StoredArray:
    name: str  # It is empty where the whole file is one array.
    shape: Shape
    dtype: DType
    open: Callable[[Workspace], AbstractContextManager[Storage]]
    attributes: Attributes = field(default_factory=dict)
    dimension_names: DimensionNames | None = None
    chunks: Shape | None = None
    fill: NumpyArray | None = None
    compressed: bool = False
    aliases: list[str] = field(default_factory=list)
    unreadable: str | None = None  # This says why the array can only be copied as it is stored.
    peculiar: str | None = None  # This says why no other format has its type.
    native: Any = None  # This is for the writer of the same format.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Contents:
    path: Path
    format: str
    arrays: list[StoredArray] = field(default_factory=list)
    groups: dict[str, Attributes] = field(default_factory=dict)  # Parents come first; the root is "".
    peculiar: list[str] = field(default_factory=list)  # No other format can hold these things.
    unreadable: list[str] = field(default_factory=list)  # No output can hold these.
    trailing_bytes: int = 0
    native: Any = None


def dense_view(offset: int, shape: Shape, dtype: DType) -> View:
    return View(offset, shape, dense_strides(shape, dtype.itemsize), dtype, "cpu")


@contextmanager
def opened(path: Path, suffix: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe with no writer would block.
    try:
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise ArgumentError(
                f"{path} is a directory; only a Zarr store may be, and its name ends in .zarr; "
                "choose an array inside one with --key"
            )
        if not stat.S_ISREG(status.st_mode):
            raise ArgumentError(f"{path} is a pipe or a device; the input must be a {suffix} file")
        if not status.st_size:
            raise ArgumentError(f"{path} is not a {suffix} file: it is empty")
        yield descriptor
    finally:
        os.close(descriptor)


def check_limit(path: Path, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise UnsupportedError(f"{path} has too many {things}; the limit is {limit:,}")


@contextmanager
def failing_to(verb: str, path: Path | str) -> Iterator[None]:
    """Says which file the system's complaint is about."""
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot {verb} {path}: {error.strerror or first_line(error)}") from None


@contextmanager
def library_errors(preface: str) -> Iterator[None]:
    """A format's library may raise any exception for a damaged file. This makes it one line."""
    try:
        yield
    except PermutileError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise ArgumentError(f"{preface}: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    """A library's complaint, kept short. A KeyError holds either a missing field's name or a sentence."""
    text = first_line(error)
    if isinstance(error, KeyError):
        text = text.strip("'\"") if " " in text else f"{text} is missing"
    return " ".join(text.split())[:200]
