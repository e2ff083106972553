"""An output that shows every byte written to it, or beside it."""

import numpy as np

from support.memory import aligned_like, assert_same_bits, bits, random_bits, view_of, window

MARGIN = 256  # guard bytes on each side: several of the widest stores


class Canvas:
    """`array` is laid out as `template`, on the device. It, its gaps and margins start as random bytes."""

    def __init__(self, device, template, contents=None):
        self._device, self._like = device, view_of(template)
        low, high = self._like.span()
        self._start, self._before = MARGIN, aligned_like(low, high - low + 2 * MARGIN)
        self._before[...] = random_bits(self._before.shape, np.uint8, seed=0xCA17A5)
        if contents is not None:
            bits(self._elements(self._before))[...] = bits(contents)
        self._memory = device.put(self._before)
        self.array = device.window(self._memory, self._start, self._like)

    def _elements(self, memory):
        return window(memory, self._start, self._like)

    def result(self):
        """The elements, once it is clear that no other byte has changed."""
        after = self._device.get(self._memory).copy()
        result = self._elements(after).copy()
        bits(self._elements(after))[...] = bits(self._elements(self._before))
        stray = np.flatnonzero(after != self._before) - self._start
        assert not stray.size, f"{stray.size} bytes outside the elements were written, at offsets {stray[:8]}"
        return result

    def check(self, expected):
        assert_same_bits(self.result(), expected)

    def check_untouched(self):
        assert_same_bits(self._device.get(self._memory), self._before)
