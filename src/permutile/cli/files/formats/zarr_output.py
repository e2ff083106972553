"""Writes a Zarr store.

`zarr` encodes the metadata and the chunks into a dictionary, and they are saved from there. So every name
becomes a path in one place, and no thread of the library is still writing when a failed output is removed.
"""

import copy
import json
import math
import os
import stat
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BytesCodec
from zarr.storage import MemoryStore, StorePath

from permutile.arrays.host import NumpyArray
from permutile.cli.files.blocks import Box, default_chunks
from permutile.cli.files.contents import ChunkedStorage, cause_of, failing_to
from permutile.cli.files.dimensions import name_every_axis
from permutile.cli.files.folders import walk
from permutile.cli.files.formats import zarr_missing
from permutile.cli.files.formats.names import name_the_nameless, tree_of
from permutile.cli.files.formats.zarr_input import (
    DIMENSIONS,
    DOCUMENTS,
    codec_names,
    fill_of,
    is_chunk_key,
    within,
)
from permutile.cli.files.jobs import Conversion, Job, parents
from permutile.cli.files.missing import FILL_VALUE
from permutile.cli.files.progress import Workspace
from permutile.cli.files.transfer import transfer
from permutile.dtypes import native
from permutile.errors import ArgumentError

PIECE_BYTES = 1 << 20  # of a file that is copied
# These treat each element alone, so values that have passed through them pass again unchanged, in any order.
ELEMENTWISE_FILTERS = {"astype", "bitround", "fixedscaleoffset", "packbits", "quantize", "shuffle"}
Documents = dict[str, Any]


def write(folder: Path, conversion: Conversion, workspace: Workspace) -> None:
    with warnings.catch_warnings(action="ignore"):  # zarr warns of types that are not yet in its standard.
        version = int(conversion.format[-1])
        documents = (
            _carried_documents(conversion) if conversion.keeps_format else _groups(conversion, version)
        )
        targets = []
        for job in conversion.jobs:
            if (job.chosen or not conversion.keeps_format) and (made := _lay_out(job, conversion, version)):
                documents |= {within(job.name, base): document for base, document in made.items()}
                targets.append((job, _storage(folder, job, made, conversion, workspace)))
        _consolidate(documents, conversion, version)

        workspace.expect(sum(job.nbytes for job, _ in targets))
        for name, document in documents.items():
            with _create(folder, name) as file:
                file.write(json.dumps(document, indent=2).encode())
        if conversion.keeps_format:
            _copy_the_rest(folder, conversion, workspace)
        for job, target in targets:
            transfer(conversion.contents.path, job, target, workspace)


def _carried_documents(conversion: Conversion) -> Documents:
    if any(job.name != job.array.name for job in conversion.jobs):
        raise ArgumentError(f"{conversion.contents.path} is one array with no name, and stays so; drop --key")
    return copy.deepcopy(dict(conversion.contents.native.documents))


def _groups(conversion: Conversion, version: int) -> Documents:
    if [job.name for job in conversion.jobs] == [""]:
        return {}
    name_the_nameless(conversion)
    documents: Documents = {}
    for name, attributes in tree_of(conversion, DOCUMENTS).items():
        made: dict[str, Any] = {}
        zarr.create_group(MemoryStore(made), zarr_format=version, attributes=attributes)
        documents |= {within(name, base): json.loads(text.to_bytes()) for base, text in made.items()}
    return documents


def _lay_out(job: Job, conversion: Conversion, version: int) -> Documents | None:
    """The array's documents, or None if it is left out."""
    attributes, names = job.attributes, name_every_axis(job, conversion)
    if version == 2 and names is not None:
        attributes[DIMENSIONS] = list(names)
    fill = job.fill
    if _translates_mark(job, conversion):
        fill = zarr_missing.encode(attributes, job.dtype, fill, version)
    chunks = job.chunks or default_chunks(job.shape, job.dtype.itemsize, conversion.request.memory)
    options: dict[str, Any] = {"compressors": "auto" if job.array.compressed else None, "filters": None}
    if conversion.keeps_format:
        options = _carried_options(job, chunks, conversion)
    if version == 3:
        options["dimension_names"] = names
        options["serializer"] = BytesCodec(endian="big" if job.dtype.byteorder == ">" else "little")
    if job.dtype.type.__module__ != "numpy":
        conversion.lose_array(job, f"Zarr has no type for {job.dtype} elements; cast them with --dtype")
        return None
    made: dict[str, Any] = {}
    try:
        zarr.create_array(
            MemoryStore(made),
            shape=job.shape,
            dtype=job.dtype,
            chunks=chunks,
            fill_value=None if fill is None else fill[()],
            order="C" if version == 2 else None,
            zarr_format=version,
            attributes=attributes,
            **options,
        )
        documents = {base: json.loads(text.to_bytes()) for base, text in made.items()}
        stored = _open(documents, {}).dtype
        if stored != job.dtype and (job.dtype.names or stored != native(job.dtype)):
            raise ValueError(f"they would be read back as {stored}")
    except Exception as error:
        conversion.lose_array(
            job, f"{conversion.format} cannot store {job.dtype} elements: {cause_of(error)}"
        )
        return None
    if conversion.keeps_format:  # Fields that zarr does not know are kept too.
        base = "zarr.json" if version == 3 else ".zarray"
        documents[base] = job.array.native.document | documents[base]
        _note_stale_axes(job, conversion)
    return documents


def _translates_mark(job: Job, conversion: Conversion) -> bool:
    """Whether the mark of missing data is written in xarray's form, as it is for an array with named axes.

    A complex mark gets that form in any array, since JSON cannot hold it as it is.
    """
    if conversion.keeps_format and conversion.format == "Zarr 2":
        written = conversion.contents.native.documents.get(within(job.array.name, ".zattrs"), {})
        if FILL_VALUE in written:  # Some programs give both the attribute and a fill value, and both stay.
            return False
    return job.dimension_names is not None or (job.dtype.kind == "c" and FILL_VALUE in job.attributes)


def _carried_options(job: Job, chunks: tuple[int, ...], conversion: Conversion) -> dict[str, Any]:
    source, recast = job.array.native.opened, job.dtype != job.array.dtype

    def kept(codecs: Any, suits: Any) -> list[Any]:
        found = []
        for codec in codecs:
            config = codec.get_config() if hasattr(codec, "get_config") else codec.to_dict()
            name = next(codec_names(config))
            if suits(name, config.get("configuration", config)):
                found.append(codec)
            elif name != "transpose":  # That is a memory order, and a changed array is in C order.
                label = conversion.label(job.array)
                conversion.notes.append(
                    f"{label} is stored without its {name} codec, which could alter it now"
                )
        return found

    def filter_suits(name: str, config: dict[str, Any]) -> bool:
        exact_delta = (
            name == "delta" and job.dtype.kind in "iu" and config.get("astype") in (None, config["dtype"])
        )
        return not recast and (name in ELEMENTWISE_FILTERS or exact_delta)

    def compressor_suits(name: str, _: dict[str, Any]) -> bool:
        return name not in ("zfpy", "delta") and not (recast and name in {"pcodec", *ELEMENTWISE_FILTERS})

    options: dict[str, Any] = {
        "filters": kept(source.filters, filter_suits) or None,
        "compressors": kept(source.compressors, compressor_suits) or None,
    }
    if conversion.format == "Zarr 2":
        return options | {
            "chunk_key_encoding": {"name": "v2", "separator": source.metadata.dimension_separator}
        }
    kept([source.serializer], lambda name, _: name == "bytes")
    if source.shards:
        followed = job.follow(tuple(source.shards))
        options["shards"] = tuple(
            math.ceil(shard / chunk) * chunk for shard, chunk in zip(followed, chunks, strict=True)
        )
    return options | {"chunk_key_encoding": source.metadata.chunk_key_encoding}


def _note_stale_axes(job: Job, conversion: Conversion) -> None:
    """OME-Zarr describes the axes of several arrays at once, in a group above them."""
    for group in ("", *parents(job.name)):
        described = {"multiscales", "ome"} & set(conversion.contents.groups.get(group, ()))
        if described and job.origins != tuple(range(len(job.array.shape))):
            where = conversion.request.target / group
            conversion.notes.append(
                f"the attribute {min(described)!r} of {where} still describes the earlier axes"
            )


def _open(documents: Documents, encoded: dict[str, Any]) -> Any:
    document = documents.get("zarr.json") or documents[".zarray"]
    array = zarr.Array.from_dict(StorePath(MemoryStore(encoded)), document)
    # zarr's own test for an empty chunk takes any NaN for any other.
    return array.with_config({"write_empty_chunks": True})


def _storage(
    folder: Path, job: Job, documents: Documents, conversion: Conversion, workspace: Workspace
) -> ChunkedStorage:
    encoded: dict[str, Any] = {}
    array = _open(documents, encoded)
    unit = tuple(array.shards or array.chunks)
    conversion.check_memory(job, unit)

    def write_chunk(box: Box, values: NumpyArray) -> None:
        array[box] = values
        while encoded:
            key, data = encoded.popitem()
            with _create(folder, within(job.name, key)) as file:
                workspace.flusher.start(file.fileno(), 0, file.write(data.as_numpy_array().data))

    fill = fill_of(array)
    return ChunkedStorage(
        job.dtype, unit, write=write_chunk, fill=None if fill is None else np.asarray(fill, job.dtype)
    )


def _consolidate(documents: Documents, conversion: Conversion, version: int) -> None:
    """Wherever the input kept a summary of the metadata below a group, the output has a fresh one."""
    if not conversion.contents.format.startswith("Zarr"):
        return
    groups = [
        name.rpartition("/")[0]
        for name, document in conversion.contents.native.documents.items()
        if name.rpartition("/")[2] == ".zmetadata"
        or (name.endswith("zarr.json") and document.get("consolidated_metadata"))
    ]
    for group in groups:
        prefix = within(group, "")
        below = {
            name.removeprefix(prefix): each for name, each in documents.items() if name.startswith(prefix)
        }
        if version == 2:
            summary = {name: each for name, each in below.items() if not name.endswith(".zmetadata")}
            documents[f"{prefix}.zmetadata"] = {"metadata": summary, "zarr_consolidated_format": 1}
        elif "zarr.json" in below:
            summary = {
                name.removesuffix("/zarr.json"): {
                    k: v for k, v in each.items() if k != "consolidated_metadata"
                }
                for name, each in below.items()
                if name.endswith("/zarr.json")
            }
            below["zarr.json"]["consolidated_metadata"] = {
                "kind": "inline",
                "must_understand": False,
                "metadata": summary,
            }


def _copy_the_rest(folder: Path, conversion: Conversion, workspace: Workspace) -> None:
    """The chunks of arrays that were not chosen are copied as they are stored, and so are stray files."""
    source, listing = conversion.contents.path, conversion.contents.native
    unchanged = [job.name for job in conversion.jobs if not job.chosen]
    workspace.expect(sum(listing.stored_bytes[name] for name in unchanged))

    def copy_file(name: str, *, counted: bool) -> None:
        with failing_to("read", source / name):
            descriptor = os.open(source / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb") as original, _create(folder, name) as file:
            while piece := original.read(PIECE_BYTES):
                workspace.advance(file.write(piece) * counted)

    for name in listing.other_files:
        copy_file(name, counted=False)
    for node in unchanged:
        for key, status in walk(source / node):
            if stat.S_ISREG(status.st_mode) and is_chunk_key(key):
                copy_file(within(node, key), counted=True)


def _create(folder: Path, name: str) -> Any:
    assert not {"", ".", ".."} & set(name.split("/")), f"{name} would leave the store"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return open(folder / name, "xb")  # Two names that one file system takes for the same are an error.
