"""NumPy arrays over chosen memory, and comparisons of their bits."""

import ctypes
import mmap

import numpy as np

from permutile.view import View

LINE = 64  # no code asks for more alignment than this


def random_bits(shape, dtype, seed=0):
    """A C-contiguous array whose every byte is random."""
    array = np.empty(shape, dtype)
    words = np.random.default_rng(seed).bit_generator.random_raw(array.nbytes // 8 + 1)
    array.reshape(-1).view(np.uint8)[...] = words.view(np.uint8)[: array.nbytes]
    return array


def bits(array):
    """The same elements as plain bits, which no comparison or copy interprets."""
    return array.view(f"u{array.itemsize}" if array.itemsize in (1, 2, 4, 8) else f"V{array.itemsize}")


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    wrong = bits(actual) != bits(expected)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        example = f"{first} is {actual[first]!r}, not {expected[first]!r}"
        raise AssertionError(f"{wrong.sum()} of {wrong.size} elements differ: {example}")


def view_of(array):
    return View(array.ctypes.data, array.shape, array.strides, array.dtype, "cpu")


def bytes_at(low, high):
    return np.frombuffer((ctypes.c_uint8 * (high - low)).from_address(low), np.uint8)


def window(memory, start, like):
    """An array with the shape, strides and dtype of a view, whose lowest byte is `memory[start]`."""
    return np.ndarray(like.shape, like.dtype, memory, start + like.pointer - like.span()[0], like.strides)


def array_at(view):
    return window(bytes_at(*view.span()), 0, view)


def aligned_like(address, nbytes):
    """New bytes that start as far into a cache line as `address` does."""
    memory = np.empty(nbytes + LINE, np.uint8)
    start = (address - memory.ctypes.data) % LINE
    return memory[start : start + nbytes]


def between_guard_pages(nbytes, contents=None):
    """Whole pages, with an unmapped one on each side. Given their contents, they are mapped read-only."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, nbytes + -nbytes % page + 2 * page, mmap.MAP_PRIVATE), np.uint8)
    inner = pages[page:-page]
    _protect(pages[:page], 0)
    _protect(pages[-page:], 0)
    if contents is not None:
        inner[...] = contents
        inner.flags.writeable = False
        _protect(inner, mmap.PROT_READ)
    return inner


def _protect(pages, protection):
    mprotect = ctypes.CDLL(None).mprotect
    assert mprotect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size), protection) == 0
