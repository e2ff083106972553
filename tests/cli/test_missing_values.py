"""What xarray reads as missing and how it names the axes, before and after a change of format or dtype."""

import itertools

import numpy as np
import pytest
from command_runner import refusal, succeed

h5py, xr, zarr = map(pytest.importorskip, ("h5py", "xarray", "zarr"))
pytestmark = [pytest.mark.usefixtures("in_tmp_path"), pytest.mark.filterwarnings("ignore")]
VERSIONS = list(itertools.product((2, 3), repeat=2))


def store(values, version, **encoding):
    xr.Dataset({"v": (("y", "x"), [values])}).to_zarr(
        "in.zarr", zarr_format=version, encoding={"v": encoding}
    )


def convert(version, *flags):
    succeed("permute", "in.zarr", "out.zarr", "--zarr-format", version, *flags)
    return xr.open_zarr("out.zarr").v.values[:, 0]


@pytest.mark.parametrize(("version", "to_version"), VERSIONS)
@pytest.mark.parametrize("values", [[True, False], [1j, 0j], ["a", ""], [b"ab", b""], [1, 0]])
def test_a_zero_of_any_type_does_not_go_missing(values, version, to_version):
    store(values, version)
    assert convert(to_version).tolist() == values


@pytest.mark.parametrize(("version", "to_version"), VERSIONS)
@pytest.mark.parametrize(("value", "mark"), [(1j, 2 + 3j), (1, -9), (0.5, -9.5)])
def test_a_mark_of_any_type_is_translated(value, mark, version, to_version):
    store([value, mark], version, _FillValue=mark)
    kept, missing = convert(to_version)
    assert kept == value and np.isnan(missing)


@pytest.mark.parametrize(("version", "to_version"), VERSIONS)
@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value"])
@pytest.mark.parametrize(
    ("mark", "dtype"), [(1e20, "f4"), (-999.9, "f4"), (-9999.0, "f2"), (-9999.0, "i2"), (1e20, "c8")]
)
def test_a_mark_is_cast_with_the_data(mark, dtype, attribute, version, to_version):
    store([np.nan, 1], version, **{"_FillValue": None, attribute: mark})
    np.testing.assert_array_equal(convert(to_version, "--dtype", dtype), [np.nan, 1])


@pytest.mark.parametrize(("version", "to_version"), VERSIONS)
@pytest.mark.parametrize(("mark", "dtype"), [(-9999.0, "uint8"), (np.nan, "int32"), (-1.0, "bool")])
def test_a_cast_that_would_hide_what_is_missing_needs_leave(mark, dtype, version, to_version):
    store([1, 0, np.nan], version, _FillValue=mark)
    line = refusal("permute", "in.zarr", "out.zarr", "--zarr-format", to_version, "--dtype", dtype)
    assert "which elements of 'v' in in.zarr are missing" in line and "--allow-loss" in line
    result = convert(to_version, "--dtype", dtype, "--allow-loss")
    assert result.dtype == dtype and result[:2].tolist() == [1, 0]


def to_hdf5_and_back(version):
    succeed("permute", "in.zarr", "between.h5", "--axes", "0,1")
    succeed("permute", "between.h5", "back.zarr", "--zarr-format", version)
    return xr.open_zarr("back.zarr").v.values[:, 0]


@pytest.mark.parametrize("values", [[b"ab", b"??"], ["ab", "??"]])
def test_a_mark_for_text_stays_the_fill_value_in_zarr_3(values):
    data = np.array([values])
    attributes = {"_ARRAY_DIMENSIONS": ["y", "x"]}
    root = zarr.open_group("in.zarr", mode="w", zarr_format=2)
    root.create_array("v", data=data, fill_value=values[1], attributes=attributes)
    assert convert(3).tolist() == values and zarr.open_array("out.zarr/v").fill_value == values[1]
    assert data.dtype.kind == "U" or to_hdf5_and_back(3).tolist() == values


@pytest.mark.parametrize(("version", "to_version"), VERSIONS)
@pytest.mark.parametrize("mark", [complex(np.nan, np.nan), -999.9 + 0j, np.float32(-9), np.int16(-9)])
def test_a_mark_passes_through_hdf5_with_the_type_of_the_data(mark, version, to_version):
    store(np.array([1, mark], type(mark)), version, _FillValue=mark)
    np.testing.assert_array_equal(to_hdf5_and_back(to_version), [1, np.nan])
    succeed("permute", "between.h5", "cast.h5", "--dtype", "complex64")
    for name in ("between.h5", "cast.h5"):
        with h5py.File(name) as file:
            assert file["v"].attrs["_FillValue"].tobytes() == file["v"][...].ravel()[1].tobytes()


def test_a_mark_that_no_element_can_have_is_dropped():
    with h5py.File("in.h5", "w") as file:
        file["v"] = np.int16([0, 1])
        file["v"].attrs["_FillValue"], file["v"].dims[0].label = np.nan, "x"
    succeed("permute", "in.h5", "out.zarr")
    assert xr.open_zarr("out.zarr").v.values.tolist() == [0, 1]


def test_zarr_2_keeps_an_attribute_beside_its_fill_value():
    attributes = {"_ARRAY_DIMENSIONS": ["x"], "_FillValue": -9.0}
    zarr.create_array("in.zarr", data=np.ones(2), fill_value=7, zarr_format=2, attributes=attributes)
    succeed("permute", "in.zarr", "out.zarr")
    assert (dict((result := zarr.open_array("out.zarr")).attrs), result.fill_value) == (attributes, 7)


def test_times_are_not_cast_without_leave():
    store(np.array(["2020-01-01", "NaT"], "M8[ns]"), 3)
    assert "which times of 'v'" in refusal("permute", "in.zarr", "out.zarr", "--dtype", "int32")


def test_integers_that_are_said_to_be_unsigned():
    store([1, np.nan, 200], 3, dtype="i1", _Unsigned="true", _FillValue=-1)
    assert "--from-dtype" in refusal("permute", "in.zarr", "out.zarr", "--dtype", "int16")
    np.testing.assert_array_equal(convert(3, "--from-dtype", "uint8", "--dtype", "int16"), [1, np.nan, 200])


def test_new_axes_get_names_that_do_not_clash():
    arrays = {"u": (("dim_1", "y"), np.ones((2, 4))), "v": (("y0", "y"), np.ones((3, 4)))}
    xr.Dataset(arrays).to_zarr("in.zarr")
    succeed("rearrange", "in.zarr", "out.zarr", "a (b c) -> a 1 b c", "c=2")
    result = xr.open_zarr("out.zarr")
    assert result.u.dims == ("dim_1", "u_dim_1", "u_y0", "y1")
    assert result.v.dims == ("y0", "v_dim_1", "v_y0", "y1")


def test_a_mark_in_hdf5_gets_the_type_of_the_data():
    with h5py.File("in.h5", "w") as file:
        file["v"] = [[1e20, 1.0]]
        file["v"].attrs.update(_FillValue=[1e20], missing_value=1e20, other=1e20)
    succeed("permute", "in.h5", "single.h5", "--dtype", "float32")
    succeed("permute", "in.h5", "short.h5", "--dtype", "int16", "--allow-loss")
    with h5py.File("single.h5") as single, h5py.File("short.h5") as short:
        values, marks = single["v"][:, 0], single["v"].attrs
        assert marks["_FillValue"].dtype == marks["missing_value"].dtype == "float32"
        assert marks["_FillValue"].tolist() == [values[0]] == [marks["missing_value"]]
        assert marks["other"] == 1e20 and list(short["v"].attrs) == ["other"]


@pytest.mark.parametrize(("version", "to_version"), VERSIONS)
@pytest.mark.parametrize("through_hdf5", [False, True])
def test_scalar_coordinates_are_carried_over(version, to_version, through_hdf5):
    data = xr.Dataset({"v": (("y", "x"), np.ones((2, 3)))}, {"height": 2.0, "level": 0, "depth": np.nan})
    data.to_zarr("in.zarr", zarr_format=version, encoding={"depth": {"_FillValue": -1.0}})
    if through_hdf5:
        succeed("permute", "in.zarr", "in.h5", "--axes", "0,1", "--key", "v")
    source = "in.h5" if through_hdf5 else "in.zarr"
    succeed("permute", source, "out.zarr", "--key", "v", "--zarr-format", to_version)
    assert xr.open_zarr("out.zarr").identical(data.transpose())


@pytest.mark.parametrize("version", [2, 3])
def test_axes_without_a_name_get_names_that_do_not_clash(version):
    with h5py.File("in.h5", "w") as file:
        file["lat"] = np.arange(3.0)
        file["lat"].make_scale("lat")
        for name, shape in {"u": (2, 3, 4), "v": (5, 3, 6)}.items():
            file[name] = np.zeros(shape)
            file[name].dims[1].attach_scale(file["lat"])
    succeed("permute", "in.h5", "out.zarr", "--zarr-format", version)
    sizes = {"lat": 3, "u_dim_0": 4, "u_dim_2": 2, "v_dim_0": 6, "v_dim_2": 5}
    assert xr.open_zarr("out.zarr").sizes == sizes


def test_a_scalar_that_gains_an_axis():
    zarr.create_array("in.zarr", data=np.array(3.0))
    succeed("rearrange", "in.zarr", "out.zarr", " -> 1")
    assert zarr.open_array("out.zarr")[...].tolist() == [3]
