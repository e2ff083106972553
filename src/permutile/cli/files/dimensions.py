"""Keeps the names that a pattern makes up for new axes from meaning two things."""

import posixpath
from collections import defaultdict

from permutile.cli.files.jobs import Job


def separate_new_names(jobs: list[Job]) -> None:
    """xarray takes axes of one name for the same in all arrays of a group. A clash gets the array's name."""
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
