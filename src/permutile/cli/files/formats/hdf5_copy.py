"""Writes an HDF5 file from another one, with all that only HDF5 has: links, references, scales, named types.

Every object is made first, then the attributes, which may refer to any of them, and last the data.
"""

import functools
import os
import secrets
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5p, h5r, h5s, h5t, h5z

from permutile.arrays.host import NumpyArray
from permutile.cli.files.formats import hdf5_datasets as datasets
from permutile.cli.files.formats import hdf5_objects as objects
from permutile.cli.files.formats.hdf5_input import ObjectGraph, filters_of, pieces
from permutile.cli.files.formats.hdf5_objects import Link
from permutile.cli.files.jobs import Conversion, Job
from permutile.cli.files.output import reserve, write_at
from permutile.cli.files.progress import Workspace
from permutile.cli.files.transfer import transfer

# These lose nothing and suit any shape and type. In a changed array, gzip stands in for the others.
GENERAL_FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_LZF)
PIECE_BYTES = 1 << 20


def write_from_hdf5(descriptor: int, conversion: Conversion, workspace: Workspace) -> None:
    graph: ObjectGraph = conversion.contents.native
    user_block = graph.file.userblock_size
    in_order = bool(h5g.open(graph.file.id, b"/").get_create_plist().get_link_creation_order())
    with datasets.new_file(descriptor, workspace, userblock_size=user_block, track_order=in_order) as (
        file,
        sink,
    ):
        twin = _Twin(file, sink, conversion, workspace)
        twin.make_objects()
        twin.copy_attributes()
        file.flush()
        sink.check()
        reserve(descriptor, file.id.get_filesize())
        for step in twin.data_steps:
            step()
    for at in range(0, user_block, PIECE_BYTES):
        write_at(
            descriptor, memoryview(os.pread(graph.descriptor, min(PIECE_BYTES, user_block - at), at)), at
        )


class _Twin:
    def __init__(
        self, file: Any, sink: datasets.HeldErrors, conversion: Conversion, workspace: Workspace
    ) -> None:
        self.file, self.sink, self.conversion, self.workspace = file, sink, conversion, workspace
        self.graph: ObjectGraph = conversion.contents.native
        self.jobs = {job.array.native: job for job in conversion.jobs}
        self.made = {
            next(iter(self.graph.paths)): h5g.open(file.id, b"/")
        }  # The keys are the input's identities.
        self.data_steps: list[Callable[[], None]] = []

    def make_objects(self) -> None:
        # A dataset may come before the named type that it uses, and h5py makes no such type without a name.
        named_types = [key for key, handle in self.graph.handles.items() if isinstance(handle, h5t.TypeID)]
        passing_names = {key: secrets.token_hex(16).encode() for key in named_types}
        for key, name in passing_names.items():
            self.made[key] = self.graph.handles[key].copy()
            self.made[key].commit(self.file.id, name)
        for link in self.graph.links:
            self.workspace.stop_if_asked()
            self._make(link)
        for name in passing_names.values():
            del self.file[name]

    def _make(self, link: Link) -> None:
        parent, naming = self.made[link.parent], h5p.create(h5p.LINK_CREATE)
        naming.set_char_encoding(self.graph.handles[link.parent].links.get_info(link.name).cset)
        if link.kind == h5l.TYPE_SOFT:
            parent.links.create_soft(link.name, link.target, lcpl=naming)
        elif link.kind == h5l.TYPE_EXTERNAL:
            parent.links.create_external(link.name, *link.target, lcpl=naming)
        else:
            if link.target not in self.made:
                self.made[link.target] = self._new_object(link.target)
            h5o.link(self.made[link.target], parent, link.name, lcpl=naming)
            if comment := self.graph.handles[link.parent].get_comment(link.name):
                parent.set_comment(link.name, comment)

    def _new_object(self, key: Any) -> Any:
        source = self.graph.handles[key]
        if key in self.jobs:
            job = self.jobs[key]
            return self._changed(job, source) if job.chosen else self._unchanged(job, source)
        earlier, properties = source.get_create_plist(), h5p.create(h5p.GROUP_CREATE)
        properties.set_link_creation_order(earlier.get_link_creation_order())
        properties.set_attr_creation_order(earlier.get_attr_creation_order())
        return h5g.create(self.file.id, None, gcpl=properties)

    def _type(self, stored_type: Any) -> Any:
        named = self.made.get(objects.identity(stored_type)) if stored_type.committed() else None
        return named or stored_type.copy()

    def _changed(self, job: Job, source: Any) -> Any:
        earlier, recast = source.get_create_plist(), job.dtype != job.array.dtype
        stored_type = (
            datasets.stored_type_for(job, self.conversion) if recast else self._type(source.get_type())
        )
        limits = source.get_space().get_simple_extent_dims(True)
        most = tuple(
            job.shape[axis] if origin is None else limits[origin] for axis, origin in enumerate(job.origins)
        )
        properties = datasets.creation_properties(job, job.chunks, most)
        properties.set_attr_creation_order(earlier.get_attr_creation_order())
        if datasets.is_chunked(properties):
            self._carry_filters(job, source, properties)
        else:
            most = job.shape
        dataset = h5d.create(
            self.file.id, None, stored_type, datasets.space_for(job.shape, most), dcpl=properties
        )
        self._move_later(job, dataset)
        return dataset

    def _carry_filters(self, job: Job, source: Any, properties: Any) -> None:
        earlier, filters = source.get_create_plist(), filters_of(source)
        for place, number in enumerate(filters):
            if number in GENERAL_FILTERS:
                _, flags, settings, _ = earlier.get_filter(place)
                properties.set_filter(number, flags, settings if number == h5z.FILTER_DEFLATE else ())
                continue
            label = self.conversion.label(job.array)
            self.conversion.notes.append(f"{label} is stored with gzip in place of HDF5's filter {number}")
            if h5z.FILTER_DEFLATE not in filters and set(filters[:place]) <= set(GENERAL_FILTERS):
                properties.set_deflate(datasets.GZIP_LEVEL)

    def _move_later(self, job: Job, dataset: Any) -> None:
        target = datasets.storage_of(dataset, job, self.sink, self.conversion)
        self.workspace.expect(job.nbytes)
        self.data_steps.append(
            functools.partial(transfer, self.conversion.contents.path, job, target, self.workspace)
        )

    def _unchanged(self, job: Job, source: Any) -> Any:
        properties, variable = source.get_create_plist(), objects.is_variable(source.get_type())
        flat = properties.get_layout() == h5d.CONTIGUOUS and not variable and source.get_storage_size()
        if flat:
            datasets.place_at_once(properties)
        dataset = h5d.create(
            self.file.id, None, self._type(source.get_type()), source.get_space(), dcpl=properties
        )
        if flat:
            self._move_later(job, dataset)
        elif datasets.is_chunked(properties) and not variable:
            self.workspace.expect(source.get_storage_size())
            self.data_steps.append(functools.partial(self._copy_chunks, source, dataset))
        else:  # Among these are references, which may have to be refused, so they are not left for later.
            self.data_steps.insert(0, functools.partial(self._copy_elements, job, source, dataset))
        return dataset

    def _copy_chunks(self, source: Any, dataset: Any) -> None:
        """They stay encoded, so their filters need not even be installed."""
        for box in pieces(source):
            origin = tuple(side.start for side in box)
            skipped_filters, data = source.read_direct_chunk(origin)
            dataset.write_direct_chunk(origin, data, skipped_filters)
            self.sink.after_chunk()
            self.workspace.advance(len(data))

    def _copy_elements(self, job: Job, source: Any, dataset: Any) -> None:
        for box in pieces(source):
            values = objects.read_box(source, box)
            self._redirect(values, self.conversion.label(job.array))
            objects.write_box(dataset, box, values)
            self.sink.check()
            self.workspace.stop_if_asked()

    def _redirect(self, values: NumpyArray, owner: str) -> None:
        """Makes the references among the values lead to the new file's objects."""
        for array, index in objects.references_in(values):
            reference = array[index]
            if not reference:
                continue
            key, is_region = self.graph.target_of(reference), isinstance(reference, h5py.RegionReference)
            if key not in self.made or (is_region and self.jobs[key].chosen):
                self.conversion.lose(f"a reference from {owner} to what is changed or left out")
                array[index] = type(reference)()
            elif is_region:
                region = h5r.get_region(reference, self.graph.file.id)
                array[index] = h5r.create(self.made[key], b".", h5r.DATASET_REGION, region)
            else:
                array[index] = h5r.create(self.made[key], b".", h5r.OBJECT)

    def copy_attributes(self) -> None:
        for key, attributes in self.graph.attributes.items():
            self.workspace.stop_if_asked()
            for attribute in attributes:
                name, value, space = objects.text_of(attribute.name), attribute.value, attribute.space
                if key in self.jobs and name in self.jobs[key].rewritten:
                    datasets.write_mark(self.made[key], self.jobs[key], name)
                    continue
                if value is not None and (followed := self._followed(key, name, value)) is not value:
                    if not followed.size:
                        continue
                    value, space = followed, h5s.create_simple(followed.shape)
                made = h5a.create(self.made[key], attribute.name, self._type(attribute.type), space)
                if value is not None:
                    self._redirect(value, f"the attribute {name!r} of {self.graph.paths[key] or '/'!r}")
                    made.write(value, mtype=objects.blank((), attribute.type)[1])

    def _followed(self, key: Any, name: str, value: NumpyArray) -> NumpyArray:
        """An attribute's value once it has followed the axes that it speaks of. If empty, it is left out."""
        if name == objects.SCALE_USERS and len(value.dtype.names or ()) == 2:
            return self._followed_users(value)
        job = self.jobs.get(key)
        if not job or not job.chosen or name not in objects.PER_AXIS:
            return value
        label = self.conversion.label(job.array)
        if name == objects.LABELS and value.dtype.hasobject:
            labels = job.dimension_names or [None] * len(job.origins)
            texts = [
                (made or "").encode() if origin is None else value[origin]
                for made, origin in zip(labels, job.origins, strict=True)
            ]
            return np.array(texts, value.dtype)
        if name != objects.SCALES:
            if None not in job.origins:
                return value.take(np.array(job.origins, int))
            self.conversion.lose(f"the {name} of {label}, whose axes are split or joined")
            return value[:0]
        if any(len(scales) and axis not in job.origins for axis, scales in enumerate(value)):
            self.conversion.lose(f"the dimension scales of the axes of {label} that are split or joined")
        followed: NumpyArray = np.empty(len(job.origins), value.dtype)
        for axis, origin in enumerate(job.origins):
            followed[axis] = np.empty(0, h5py.ref_dtype) if origin is None else value[origin]
        return followed if any(map(len, followed)) else followed[:0]

    def _followed_users(self, value: NumpyArray) -> NumpyArray:
        """A scale lists each dataset that it is attached to, and the axis."""
        kept = []
        for reference, axis in value:
            job = self.jobs.get(self.graph.target_of(reference))
            if job and axis in job.origins:
                kept.append((reference, job.origins.index(axis)))
        return np.array(kept, value.dtype)
