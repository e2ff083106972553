"""A new HDF5 file, and the datasets in it that a move fills."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from permutile.arrays.host import NumpyArray
from permutile.cli.files.blocks import Box
from permutile.cli.files.contents import ChunkedStorage, Storage
from permutile.cli.files.formats import hdf5_objects as objects
from permutile.cli.files.jobs import Conversion, Job
from permutile.cli.files.missing import MARKS, as_elements, is_numeric
from permutile.cli.files.output import write_at
from permutile.cli.files.progress import Workspace
from permutile.cli.files.transfer import SETTLE_BYTES, flat_output

GZIP_LEVEL = 4  # This is h5py's default.


class HeldErrors(io.RawIOBase):
    """The output as the HDF5 library sees it.

    After a failed write that library cannot close its file, and may crash when the process ends. So it is
    never told of one: the error is held, and raised by `check` between its calls.
    """

    def __init__(self, descriptor: int, workspace: Workspace) -> None:
        self.descriptor, self.workspace = descriptor, workspace
        self._position = self._unflushed = 0
        self._error: OSError | None = None
        self._unwritten: dict[int, bytes] = {}  # The library may read back what it wrote after the error.

    def check(self) -> None:
        if self._error:
            raise self._error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = {os.SEEK_SET: 0, os.SEEK_CUR: self._position}.get(whence)
        self._position = offset + (os.fstat(self.descriptor).st_size if start is None else start)
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = len(buffer)
        data = self._unwritten.get(self._position) or os.pread(self.descriptor, size, self._position)
        memoryview(buffer).cast("B")[:] = data[:size].ljust(size, b"\0")
        self._position += size
        return size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            self.check()
            write_at(self.descriptor, view, self._position)
        except OSError as error:
            self._error, self._unwritten[self._position] = error, bytes(view)
        self._position += len(view)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            os.ftruncate(self.descriptor, size or 0)
        except OSError as error:
            self._error = self._error or error
        return size or 0

    def after_chunk(self) -> None:
        """Chunks are appended, so the disk can start on all that was written before this one."""
        self.check()
        if self._position - self._unflushed >= SETTLE_BYTES:
            self.workspace.flusher.start(self.descriptor, self._unflushed, self._position)
            self._unflushed = self._position


@contextmanager
def new_file(descriptor: int, workspace: Workspace, **options: Any) -> Iterator[tuple[Any, HeldErrors]]:
    sink = HeldErrors(descriptor, workspace)
    try:
        # The format of 1.8 is the oldest that allows attributes over 64 KiB.
        with h5py.File(sink, "w", libver=("v108", "latest"), rdcc_nbytes=0, **options) as file:
            yield file, sink
    finally:
        sink.check()  # It is also the true cause of whatever went wrong after it.


def stored_type_for(job: Job, conversion: Conversion) -> Any:
    """The HDF5 type with the bytes of the job's dtype. If there is none, the array is left out."""
    try:
        stored_type = h5t.py_create(job.dtype, logical=True)
        if job.dtype.type.__module__ == "numpy" and objects.numpy_type(stored_type) == job.dtype:
            return stored_type
    except (TypeError, ValueError):
        pass
    remedy = "" if job.dtype.type.__module__ == "numpy" else "; cast them with --dtype"
    conversion.lose_array(job, f"HDF5 has no type for {job.dtype} elements{remedy}")
    return None


def write_mark(dataset: Any, job: Job, name: str) -> bool:
    """netCDF wants a mark of missing data in the elements' type. False if the attribute is no such mark."""
    mark = job.attributes.get(name)
    elements = as_elements(mark, job.dtype) if name in MARKS and is_numeric(mark) else None
    if elements is not None:
        h5py.Dataset(dataset).attrs[name] = elements
    return elements is not None


def creation_properties(job: Job, chunks: tuple[int, ...] | None, most: tuple[int, ...]) -> Any:
    """For a dataset with no filters yet, whose axes may grow to `most`."""
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if chunks and 0 not in most:
        properties.set_chunk(tuple(map(min, chunks, most)))
    else:
        place_at_once(properties)
    if (fill := job.fill) is not None and any(fill.tobytes()):
        if fill.dtype.kind == "S":  # h5py takes the fill value of any string type as one of variable length.
            fill = np.array(fill[()].item(), h5py.string_dtype("ascii"))
        properties.set_fill_value(fill)
    return properties


def place_at_once(properties: Any) -> None:
    """A contiguous dataset gets its place in the file now, and nothing is written there but the move."""
    properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5d.FILL_TIME_NEVER)


def is_chunked(properties: Any) -> bool:
    return bool(properties.get_layout() == h5d.CHUNKED)


def space_for(shape: tuple[int, ...], most: tuple[int, ...]) -> Any:
    return h5s.create_simple(shape, most) if shape else h5s.create(h5s.SCALAR)


def storage_of(dataset: Any, job: Job, sink: HeldErrors, conversion: Conversion) -> Storage:
    properties = dataset.get_create_plist()
    if not is_chunked(properties):
        conversion.check_memory(job)
        return flat_output(sink.descriptor, dataset.get_offset() if job.nbytes else 0, job, sink.workspace)

    def write_chunk(box: Box, values: NumpyArray) -> None:
        objects.write_box(dataset, box, values)
        sink.after_chunk()

    chunks = properties.get_chunk()
    conversion.check_memory(job, chunks)
    # The library says what a chunk that is not yet written reads as.
    fill = objects.read_box(dataset, (slice(0, 1),) * len(chunks)) if job.nbytes else None
    return ChunkedStorage(job.dtype, chunks, write=write_chunk, fill=fill)
