"""`permutile permute` and `permutile rearrange`: what they read, write and refuse."""

import gzip
import io
import os
import pickle
import tracemalloc
from pathlib import Path

import einops
import ml_dtypes
import numpy as np
import pytest
from command_runner import refusal, succeed

import permutile as pt

pytestmark = pytest.mark.usefixtures("in_tmp_path")

RECORD = np.dtype([("flag", "u1"), ("value", ">f8"), ("pair", "<i2", (2,))])


def random_bits(shape, dtype, seed=0):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(count), dtype).reshape(shape)


def saved(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **options)
    return file.getvalue()


def permuted(array, *flags, **options):
    Path("in.npy").write_bytes(saved(array, **options))
    succeed("permute", "in.npy", "out.npy", *flags)
    return Path("out.npy").read_bytes()


def as_numpy_saves(array):
    return saved(array.copy(order="C"))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("memory", ["8KiB", "1GiB"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((130, 75), (1, 0)), ((9, 31, 40), (2, 0, 1)), ((6, 7, 50, 3), (2, 0, 1, 3)), ((70, 90), (0, 1))],
)
def test_the_file_is_what_numpy_would_save(shape, axes, memory, order):
    x, launches = random_bits(shape, "f4").copy(order=order), pt.cache_info().launches
    assert permuted(x, "--axes", axes, "--memory", memory) == as_numpy_saves(x.transpose(axes))
    assert pt.cache_info().launches > launches


@pytest.mark.parametrize("dtype", ["u1", ">f4", "c16", "S5", "<U3", "M8[s]", RECORD])
def test_any_dtype_keeps_its_bits(dtype):
    x = random_bits((20, 30, 4), dtype)
    assert permuted(x, "--axes", "1,2,0", "--memory", "16KiB") == as_numpy_saves(x.transpose(1, 2, 0))


def test_a_record_keeps_its_padding():
    dtype = np.dtype([("a", "u1"), ("b", "f4")], align=True)
    raw = random_bits((7, 9), "u8")
    Path("in.npy").write_bytes(saved(raw.view(dtype))[: -raw.nbytes] + raw.tobytes())
    succeed("permute", "in.npy", "out.npy")
    assert np.load("out.npy").dtype == dtype
    assert Path("out.npy").read_bytes().endswith(raw.T.tobytes())


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_format(version):
    x = random_bits((5, 6), "i2")
    assert permuted(x, version=version) == as_numpy_saves(x.T)


@pytest.mark.parametrize(
    ("names", "version"),
    [(["温度", "é\\"], (3, 0)), (["é", "b"], (1, 0)), ([f"field_{k:05}" for k in range(4000)], (2, 0))],
    ids=["utf-8", "latin-1", "long"],
)
def test_field_names_survive(names, version):
    x = random_bits((2, 3), [(name, "u1") for name in names])
    result = np.load(io.BytesIO(permuted(x, version=version)), max_header_size=10**6)
    assert (result.dtype, result.tobytes()) == (x.dtype, x.T.tobytes())


def test_a_header_from_python_2():
    x = random_bits((2, 3), "i2")
    Path("in.npy").write_bytes(saved(x).replace(b"(2, 3), }  ", b"(2L, 3L), }"))
    assert succeed("permute", "in.npy", "out.npy").output == ""
    assert np.array_equal(np.load("out.npy"), x.T)


@pytest.mark.parametrize(
    ("shape", "axes"), [((), ()), ((0, 5, 3), (2, 0, 1)), ((1, 1), (1, 0)), ((7,), (0,))]
)
def test_degenerate_shapes(shape, axes):
    x = random_bits(shape, "f8")
    assert permuted(x, "--axes", axes) == as_numpy_saves(x.transpose(axes))


@pytest.mark.parametrize("flags", [["--axes", "-1,0,1"], ["--axes=-1 -3 -2"], ["--axes", "(2, 0, -2)"]])
def test_negative_axes(flags):
    x = random_bits((2, 3, 4), "f4")
    assert permuted(x, *flags) == as_numpy_saves(x.transpose(2, 0, 1))


@pytest.mark.parametrize(("source", "target"), [(">f8", "float16"), ("u1", "float32"), ("<f4", ">f4")])
def test_a_cast_on_the_way(source, target):
    x = np.random.default_rng(0).uniform(0, 255, (90, 70)).astype(source)
    assert permuted(x, "--dtype", target, "--memory", "16KiB") == as_numpy_saves(x.T.astype(target))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2"])
def test_a_dtype_that_the_format_cannot_name_is_saved_as_bytes(name):
    x = np.linspace(-3, 3, 12, dtype="f4").reshape(3, 4)
    np.save("in.npy", x)
    assert f".view(ml_dtypes.{name})" in succeed("permute", "in.npy", "out.npy", "--dtype", name).stderr
    dtype = getattr(ml_dtypes, name)
    assert np.array_equal(np.load("out.npy").view(dtype), x.T.astype(dtype))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("t y x -> y x t", {}),
        ("t (h p) (w q) -> (h w) t (p q)", {"p": 4, "q": 5}),
        ("... x -> x (...) 1", {}),
        ("t y x -> (t y x)", {}),
    ],
)
def test_rearrange_equals_einops(pattern, sizes, order):
    x = random_bits((6, 20, 30), "u2").copy(order=order)
    np.save("in.npy", x)
    succeed(
        "rearrange", "in.npy", "out.npy", pattern, *(f"{k}={v}" for k, v in sizes.items()), "--memory", "8K"
    )
    assert Path("out.npy").read_bytes() == as_numpy_saves(einops.rearrange(x, pattern, **sizes))


def test_bytes_after_the_array_are_reported():
    x = random_bits((3, 4), "f4")
    Path("in.npy").write_bytes(saved(x) + b"extra")
    assert "5 bytes after its array" in succeed("permute", "in.npy", "out.npy").stderr
    assert Path("out.npy").read_bytes() == as_numpy_saves(x.T)


def test_memory_stays_within_the_limit():
    x, limit = random_bits((2048, 2048), "f4"), 2 << 20
    permuted(x, "--memory", limit)  # compiles
    tracemalloc.start()
    try:
        succeed("permute", "in.npy", "out.npy", "--memory", limit, "--force")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert limit // 2 < peak < limit * 1.25
    assert Path("out.npy").read_bytes() == as_numpy_saves(x.T)


def test_short_reads_and_writes_are_continued(monkeypatch):
    preadv, pwrite = os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:7]], offset))
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:5], offset))
    x = random_bits((9, 11), "f4")
    assert permuted(x) == as_numpy_saves(x.T)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def npz():
    file = io.BytesIO()
    np.savez(file, a=np.arange(3))
    return file.getvalue()


GOOD = saved(np.ones((30, 40), "f4"))
BAD_INPUTS = {
    "empty": (b"", "it is empty"),
    "text": (b"1,2,3\n4,5,6\n", "is not a .npy file"),
    "npz": (npz(), ".npz"),
    "gzip": (gzip.compress(GOOD, mtime=0), "gzip"),
    "pickle": (pickle.dumps(Trap()), "pickle"),
    "objects": (saved(np.array([Trap()])), "pickled Python objects"),
    "cut in the magic": (GOOD[:4], "truncated"),
    "cut in the length": (GOOD[:9], "truncated"),
    "cut in the header": (GOOD[:60], "truncated"),
    "cut in the data": (GOOD[:-1], "truncated: shape (30, 40) of 4-byte elements needs 4,800 bytes"),
    "future version": (GOOD[:6] + b"\x04" + GOOD[7:], "version 4.0"),
    "endless header": (GOOD[:6] + b"\x02\x00\xff\xff\xff\xff", "the limit is"),
    "syntax": (GOOD.replace(b"}", b"("), "damaged"),
    "dtype": (GOOD.replace(b"<f4", b"<q9"), "damaged"),
    "negative extent": (GOOD.replace(b"(30", b"(-3"), "negative extent"),
    "vast shape": (GOOD.replace(b"40), }" + b" " * 30, b"4" + b"0" * 31 + b"), }"), "truncated"),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_a_bad_input_gives_one_line(name):
    contents, cause = BAD_INPUTS[name]
    Path("in.npy").write_bytes(contents)
    line = refusal("permute", "in.npy", "out.npy", "--axes", "1,0")
    assert "in.npy" in line and cause in line
    assert os.listdir() == ["in.npy"]


def test_an_input_that_is_no_file():
    os.mkfifo("pipe")
    assert "cannot read [red]gone.npy: No such file" in refusal("permute", "[red]gone.npy", "out.npy")
    assert "is a directory" in refusal("permute", ".", "out.npy")
    assert "is a pipe" in refusal("permute", "pipe", "out.npy")
    assert os.listdir() == ["pipe"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["permute", "--axes", "0,0"], "axes (0, 0) are not a permutation for shape (3, 4)"),
        (["permute", "--axes", "2,0,1"], "it has 2 axes, not 3"),
        (["permute", "--axes", "x"], "not a list of integers"),
        (["permute", "--dtype", "float33"], "not a dtype"),
        (["permute", "--dtype", "float32"], "complex"),
        (["permute", "--dtype", "object"], "object"),
        (["permute", "--memory", "lots"], "not a size"),
        (["permute", "--memory", "256"], "such as 256MiB"),
        (["rearrange", "a b -> a"], "only on one side"),
        (["rearrange", "a b"], "->"),
        (["rearrange", "(a b) c -> a b c", "a=2"], "can't divide axis of length 3"),
        (["rearrange", "a", "b"], "needs quotes"),
    ],
)
def test_a_bad_request_gives_one_line(arguments, cause):
    np.save("in.npy", np.ones((3, 4), "c8"))
    assert cause in refusal(arguments[0], "in.npy", "out.npy", *arguments[1:])
    assert os.listdir() == ["in.npy"]
