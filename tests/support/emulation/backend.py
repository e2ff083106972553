"""Stands in for the CPU's backend, so that every public call runs the CUDA schedule on NumPy arrays."""

from permutile.runtime.backends import Backend
from permutile.runtime.counters import counters
from support.emulation.intrinsics import EmulatedIntrinsics, emulated_target
from support.emulation.launch import run_both_ways
from support.emulation.machine import load
from support.foreign import ForeignExecutable


class EmulatedBackend(Backend):
    target = property(lambda self: emulated_target())

    def __init__(self):
        super().__init__("cpu")

    def generate(self, variant):
        from permutile.codegen.generate import generate

        return generate(variant, EmulatedIntrinsics)

    def load(self, code, schedule):
        return _Emulated(load(code.decode()), schedule)

    def _compile(self, variant, key):
        """Nothing goes to disk: the code holds numbers of places, which only this process knows."""
        text, schedule = self.generate(variant)
        counters.compiled += 1
        return self.load(text.encode(), schedule)


class _Emulated(ForeignExecutable):
    def __init__(self, kernel, schedule):
        super().__init__(schedule)
        self._kernel = kernel

    def execute(self, work, views, words, report_at, reports):
        written = [array.number for array in work.proof.program.outputs]
        outputs, inputs = [views[k] for k in written], [v for k, v in enumerate(views) if k not in written]
        blocks = self.items(work)
        run_both_ways(self._kernel, words, report_at, blocks, self.schedule, outputs=outputs, inputs=inputs)
