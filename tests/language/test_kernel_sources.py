"""Run-time control flow needs a function's source, and only ever uses the source that was compiled."""

import linecache
import runpy

import numpy as np
import pytest

import permutile as pt

STRAIGHT = """
def kernel(dst, n):
    for k in range(3):
        if k:
            dst.store(n + k)
"""
BRANCHING = """
def kernel(dst, n):
    total = 0
    for i in range(n):
        total += 1
        total += i
    dst.store(total)
"""


def result_of(fn):
    out = np.zeros(1)
    pt.kernel(fn)(pt.partition(out, (1,)), 4)
    return out[0]


def without_source(text):
    exec(text, namespace := {})
    return namespace["kernel"]


def test_constant_control_flow_needs_no_source():
    assert result_of(without_source(STRAIGHT)) == 6


def test_run_time_control_flow_says_that_it_needs_source():
    with pytest.raises(pt.CompileError, match="source of kernel, which is not available"):
        result_of(without_source(BRANCHING))
    with pt.interpret():
        assert result_of(without_source(BRANCHING)) == 10


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+= 1", "+= 2"),
        ("+= 1", "+= 1.0"),
        ("        total += i", "    total += i"),
        ("\ndef", "\n\ndef"),
        (":", ""),
    ],
)
def test_a_file_edited_after_import_is_not_believed(tmp_path, old, new):
    path = tmp_path / "edited.py"
    path.write_text(BRANCHING)
    fn = runpy.run_path(str(path))["kernel"]
    path.write_text(BRANCHING.replace(old, new))
    with pytest.raises(pt.CompileError, match="has changed since it was imported"):
        result_of(fn)


def test_a_reloaded_file_is_read_again(tmp_path):
    path = tmp_path / "reloaded.py"
    for increment, expected in (("1", 10), ("100", 406)):
        path.write_text(BRANCHING.replace("+= 1", f"+= {increment}"))
        assert result_of(runpy.run_path(str(path))["kernel"]) == expected


def test_a_notebook_cell_is_source(monkeypatch):
    monkeypatch.setitem(
        linecache.cache, "<cell 1>", (0, None, BRANCHING.splitlines(keepends=True), "<cell 1>")
    )
    assert result_of(without_source(compile(BRANCHING, "<cell 1>", "exec"))) == 10


def test_lambdas_on_one_line_are_told_apart():
    kernels = lambda dst, n: dst.store(1 if n > 0 else 2), lambda dst, n: dst.store(3 if n < 0 else 4)
    assert [result_of(fn) for fn in kernels] == [1, 4]
