"""What the tests' two backends share: they take host arrays, but run the code their own way."""

from abc import abstractmethod

import numpy as np

from permutile.runtime import log
from permutile.runtime.executable import Executable
from support.memory import aligned_like

_TAG = 1 << 32  # any but 0, so that a failed check shows in the fault record


class ForeignExecutable(Executable):
    @abstractmethod
    def execute(self, work, views, words, report_at, reports):
        """Runs every item. `reports` are the arrays that the words from `report_at` on point to."""

    def bind(self, work):
        prints = work.prints

        def run(first_words, stream):
            fault = aligned_like(0, 16).view(np.int64)
            fault[...] = 0
            records = log.empty() if prints else np.zeros(log.HEADER.size, np.uint8)
            last_words = work.last_words(fault.ctypes.data, _TAG, records.ctypes.data)
            words = np.frombuffer(first_words + last_words, np.int64).copy()
            views = [view._replace(pointer=int(words[k])) for k, view in enumerate(work.views)]
            self.execute(work, views, words, len(first_words) // 8, (fault, records))
            if prints:
                log.show(work.proof, records)
            if fault[0]:
                raise work.proof.bounds_error(int(fault[0]) - _TAG, int(fault[1]))

        return run
