"""The header of a `.npy` file. NumPy parses and formats it; the data is never loaded, so never unpickled."""

import io
import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from permutile.axes import normalise_shape
from permutile.cli.messages import first_line
from permutile.dtypes import DType, as_dtype
from permutile.errors import ArgumentError, UnsupportedError
from permutile.view import Shape, View, dense_strides

HEADER_LIMIT = 1 << 20  # bytes; room for tens of thousands of fields, and still quick to parse
_LOOKALIKES = {
    b"PK": "it is a zip archive, as .npz files are; unzip it first",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\x80": "it is a pickle, which permutile never loads",
}


class ArrayFile(NamedTuple):
    path: Path
    descriptor: int
    view: View  # its pointer is an offset in the file
    trailing_bytes: int = 0


@contextmanager
def open_array(path: Path) -> Iterator[ArrayFile]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe with no writer would block
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise ArgumentError(f"{path} is {kind}; the input must be a .npy file")
        view = _read_header(path, os.pread(descriptor, HEADER_LIMIT, 0))
        data_bytes = status.st_size - view.pointer
        if data_bytes < view.nbytes:
            raise ArgumentError(
                f"{path} is truncated: shape {view.shape} of {view.dtype.itemsize}-byte elements needs "
                f"{view.nbytes:,} bytes of data, and it has {data_bytes:,}"
            )
        yield ArrayFile(path, descriptor, view, data_bytes - view.nbytes)
    finally:
        os.close(descriptor)


def _read_header(path: Path, start: bytes) -> View:
    version, text, offset = _find_header(path, start)
    # NumPy's public readers take only Latin-1. Escapes say the same as the UTF-8 of version 3.
    try:
        text = text.decode().encode("ascii", "backslashreplace") if version == 3 else text
        with warnings.catch_warnings(action="ignore"):  # about files from Python 2
            header = io.BytesIO(len(text).to_bytes(4, "little") + text)
            shape, fortran_order, dtype = npy_format.read_array_header_2_0(header, max_header_size=len(text))
        shape = normalise_shape(shape)
    except Exception as error:  # Python's own parser is at work, and it has many ways to fail
        raise ArgumentError(f"{path} has a damaged .npy header: {first_line(error)[:200]}") from None
    if dtype.hasobject:
        raise UnsupportedError(f"{path} holds pickled Python objects, which permutile never loads")
    strides = dense_strides(shape, as_dtype(dtype).itemsize, "F" if fortran_order else "C")
    return View(offset, shape, strides, dtype, "cpu")


def _find_header(path: Path, start: bytes) -> tuple[int, bytes, int]:
    """The format's version, the header's text, and where the data begins."""
    if not start:
        raise ArgumentError(f"{path} is not a .npy file: it is empty")
    if not npy_format.MAGIC_PREFIX.startswith(start[: len(npy_format.MAGIC_PREFIX)]):
        hint = next((f": {hint}" for magic, hint in _LOOKALIKES.items() if start.startswith(magic)), "")
        raise ArgumentError(f"{path} is not a .npy file{hint}")
    truncated = ArgumentError(f"{path} is truncated: it ends inside its .npy header")
    if len(start) < npy_format.MAGIC_LEN:
        raise truncated
    major, minor = npy_format.read_magic(io.BytesIO(start))
    if major not in (1, 2, 3) or minor:
        raise UnsupportedError(f"{path} is in .npy version {major}.{minor}; only 1.0, 2.0 and 3.0 are known")
    first = npy_format.MAGIC_LEN + (2 if major == 1 else 4)
    stop = first + int.from_bytes(start[npy_format.MAGIC_LEN : first], "little")
    if stop > HEADER_LIMIT:
        raise UnsupportedError(f"{path} has a .npy header of {stop:,} bytes; the limit is {HEADER_LIMIT:,}")
    if stop > len(start):
        raise truncated
    return major, start[first:stop], stop


def storable(dtype: DType) -> DType:
    """`dtype`, or raw bytes of its size if the format has no name for it, as for bfloat16."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"V{dtype.itemsize}")


class _Escaped(NamedTuple):
    """Prints in ASCII, so that any field name fits the versions that NumPy's public writers offer."""

    value: Any

    def __repr__(self) -> str:
        return ascii(self.value)


def format_header(shape: Shape, dtype: DType) -> bytes:
    """Of an array in C order."""
    descr = _Escaped(npy_format.dtype_to_descr(storable(dtype)))
    fields, header = {"descr": descr, "fortran_order": False, "shape": shape}, io.BytesIO()
    try:
        npy_format.write_array_header_1_0(header, fields)
    except ValueError:  # too long for version 1
        npy_format.write_array_header_2_0(header, fields)
    return header.getvalue()
