"""Makes the names of the output's axes fit for xarray.

It needs a name for each axis, and takes axes of one name for the same axis in all arrays of a group.
"""

import posixpath
from collections import defaultdict

from permutile.cli.files.contents import DimensionNames
from permutile.cli.files.jobs import Conversion, Job


def separate_new_names(jobs: list[Job]) -> None:
    """Puts the array's name before each name that a pattern has made up and that is already taken."""
    # For each group, the length of each new axis by its name. The axes that stay as they were have None.
    groups: dict[str, dict[str | None, int | None]] = defaultdict(dict)
    for job in jobs:
        for name, origin in zip(job.dimension_names or (), job.origins, strict=False):
            if origin is not None:
                groups[posixpath.dirname(job.name)][name] = None
    for job in jobs:
        if not job.dimension_names:
            continue
        group, own = posixpath.split(job.name)
        names: list[str | None] = []
        for name, origin, extent in zip(job.dimension_names, job.origins, job.shape, strict=True):
            while origin is None and (name in names or groups[group].setdefault(name, extent) != extent):
                name = f"{own or 'new'}_{name}"
            names.append(name)
        job.dimension_names = tuple(names)


def name_every_axis(job: Job, conversion: Conversion) -> DimensionNames | None:
    """Fills the gaps among an array's names, unless the input is of the same format and has such gaps."""
    names = job.dimension_names
    if names is None or (conversion.keeps_format and None in (job.array.dimension_names or ())):
        return names
    prefix = f"{posixpath.basename(job.name)}_" if job.name else ""
    return tuple(name or f"{prefix}dim_{axis}" for axis, name in enumerate(names))
