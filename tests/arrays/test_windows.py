import numpy as np
import pytest

import permutile as pt

VALUES = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)


@pytest.mark.parametrize(
    "select",
    [
        lambda a: a[::-1, 1:, ::-2],
        lambda a: a[..., ::-1].transpose(2, 0, 1)[1],
        lambda a: a[-1, None].transpose((1, -1, 0)),
        lambda a: a.T[2:2],
        lambda a: a[1, 2, 3, ...],
    ],
)
def test_a_window_selects_what_numpy_does(device, select):
    x = device.put(VALUES)
    window, expected = select(pt.view(x)), select(VALUES)
    assert (window.shape, window.ndim, window.dtype) == (expected.shape, expected.ndim, expected.dtype)
    np.testing.assert_array_equal(device.get(pt.copy(window)), expected, strict=True)


def test_a_window_is_an_output(device):
    target = device.put(np.zeros_like(VALUES))
    window = pt.view(target)[::-1, 2]
    assert pt.copy(device.put(VALUES[:, 0]), out=window) is window
    expected = np.zeros_like(VALUES)
    expected[::-1, 2] = VALUES[:, 0]
    np.testing.assert_array_equal(device.get(target), expected)


def test_windows_of_one_layout_keep_their_own_offsets():
    whole = pt.view(VALUES)
    for row in (0, 3, 1):
        np.testing.assert_array_equal(pt.permute(whole[row]), VALUES[row].T)


def test_a_window_keeps_its_array_alive():
    window = pt.view(VALUES.copy())[1]
    others = [np.full_like(VALUES, -1) for _ in range(8)]
    np.testing.assert_array_equal(pt.permute(window), VALUES[1].T)
    assert not any(np.shares_memory(other, window._array) for other in others)


def test_a_window_follows_the_flags_of_its_array():
    x = VALUES.copy()
    window = pt.view(x)[0]
    pt.copy(VALUES[1], out=window)
    x.flags.writeable = False
    with pytest.raises(pt.ArgumentError, match="read-only"):
        pt.copy(VALUES[2], out=window)
    np.testing.assert_array_equal(x[0], VALUES[1])


def test_a_window_on_an_array_that_has_shrunk_is_refused():
    x = VALUES.copy()
    window = pt.view(x)[3]
    pt.permute(window)
    x.resize((1, 5, 6), refcheck=False)
    with pytest.raises(pt.ArgumentError, match="changed its shape"):
        pt.permute(window)


def test_only_basic_indexing():
    window = pt.view(VALUES)
    assert pt.view(window) is window
    with pytest.raises(pt.UnsupportedError):
        window[[0, 1]]
    with pytest.raises(pt.UnsupportedError, match=r"pt\.copy"):
        np.asarray(window)
    with pytest.raises(IndexError):
        window[4]
    with pytest.raises(pt.ArgumentError):
        window.transpose(0, 0, 1)
