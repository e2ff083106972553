"""An output that shows every byte written to it, or beside it."""

import numpy as np

from support.memory import aligned_like, assert_same_bits, bits, random_bits, view_of, window

MARGIN = 256  # guard bytes on each side: several of the widest stores
_POISON_SEED = 2**40  # no test's own, so that poison never equals a right result


class Canvas:
    """`array` is laid out as `template`, on the device. It, its gaps and margins start as random bytes."""

    def __init__(self, device, template, contents=None):
        like = view_of(template)
        low, high = like.span()
        memory = aligned_like(low, high - low + 2 * MARGIN)
        memory[...] = random_bits(memory.shape, np.uint8, seed=_POISON_SEED)
        if contents is not None:
            bits(window(memory, MARGIN, like))[...] = bits(contents)
        self._cover(device, memory, MARGIN, like)

    @classmethod
    def over(cls, device, memory, start, like):
        """In these very bytes, where the device can reach them: the view `like`, from byte `start`."""
        canvas = cls.__new__(cls)
        canvas._cover(device, memory, start, like)
        return canvas

    def _cover(self, device, memory, start, like):
        self._device, self._start, self._like = device, start, like
        self._before, self._memory = memory.copy(), device.lend(memory)
        self.original = self._elements(self._before)
        self.array = device.window(self._memory, start, like)

    def _elements(self, memory):
        return window(memory, self._start, self._like)

    def result(self):
        """The elements, once it is clear that no other byte has changed."""
        after = self._device.get(self._memory).copy()
        result = self._elements(after).copy()
        bits(self._elements(after))[...] = bits(self.original)
        stray = np.flatnonzero(after != self._before) - self._start
        assert not stray.size, f"{stray.size} bytes outside the elements were written, at offsets {stray[:8]}"
        return result

    def check(self, expected):
        assert_same_bits(self.result(), expected)

    def check_untouched(self):
        assert_same_bits(self._device.get(self._memory), self._before)
