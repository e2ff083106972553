"""`permutile permute` and `permutile rearrange`: checks the request, then writes the new file."""

import os
from contextlib import ExitStack
from pathlib import Path

from permutile.cli.files import formats
from permutile.cli.files.contents import Contents, failing_to, library_errors
from permutile.cli.files.dimensions import separate_new_names
from permutile.cli.files.folders import fingerprint, whole_folder
from permutile.cli.files.jobs import NAMES_SHOWN, Conversion, FileRequest, add_jobs
from permutile.cli.files.missing import follow_casts
from permutile.cli.files.output import existing_file, whole_file
from permutile.cli.files.progress import Workspace
from permutile.cli.files.suffixes import input_format, output_format
from permutile.cli.messages import warn
from permutile.dtypes import as_dtype
from permutile.errors import ArgumentError

LEAST_MEMORY = 1 << 10  # anything less is a size that has lost its unit
SLOW_MEMORY = 1 << 20  # with less, a run is shorter than a page of the file
SLOW_BLOCKS = 10_000  # of that size take seconds


def convert(request: FileRequest) -> None:
    source, target = request.source, request.target
    from_format, to_format = input_format(source), output_format(target, source)
    _check_flags(request, to_format)
    read, write = from_format.reader(source), to_format.writer(target)
    with ExitStack() as stack:
        with failing_to("read", source), library_errors(f"cannot read {source} as {from_format.name}"):
            before = fingerprint(source) if from_format is formats.ZARR or source.is_file() else None
            contents = stack.enter_context(read(source))
        conversion = Conversion(request, contents, _version_of(to_format, request, contents))
        with failing_to("write", target):
            _check_input_survives(conversion)
        add_jobs(conversion)
        follow_casts(conversion)
        separate_new_names(conversion.jobs)
        total = sum(job.nbytes for job in conversion.jobs)
        if request.memory < SLOW_MEMORY and total > SLOW_BLOCKS * request.memory:
            warn(
                f"--memory is only {request.memory:,} bytes, so this will be slow; "
                "a size such as 256MiB is usual"
            )

        workspace = Workspace(target.name, request.memory, Path(os.path.realpath(target)).parent)

        def last_check() -> None:
            workspace.flusher.wait()
            with failing_to("read", source):
                if fingerprint(source) != before:
                    raise ArgumentError(
                        f"{source} changed while it was being read; run this again once it is whole"
                    )
            workspace.stop_if_asked()

        whole_output = whole_folder if to_format is formats.ZARR else whole_file
        with (
            workspace.running(),
            failing_to("write", target),
            library_errors(f"cannot convert {source} to {target}"),
            whole_output(target, last_check, force=request.force) as output,
        ):
            write(output, conversion, workspace)

    if contents.trailing_bytes:
        warn(f"{source} has {contents.trailing_bytes:,} bytes after its array, which were left out")
    _report([f"left out {thing}" for thing in conversion.losses])
    _report(list(dict.fromkeys(conversion.notes)))


def _report(messages: list[str]) -> None:
    for message in messages[:NAMES_SHOWN]:
        warn(message)
    if len(messages) > NAMES_SHOWN:
        warn(f"and likewise {len(messages) - NAMES_SHOWN:,} more")


def _check_flags(request: FileRequest, output: formats.FileFormat) -> None:
    if request.memory < LEAST_MEMORY:
        raise ArgumentError(
            f"--memory is {request.memory:,} bytes, and at least {LEAST_MEMORY:,} are needed; "
            "give a size such as 256MiB"
        )
    for name in (request.dtype, request.from_dtype):
        if name is not None:
            as_dtype(name)
    if request.chunks is not None and output not in (formats.ZARR, formats.HDF5):
        raise ArgumentError(f"--chunks is for Zarr and HDF5, and {request.target} is {output.name}")
    if any(size < 1 and size != -1 for size in request.chunks or ()):
        raise ArgumentError(f"--chunks {request.chunks}: a size is at least 1, or -1 for the whole axis")
    if request.zarr_format and output is not formats.ZARR:
        raise ArgumentError(f"--zarr-format is for Zarr, and {request.target} is {output.name}")


def _version_of(output: formats.FileFormat, request: FileRequest, contents: Contents) -> str:
    if output is not formats.ZARR:
        return output.name
    return f"Zarr {request.zarr_format or (2 if contents.format == 'Zarr 2' else 3)}"


def _check_input_survives(conversion: Conversion) -> None:
    source, target = conversion.request.source, conversion.request.target
    stores = ((source, target, conversion.format), (target, source, conversion.contents.format))
    for inner, outer, outer_format in stores:
        status = existing_file(outer)
        around = filter(None, map(existing_file, Path(os.path.realpath(inner)).parents))
        if status and outer_format.startswith("Zarr") and any(os.path.samestat(status, s) for s in around):
            raise ArgumentError(f"{inner} is inside {outer}; give an output apart from the input")
    replaced = existing_file(target)
    conversion.replaces_input = replaced is not None and os.path.samestat(os.stat(source), replaced)
    # Several `np.save` calls on one open file put several arrays in it, and only the first is converted.
    if conversion.replaces_input and (count := conversion.contents.trailing_bytes):
        raise ArgumentError(
            f"{source} has {count:,} bytes after its array, such as more saved arrays, "
            "and replacing it would destroy them; give another output"
        )
