"""Writes an HDF5 file from another format's contents."""

import json
import posixpath
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5t

from permutile.cli.files.blocks import default_chunks
from permutile.cli.files.contents import Attributes
from permutile.cli.files.formats import hdf5_datasets as datasets
from permutile.cli.files.formats import hdf5_objects as objects
from permutile.cli.files.formats.hdf5_copy import write_from_hdf5
from permutile.cli.files.formats.names import name_the_nameless, tree_of
from permutile.cli.files.jobs import Conversion, Job
from permutile.cli.files.missing import MARKS
from permutile.cli.files.output import reserve
from permutile.cli.files.progress import Workspace
from permutile.cli.files.transfer import transfer


def write(descriptor: int, conversion: Conversion, workspace: Workspace) -> None:
    if conversion.keeps_format:
        return write_from_hdf5(descriptor, conversion, workspace)
    name_the_nameless(conversion)
    with datasets.new_file(descriptor, workspace) as (file, sink):
        for name, attributes in tree_of(conversion).items():
            owner = f"the group {name!r}" if name else str(conversion.contents.path)
            _set_attributes(file.require_group(name or "/"), attributes, owner, conversion)
        targets = []
        for job in conversion.jobs:
            if (stored_type := datasets.stored_type_for(job, conversion)) is not None:
                dataset = _create(file, job, stored_type, conversion)
                others = job.attributes
                for name in MARKS:
                    if datasets.write_mark(dataset, job, name):
                        del others[name]
                _set_attributes(h5py.Dataset(dataset), others, conversion.label(job.array), conversion)
                targets.append((job, datasets.storage_of(dataset, job, sink, conversion)))
        _name_dimensions(file, conversion.jobs)
        file.flush()
        sink.check()
        reserve(descriptor, file.id.get_filesize())
        workspace.expect(sum(job.nbytes for job, _ in targets))
        for job, target in targets:
            transfer(conversion.contents.path, job, target, workspace)


def _create(file: Any, job: Job, stored_type: Any, conversion: Conversion) -> Any:
    chunks = job.chunks
    if job.array.compressed and not chunks:
        chunks = default_chunks(job.shape, job.dtype.itemsize, conversion.request.memory)
    properties = datasets.creation_properties(job, chunks, job.shape)
    if job.array.compressed and datasets.is_chunked(properties):
        properties.set_deflate(datasets.GZIP_LEVEL)
    naming = h5p.create(h5p.LINK_CREATE)
    naming.set_char_encoding(h5t.CSET_UTF8)
    space = datasets.space_for(job.shape, job.shape)
    return h5d.create(file.id, job.name.encode(), stored_type, space, dcpl=properties, lcpl=naming)


def _set_attributes(owner: Any, attributes: Attributes, label: str, conversion: Conversion) -> None:
    for name, value in attributes.items():
        try:
            if name in (*objects.PER_AXIS, objects.SCALE_USERS) or "\0" in name:
                raise ValueError(name)
            array = np.array(value)
            if array.dtype.kind == "U":
                array = np.array(value, h5py.string_dtype())
            # NumPy would make text of [1, "a"], and round an integer that stands beside a float.
            if array.tolist() != value and json.dumps(array.tolist()) != json.dumps(value):
                raise ValueError(name)
            owner.attrs[name] = array
        except (TypeError, ValueError, OSError, RuntimeError):
            conversion.lose(
                f"the attribute {name!r} of {label}, which is not plain text, a number or an array of those"
            )


def _name_dimensions(file: Any, jobs: list[Job]) -> None:
    """Each name becomes a label. An array that is named after its one axis becomes that axis's scale."""
    names = {job.name: job.dimension_names or () for job in jobs}
    scales = {path for path, own in names.items() if own == (posixpath.basename(path),)}
    for path in scales:
        if not {"CLASS", "NAME"} & set(file[path].attrs):
            file[path].make_scale(posixpath.basename(path))
    for path, own in names.items():
        for axis, name in enumerate(own):
            if not name:
                continue
            dataset, scale = file[path], posixpath.join(posixpath.dirname(path), name)
            dataset.dims[axis].label = name
            if path not in scales and scale in scales and file[scale].is_scale:
                dataset.dims[axis].attach_scale(file[scale])
