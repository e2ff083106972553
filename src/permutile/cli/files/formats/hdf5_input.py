"""Reads an HDF5 file. Links to other files, external storage and virtual datasets are never followed."""

import os
import posixpath
import resource
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5r, h5s, h5t, h5z

from permutile.arrays.host import NumpyArray
from permutile.axes import check_size
from permutile.cli.files.blocks import Box, boxes, default_chunks, whole
from permutile.cli.files.contents import (
    METADATA_LIMIT,
    MOST_OBJECTS,
    Attributes,
    ChunkedStorage,
    Contents,
    FlatStorage,
    Storage,
    StoredArray,
    check_limit,
    dense_view,
    library_errors,
    opened,
)
from permutile.cli.files.formats import hdf5_objects as objects
from permutile.cli.files.formats.hdf5_objects import Attribute, Link
from permutile.cli.files.missing import FILL_VALUE
from permutile.cli.files.progress import Workspace
from permutile.errors import ArgumentError

PATIENCE = 3  # seconds of the processor's time for one object's metadata, after which the library is stuck
VARIABLE_BYTES = 4096  # This is a guess at an element of no fixed size, for reading such elements in pieces.
PIECE_MEMORY = 64 << 20


@dataclass
class ObjectGraph:
    """All objects of the file, by identity."""

    file: Any
    descriptor: int
    handles: dict[Any, Any] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    paths: dict[Any, str] = field(default_factory=dict)  # An object that is left out has none.
    attributes: dict[Any, list[Attribute]] = field(default_factory=dict)

    def target_of(self, reference: Any) -> Any:
        return objects.identity(h5r.dereference(reference, self.file.id)) if reference else None


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with opened(path, ".h5") as descriptor:
        if not h5py.is_hdf5(path):
            raise ArgumentError(f"{path} is not an HDF5 file")
        _rehearse(path, descriptor)
        with _open(path) as file:
            yield _survey(path, ObjectGraph(file, descriptor), lambda: None)


def _open(path: Path) -> Any:
    return h5py.File(path, "r", driver="sec2", rdcc_nbytes=0)  # Each chunk is read once, so none is cached.


def _rehearse(path: Path, descriptor: int) -> None:
    """Damaged metadata can crash the HDF5 library or hang it, so a child process reads it first."""
    with warnings.catch_warnings(action="ignore"):  # The child takes no lock that another thread may hold.
        child = os.fork()
    if not child:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for number in (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGBUS):
                signal.signal(number, signal.SIG_DFL)
            _read_all_but_plain_data(path, descriptor, lambda: signal.setitimer(signal.ITIMER_PROF, PATIENCE))
        finally:
            os._exit(0)  # An ordinary error is met again by the parent, which reports it.
    try:
        status = os.waitpid(child, 0)[1]
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    if status:
        outcome = "never finishes" if os.WTERMSIG(status) == signal.SIGPROF else "crashes on"
        raise ArgumentError(f"{path} is damaged: the HDF5 library {outcome} reading it")


def _read_all_but_plain_data(path: Path, descriptor: int, alive: Callable[[], object]) -> None:
    alive()
    with _open(path) as file:
        graph = ObjectGraph(file, descriptor)
        for array in _survey(path, graph, alive).arrays:
            dataset = graph.handles[array.native]
            if dataset.get_create_plist().get_layout() == h5d.CHUNKED:
                dataset.chunk_iter(lambda _: (alive(), None)[1])
            if objects.is_variable(dataset.get_type()):
                for box in pieces(dataset):
                    alive()
                    objects.read_box(dataset, box)


def pieces(dataset: Any) -> Iterator[Box]:
    """Boxes of a modest size that cover all that is stored of a dataset."""
    if not dataset.get_storage_size():
        return
    properties = dataset.get_create_plist()
    if properties.get_layout() != h5d.CHUNKED:
        yield from boxes(whole(dataset.shape), default_chunks(dataset.shape, VARIABLE_BYTES, PIECE_MEMORY))
        return
    origins: list[tuple[int, ...]] = []
    dataset.chunk_iter(lambda chunk: origins.append(chunk.chunk_offset))
    for origin in origins:
        sides = zip(origin, properties.get_chunk(), dataset.shape, strict=True)
        yield tuple(slice(start, min(start + step, extent)) for start, step, extent in sides)


def _survey(path: Path, graph: ObjectGraph, alive: Callable[[], object]) -> Contents:
    contents, root = Contents(path, "HDF5", native=graph), h5g.open(graph.file.id, b"/")
    graph.paths[objects.identity(root)] = ""
    aliases: dict[Any, list[str]] = {}
    for link in objects.links_below(root, graph.handles):
        alive()
        check_limit(path, len(graph.links), MOST_OBJECTS, "links")
        if link.kind != h5l.TYPE_HARD or link.target in graph.paths:
            contents.peculiar.append(f"the link {link.path!r} in {path}")
            aliases.setdefault(link.target, []).append(link.path)
        elif _is_elsewhere(graph.handles[link.target]):
            contents.unreadable.append(
                f"{link.path!r} in {path}, whose data is in other files, which are never read"
            )
            continue
        else:
            graph.paths[link.target] = link.path
            if graph.handles[link.parent].get_comment(link.name):
                contents.peculiar.append(f"the comment on {link.path!r} in {path}")
        graph.links.append(link)
    if graph.file.userblock_size:
        contents.peculiar.append(f"the user block of {path}")

    metadata_bytes = 0
    for key, name in graph.paths.items():
        alive()
        handle = graph.handles[key]
        graph.attributes[key] = list(objects.attributes_of(handle))
        metadata_bytes += sum(each.value.nbytes for each in graph.attributes[key] if each.value is not None)
        check_limit(path, metadata_bytes, METADATA_LIMIT, "bytes of attributes")
        if isinstance(handle, h5d.DatasetID):
            contents.arrays.append(_array(contents, key))
            contents.arrays[-1].aliases = aliases.get(key, [])
        elif isinstance(handle, h5g.GroupID):
            contents.groups[name] = _portable(contents, key)
        else:
            contents.peculiar.append(f"the named type {name!r} in {path}")
    return contents


def _is_elsewhere(handle: Any) -> bool:
    if not isinstance(handle, h5d.DatasetID):
        return False
    properties = handle.get_create_plist()
    return bool(properties.get_layout() == h5d.VIRTUAL or properties.get_external_count())


def filters_of(dataset: Any) -> list[int]:
    properties = dataset.get_create_plist()
    return [properties.get_filter(k)[0] for k in range(properties.get_nfilters())]


def _array(contents: Contents, key: Any) -> StoredArray:
    graph = contents.native
    dataset, name = graph.handles[key], graph.paths[key]
    stored_type, properties, filters = dataset.get_type(), dataset.get_create_plist(), filters_of(dataset)
    found = objects.numpy_type(stored_type)
    dtype = np.dtype(f"V{stored_type.get_size()}") if found is None else np.lib.format.drop_metadata(found)
    shape = dataset.shape or ()
    check_size(shape, dtype)
    chunks = properties.get_chunk() if properties.get_layout() == h5d.CHUNKED else None

    def read_chunk(box: Box, out: NumpyArray) -> None:
        with library_errors(
            f"{name!r} in {contents.path} has a damaged chunk at {tuple(s.start for s in box)}"
        ):
            raw = out.view(f"V{dtype.itemsize}")
            if raw.flags.c_contiguous:
                dataset.read(*objects.selections(dataset, box), raw, mtype=stored_type)
            else:
                raw[...] = objects.read_box(dataset, box)

    def storage(workspace: Workspace) -> nullcontext[Storage]:
        if properties.get_layout() == h5d.CONTIGUOUS and dataset.get_storage_size():
            return nullcontext(FlatStorage(graph.descriptor, dense_view(dataset.get_offset(), shape, dtype)))
        unit = chunks or default_chunks(shape, dtype.itemsize, workspace.memory)
        return nullcontext(ChunkedStorage(dtype, unit, read=read_chunk))

    array = StoredArray(
        name, shape, dtype, storage, _portable(contents, key, dtype.kind == "c"), chunks=chunks, native=key
    )
    array.dimension_names = _dimension_names(contents, key, len(shape))
    array.compressed = bool(set(filters) - {h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32})
    if objects.is_variable(stored_type):
        array.unreadable = "its elements have no fixed size, or are references"
    elif dataset.get_space().get_simple_extent_type() == h5s.NULL:
        array.unreadable = "it has no shape"
    elif missing := [number for number in filters if not h5z.filter_avail(number)]:
        array.unreadable = (
            f"it needs HDF5's filter {missing[0]}; set HDF5_PLUGIN_PATH to where that is installed"
        )
    elif found is None or _has_enumeration(found):
        array.peculiar = "its type is an enumeration, or another that only HDF5 has"
    if found is not None and properties.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        array.fill = np.zeros((), dtype)
        array.fill[()] = h5py.Dataset(dataset).fillvalue
    if not array.unreadable and properties.get_layout() == h5d.CONTIGUOUS and dataset.get_storage_size():
        end = dataset.get_offset() + array.nbytes
        if dataset.get_storage_size() < array.nbytes or end > os.fstat(graph.descriptor).st_size:
            raise ArgumentError(f"{contents.path} is damaged: {name!r} has less data than its shape needs")
    return array


def _has_enumeration(dtype: Any) -> bool:
    members = [dtype[name].base for name in dtype.names or ()]
    return h5py.check_enum_dtype(dtype) is not None or any(map(_has_enumeration, members))


def _dimension_names(contents: Contents, key: Any, rank: int) -> tuple[str | None, ...] | None:
    """An axis is named by its label, or after its scale. Other formats tie a scale by that name."""
    graph, names = contents.native, list[str | None]([None] * rank)
    values = {objects.text_of(each.name): each for each in graph.attributes[key]}
    for per_axis in objects.PER_AXIS:
        if per_axis in values and np.shape(values[per_axis].value) != (rank,):
            raise ValueError(f"the {per_axis} of {graph.paths[key]!r} does not match its axes")
    if objects.LABELS in values:
        names = [label or None for label in _as_json(values[objects.LABELS])]
    if rank == 1 and _is_scale(values):
        names[0] = names[0] or posixpath.basename(graph.paths[key])
    for axis, references in enumerate(values[objects.SCALES].value if objects.SCALES in values else ()):
        for reference in references:
            scale = posixpath.basename(graph.paths.get(graph.target_of(reference), ""))
            names[axis] = names[axis] or scale or None
            if names[axis] != scale:
                contents.peculiar.append(
                    f"the tie of {graph.paths[key]!r} in {contents.path} to its scale {scale!r}"
                )
    return tuple(names) if any(names) or not rank else None


def _is_scale(attributes: dict[str, Attribute]) -> bool:
    value = attributes["CLASS"].value if "CLASS" in attributes else None
    return value is not None and value.tobytes().startswith(b"DIMENSION_SCALE")


def _portable(contents: Contents, key: Any, is_complex: bool = False) -> Attributes:
    """The attributes that other formats can hold. The rest are noted as peculiar."""
    graph, found = contents.native, {}
    attributes = {objects.text_of(each.name): each for each in graph.attributes[key]}
    scale = _is_scale(attributes)
    for name, attribute in attributes.items():
        if name in (*objects.PER_AXIS, objects.SCALE_USERS) or (scale and name == "CLASS"):
            continue
        try:
            value = _as_json(attribute, may_be_complex=is_complex and name == FILL_VALUE)
        except ValueError:
            contents.peculiar.append(
                f"the attribute {name!r} of {graph.paths[key] or '/'!r} in {contents.path}"
            )
            continue
        if not (scale and name == "NAME" and value in ("", posixpath.basename(graph.paths[key]))):
            found[name] = value
    return found


def _as_json(attribute: Attribute, *, may_be_complex: bool = False) -> Any:
    """Raises ValueError for anything but text, numbers and truth values, and arrays of those."""
    value, is_text = attribute.value, isinstance(attribute.type, h5t.TypeStringID)
    if value is None:
        raise ValueError
    if not objects.is_variable(attribute.type):
        dtype = objects.numpy_type(attribute.type)
        if dtype is None or _has_enumeration(dtype):
            raise ValueError
        most_bytes = 8 if dtype.kind in "biuf" else 16 if dtype.kind == "c" and may_be_complex else 0
        if not is_text and dtype.itemsize > most_bytes:
            raise ValueError
        value = value.view(dtype)
    elif not is_text:
        raise ValueError
    if is_text:
        return (
            np.array([bytes(text or b"").decode() for text in value.flat], object)
            .reshape(value.shape)
            .tolist()
        )
    return value.tolist()
