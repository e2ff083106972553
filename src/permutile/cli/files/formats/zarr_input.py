"""Reads a Zarr store of version 2 or 3.

The folder is listed here, and `zarr` is given one array at a time, after its codecs have been looked at. So
no link leads out of the store, no codec unpickles, and stale consolidated metadata hides nothing.
"""

import json
import re
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.storage import LocalStore, StorePath

from permutile.arrays.host import NumpyArray
from permutile.axes import check_size, normalise_shape
from permutile.cli.files.blocks import Box
from permutile.cli.files.contents import (
    METADATA_LIMIT,
    MOST_OBJECTS,
    ChunkedStorage,
    Contents,
    StoredArray,
    cause_of,
    check_limit,
    library_errors,
)
from permutile.cli.files.folders import STORE_MARKERS, walk
from permutile.cli.files.formats import zarr_missing
from permutile.cli.files.jobs import listed, parents
from permutile.dtypes import as_dtype
from permutile.errors import ArgumentError

DIMENSIONS = "_ARRAY_DIMENSIONS"  # This attribute is where xarray keeps dimension names in version 2.
DOCUMENTS = (*STORE_MARKERS, ".zattrs", ".zmetadata")
COMPRESSORS = {"blosc", "bz2", "gzip", "lz4", "lzma", "pcodec", "zfpy", "zlib", "zstd"}
# No other codec is run. Among them are `pickle`, and whatever an installed package has registered.
KNOWN_CODECS = COMPRESSORS | {
    *("bytes", "transpose", "sharding_indexed", "shuffle", "packbits"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "quantize"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
}
_CHUNK_KEY = re.compile(r"(c|[0-9]+)([./][0-9]+)*")


@dataclass
class StoreListing:
    documents: dict[str, Any] = field(default_factory=dict)  # The JSON files are parsed, by relative name.
    other_files: list[str] = field(default_factory=list)
    key_forms: dict[str, set[str]] = field(
        default_factory=dict
    )  # Each array has its keys, with 0 for numbers.
    stored_bytes: dict[str, int] = field(
        default_factory=dict
    )  # Each array has the size of its chunks' files.


class ZarrArray(NamedTuple):
    document: dict[str, Any]
    opened: Any  # It is None if the array cannot be read.


def within(node: str, name: str) -> str:
    return f"{node}/{name}" if node else name


def is_chunk_key(name: str) -> bool:
    return bool(_CHUNK_KEY.fullmatch(name))


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    if not path.is_dir():
        raise ArgumentError(
            f"{path} is a file, and a Zarr store is a folder; if it is zipped, unzip it first"
        )
    listing = _list(path)
    documents = listing.documents
    if not any(marker in documents for marker in STORE_MARKERS):
        raise ArgumentError(f"{path} is not a Zarr store: it has none of {', '.join(STORE_MARKERS)}")
    version = 3 if "zarr.json" in documents else 2
    contents = Contents(path, f"Zarr {version}", native=listing)
    # zarr warns of what other programs may not understand, which is nothing that this user can change.
    with warnings.catch_warnings(action="ignore"):
        for name, document in sorted(documents.items(), key=lambda item: item[0].split("/")[:-1]):
            node, _, base = name.rpartition("/")
            if base not in STORE_MARKERS:
                continue
            if (base == "zarr.json") != (version == 3):
                raise ArgumentError(
                    f"{path} mixes Zarr 2 and Zarr 3: it is {contents.format}, and has {name}"
                )
            attributes = (
                document.get("attributes") if version == 3 else documents.get(within(node, ".zattrs"))
            )
            if not isinstance(attributes or {}, dict):
                raise ArgumentError(f"{path / node} is damaged: its attributes are not a JSON object")
            if _is_array(base, document):
                contents.arrays.append(_array(contents, node, document, dict(attributes or {})))
            elif document.get("zarr_format") == version and (
                version == 2 or document["node_type"] == "group"
            ):
                contents.groups |= {parent: {} for parent in parents(node) if parent not in contents.groups}
                contents.groups[node] = attributes or {}
            else:
                raise ArgumentError(f"{path / name} is damaged: it describes neither an array nor a group")
        if others := [name for name in listing.other_files if not name.endswith(".DS_Store")]:
            contents.peculiar.append(f"the other files in {path} ({listed(others)})")
        yield contents


def _is_array(base: str, document: dict[str, Any]) -> bool:
    return base == ".zarray" or (base == "zarr.json" and document["node_type"] == "array")


def _list(path: Path) -> StoreListing:
    listing, metadata_bytes = StoreListing(), 0
    for name, status in _files(path):
        node, _, base = name.rpartition("/")
        if base in DOCUMENTS:
            metadata_bytes += status.st_size
            check_limit(path, metadata_bytes, METADATA_LIMIT, "bytes of metadata")
            check_limit(path, len(listing.documents), 2 * MOST_OBJECTS, "files of metadata")
            with library_errors(f"{path / name} is damaged"):
                document = listing.documents[name] = json.loads((path / name).read_bytes())
                if not isinstance(document, dict):
                    raise ValueError("it is not a JSON object")
                if _is_array(base, document):
                    listing.stored_bytes[node], listing.key_forms[node] = 0, set()
    for name, status in _files(path):
        owner = next((node for node in ("", *parents(name)) if node in listing.stored_bytes), None)
        if owner is not None and is_chunk_key(key := name.removeprefix(within(owner, ""))):
            listing.stored_bytes[owner] += status.st_size
            listing.key_forms[owner].add(re.sub("[0-9]+", "0", key))
        elif name not in listing.documents:
            listing.other_files.append(name)
            check_limit(path, len(listing.other_files), MOST_OBJECTS, "files that belong to no array")
        elif owner is not None and name.rpartition("/")[0] != owner:
            raise ArgumentError(f"{path} is damaged: {name} is inside an array")
    return listing


def _files(path: Path) -> Iterator[tuple[str, Any]]:
    for name, status in walk(path):
        if stat.S_ISLNK(status.st_mode):
            raise ArgumentError(
                f"{path / name} is a symbolic link, and those are never followed inside a store; "
                "if you trust it, copy the store with cp -RL"
            )
        if stat.S_ISREG(status.st_mode):
            yield name, status
        elif not stat.S_ISDIR(status.st_mode):
            raise ArgumentError(f"{path / name} is a pipe or a device, which no Zarr store has")


def codec_names(description: Any) -> Iterator[str]:
    """Of all codecs in a part of an array's document, those within shards too."""
    if isinstance(description, str):
        yield description.removeprefix("numcodecs.")
    elif isinstance(description, list | tuple):
        for item in description:
            yield from codec_names(item)
    elif isinstance(description, dict):
        # zarr lets an "id" in a codec's configuration override its name.
        for key in ("name", "id", "codecs", "index_codecs", "configuration"):
            yield from codec_names(description.get(key))


def _array(
    contents: Contents, node: str, document: dict[str, Any], attributes: dict[str, Any]
) -> StoredArray:
    path, version = contents.path, int(contents.format[-1])
    codecs = set(codec_names([document.get(key) for key in ("codecs", "filters", "compressor")]))

    def unreadable(reason: str) -> StoredArray:
        def never(_: object) -> Any:
            raise AssertionError(reason)

        return StoredArray(
            node, (0,), np.dtype("u1"), never, unreadable=reason, native=ZarrArray(document, None)
        )

    if codecs & {"vlen-utf8", "vlen-bytes", "vlen-array"}:
        return unreadable("its elements have no fixed size")
    if unknown := sorted(codecs - KNOWN_CODECS):
        return unreadable(f"its codec {unknown[0]!r} is one that permutile never runs")
    if document.get("storage_transformers"):
        return unreadable("it has a storage transformer")
    try:
        if document["zarr_format"] != version:
            raise ValueError(f"it is not of version {version}")
        array = zarr.Array.from_dict(StorePath(LocalStore(path / node, read_only=True)), document)
        dtype, shape, chunks = (
            as_dtype(array.dtype),
            normalise_shape(array.shape),
            normalise_shape(array.chunks),
        )
        check_size(shape, dtype)
        if 0 in chunks and 0 not in shape:
            raise ValueError("its chunks are empty")
        fill = fill_of(array)
    except Exception as error:  # Either it is damaged, or it uses an extension. It can still be copied.
        return unreadable(f"zarr cannot read its metadata: {cause_of(error)}")

    # zarr would take such chunks for missing, and give the fill value in place of their data.
    if strays := contents.native.key_forms[node] - {array.metadata.encode_chunk_key((0,) * len(shape))}:
        return unreadable(f"it has chunks named like {min(strays)}, which its metadata does not lead to")

    names = document.get("dimension_names") if version == 3 else attributes.get(DIMENSIONS)
    # A scalar has no axis to name, but xarray still gives it a mark for missing data.
    if version == 3 and not shape:
        names = []
    named = (
        isinstance(names, list) and len(names) == len(shape) and all(isinstance(n, str | None) for n in names)
    )
    if named and version == 2:
        del attributes[DIMENSIONS]
    if named:
        zarr_missing.decode(attributes, dtype, fill, version)

    def read_chunk(box: Box, out: NumpyArray) -> None:
        with library_errors(f"{path / node} has a damaged chunk at {tuple(side.start for side in box)}"):
            array.get_basic_selection(box, out=default_buffer_prototype().nd_buffer.from_numpy_array(out))

    chunks = tuple(max(extent, 1) for extent in chunks)
    storage = ChunkedStorage(dtype, chunks, read=read_chunk)
    return StoredArray(
        node,
        shape,
        dtype,
        lambda _: nullcontext(storage),
        attributes,
        dimension_names=tuple(names or ()) if named else None,
        chunks=chunks,
        fill=fill,
        compressed=bool(codecs & COMPRESSORS),
        native=ZarrArray(document, array),
    )


def fill_of(array: Any) -> NumpyArray | None:
    if array.fill_value is None:
        return None
    fill = np.zeros((), array.dtype)
    fill[()] = array.fill_value
    return fill
