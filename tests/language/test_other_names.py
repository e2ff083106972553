"""A name from Triton or cuTile gives an error that says what to use."""

import re
from pathlib import Path

import numpy as np
import pytest

import permutile as pt
from permutile import language as tl
from permutile.other_names import IN_KERNELS, ON_THE_HOST

PAGE = Path(__file__).resolve().parents[2] / "docs" / "from-triton.md"


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda dst: dst.store(tl.program_id(0)), r"Use tl.block_index\(\)\[axis\]"),
        (lambda dst: dst.store(dst.load().to("int8")), r"Use x.astype\(dtype\)"),
        (lambda dst: dst.store(tl.reduce(dst.load(), 0, max)), "the function comes first"),
        (lambda dst: dst.store(tl.nonsense), "has no attribute 'nonsense'\n"),
    ],
)
def test_in_a_kernel(fn, advice):
    with pytest.raises(pt.CompileError, match=advice):
        pt.kernel(fn)(pt.partition(np.zeros(4), 4))


def test_on_the_host():
    with pytest.raises(AttributeError, match="keyword-only parameter"):
        tl.constexpr  # noqa: B018
    with pytest.raises(AttributeError, match=r"Use @pt\.kernel"):
        pt.jit  # noqa: B018
    with pytest.raises(AttributeError, match=r"Use pt\.contiguous"):
        pt.ascontiguousarray  # noqa: B018
    with pytest.raises(pt.ArgumentError, match=r"pt\.partition"):
        pt.kernel(lambda dst: None)[(4,)]


def test_the_advice_names_what_exists_and_only_what_does_not():
    assert not [name for name in IN_KERNELS if hasattr(tl, name)]
    assert not [name for name in ON_THE_HOST if hasattr(pt, name)]
    advice = " ".join([*IN_KERNELS.values(), *ON_THE_HOST.values()])
    for module, name in re.findall(r"\b(tl|pt)\.(\w+)", advice):
        assert name in {"tl": tl, "pt": pt}[module].__all__


def test_every_name_on_the_page_exists_or_has_advice():
    names = set(re.findall(r"\b(?:tl|ct|triton)\.(\w+)", PAGE.read_text("utf-8")))
    assert names - {*tl.__all__, *pt.__all__, *IN_KERNELS, *ON_THE_HOST} == set()
