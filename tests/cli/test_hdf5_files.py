"""What only HDF5 has is carried over, follows its axis, or is refused."""

import os
from pathlib import Path

import numpy as np
import pytest
from command_runner import refusal, succeed
from sample_files import VOLUME, load, rich_hdf5, same

from permutile.cli.files import transfer
from permutile.cli.files.formats import hdf5_input

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_everything_is_carried_over():
    rich_hdf5("in.h5")
    os.mkfifo("other.h5")  # Following the external link would hang.
    assert succeed("permute", "in.h5", "out.h5", "--axes", "2,0,1", "--key", "/scan/window").output == ""
    assert Path("out.h5").read_bytes().startswith(b"a user's block")
    with h5py.File("in.h5") as before, h5py.File("out.h5") as file:
        volume = file["scan/volume"]
        assert same(volume[...], VOLUME.transpose(2, 0, 1)) and same(volume.attrs["gain"], np.float16([1, 2]))
        assert (volume.chunks, volume.maxshape, volume.fillvalue) == ((5, 1, 3), (10, None, 6), -1)
        assert (volume.compression_opts, volume.shuffle, volume.fletcher32) == (7, True, True)
        assert [(axis.label, axis[0].name) for axis in volume.dims] == [("x", "/x"), ("t", "/t"), ("y", "/y")]
        assert all(h5py.h5ds.is_attached(volume.id, file[name].id, axis) for axis, name in enumerate("xty"))
        assert list(file) == list(before) and list(file.attrs.items()) == list(before.attrs.items())
        assert file["scan/window"] == file["soft"] == volume and file["scan/loop"] == file["scan"]
        assert file.get("far", getlink=True).filename == "other.h5"
        assert [file[ref] if ref else None for ref in file["pointers"]] == [volume, file["scan"], None]
        assert list(file["x"][file["scan"].attrs["region"]]) == [2, 3, 4]
        assert list(file["words"].asstr()) == ["one", "zwölf"] and list(file["ragged"][1]) == [0, 1, 2]
        assert file["scan/table"].id.get_type().committed() and file["null"].shape is None
        assert all(
            same(file[n][...], before[n][...]) for n in ("scan/table", "colours", "sparse", "unwritten")
        )
        assert file["sparse"].id.get_num_chunks() == 1 and file.id.get_comment(b"empty") == b"so far"


def test_records_enumerations_and_unwritten_data_can_be_changed():
    rich_hdf5("in.h5")
    names = ("scan/table", "colours", "unwritten")
    succeed("permute", "in.h5", "out.h5", *(f"--key={name}" for name in names))
    with h5py.File("in.h5") as before, h5py.File("out.h5") as file:
        for name in names:
            assert (
                same(file[name][...], before[name][...].T)
                and file[name].id.get_type() == before[name].id.get_type()
            )
    assert "no fixed size" in refusal("permute", "in.h5", "o.h5", "--key", "words")
    assert "a reference from the attribute 'region'" in refusal("permute", "in.h5", "o.h5", "--key", "x")
    assert "enumeration" in refusal("permute", "in.h5", "o.npy", "--key", "colours", "--allow-loss")


def test_strings_and_fill_values_keep_their_bytes():
    terminated = h5py.h5t.C_S1.copy()
    terminated.set_size(3)
    x = np.array([[b"abc", b"d"], [b"", b"efg"]])
    with h5py.File("in.h5", "w") as file:
        dataset = h5py.h5d.create(file.id, b"full", terminated, h5py.h5s.create_simple(x.shape))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, x, mtype=terminated)
        file.create_dataset("filled", (2, 3), "S3", chunks=(1, 1), fillvalue=b"xy")[0, 1] = b""
    succeed("permute", "in.h5", "out.h5")
    assert all(same(x, load("in.h5")[name].T) for name, x in load("out.h5").items())


def test_a_scale_of_an_axis_that_is_split_is_not_lost_unasked():
    rich_hdf5("in.h5")
    arguments = ("rearrange", "in.h5", "out.h5", "t (y p) x -> x p t y", "p=2", "--key", "scan/volume")
    assert "dimension scales" in refusal(*arguments)
    before = Path("in.h5").read_bytes()
    assert "would replace the input" in refusal(
        *arguments[:2], "in.h5", *arguments[3:], "--allow-loss", "--force"
    )
    assert Path("in.h5").read_bytes() == before
    succeed(*arguments, "--allow-loss")
    with h5py.File("out.h5") as file:
        axes = file["scan/volume"].dims
        assert [(axis.label, len(axis)) for axis in axes] == [("x", 1), ("y1", 0), ("t", 1), ("y0", 0)]
        assert "REFERENCE_LIST" not in file["y"].attrs


def test_to_zarr_and_back():
    rich_hdf5("in.h5")
    arguments = ("permute", "in.h5", "o.zarr", "--key", "scan/volume")
    assert "cannot hold the link" in refusal(*arguments)
    assert "left out" in succeed(*arguments, "--allow-loss").stderr
    root = zarr.open_group("o.zarr")
    volume = root["scan/volume"]
    assert dict(root.attrs) == {"title": "scan é", "fixed": "abc"} and dict(volume.attrs) == {"gain": [1, 2]}
    assert (volume.metadata.dimension_names, volume.chunks, volume.fill_value) == (
        ("x", "y", "t"),
        (5, 3, 1),
        -1,
    )
    succeed("permute", "o.zarr", "back.h5", "--key", "scan/volume")
    with h5py.File("back.h5") as file:
        volume = file["scan/volume"]
        assert same(volume[...], VOLUME) and [axis.label for axis in volume.dims] == ["t", "y", "x"]
        assert volume.compression == "gzip" and file["t"].is_scale and "empty" in file


def test_a_lossy_filter_is_not_applied_twice():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset(
            "x", data=np.random.default_rng(0).random((20, 20)), scaleoffset=2, chunks=(10, 10)
        )
    assert "gzip in place of" in succeed("permute", "in.h5", "out.h5", "--chunks", "3,7").stderr
    assert same(load("out.h5")["x"], load("in.h5")["x"].T)


@pytest.mark.parametrize("kind", ["external", "virtual"])
def test_data_in_other_files_is_never_read(kind):
    with h5py.File("in.h5", "w") as file:
        file["x"] = VOLUME
        if kind == "external":
            file.create_dataset("elsewhere", (2, 3), "u1", external=[("private", 0, 6)])
        else:
            layout = h5py.VirtualLayout((2, 3), "u1")
            layout[:] = h5py.VirtualSource("private", "x", (2, 3))
            file.create_virtual_dataset("elsewhere", layout)
    os.mkfifo("private")  # Opening it would hang.
    assert "'elsewhere' in in.h5, whose data is in other files" in refusal("permute", "in.h5", "out.h5")
    succeed("permute", "in.h5", "out.h5", "--allow-loss")
    assert list(load("out.h5")) == ["x"]


def spin(*_):
    while True:
        pass


@pytest.mark.parametrize(("fault", "cause"), [(lambda *_: os.abort(), "crashes"), (spin, "never finishes")])
def test_a_library_that_crashes_or_hangs_gives_one_line(fault, cause, monkeypatch):
    rich_hdf5("in.h5")
    monkeypatch.setattr(hdf5_input, "PATIENCE", 0.1)
    monkeypatch.setattr(hdf5_input, "_survey", fault)
    assert f"in.h5 is damaged: the HDF5 library {cause}" in refusal("permute", "in.h5", "out.h5")


def test_thin_chunks_do_not_cost_a_system_call_for_every_few_bytes(monkeypatch):
    series = np.random.default_rng(0).integers(0, 256, (128, 128, 512), dtype="u1")
    np.save("series.npy", series)
    calls, read, write = [], os.preadv, transfer.write_at
    monkeypatch.setattr(os, "preadv", lambda *arguments: calls.append(1) or read(*arguments))
    monkeypatch.setattr(transfer, "write_at", lambda *arguments: calls.append(1) or write(*arguments))
    succeed("permute", "series.npy", "days.h5", "--chunks", "1,-1,-1", "--memory", "1MiB")
    succeed("permute", "days.h5", "again.h5", "--chunks", "1,-1,-1", "--memory", "1MiB")
    succeed("permute", "days.h5", "back.npy", "--memory", "1MiB")
    assert same(load("days.h5")["series"], series.T) and same(load("again.h5")["series"], series)
    assert same(np.load("back.npy"), series)
    assert 0 < len(calls) < 3 * series.nbytes // 128
