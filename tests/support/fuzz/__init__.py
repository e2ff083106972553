"""Fuzzes views and kernels against guard pages. To run any range of cases:

    PYTHONPATH=tests python -m support.fuzz --start 0 --count 100000 [--device emulated]

A case is known by its number. Neighbours share a class: a family of calls, dtypes and kinds of strides,
and so mostly one compiled kernel. They differ in extents, pitches, addresses and data.
"""
