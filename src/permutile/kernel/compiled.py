"""What `kernel.compile` returns."""

import functools

from permutile.ir.printer import render
from permutile.ir.prover import Proof
from permutile.lower.launch import Schedule
from permutile.lower.variant import Variant
from permutile.runtime import llvm


class CompiledKernel:
    """A kernel at each step of its compilation, for one target and one class of arguments.

    Attributes:
        target: LLVM's name for the processor.
        ir: The tile program, without the checks that were proved or moved to the launch.
        checks: Every check, with its `kind`, `line`, `description` and `where` it is settled.
    """

    def __init__(self, proof: Proof, variant: Variant, text: str, schedule: Schedule) -> None:
        self._name, self._text = proof.program.name, text
        self.variant, self.schedule = variant, schedule
        self.target = variant.target.name
        self.ir = render(proof.program)
        self.checks = proof.checks

    @functools.cached_property
    def llvm(self) -> str:
        """The optimised LLVM IR."""
        return llvm.optimise(self._text, self.variant.target)

    @functools.cached_property
    def assembly(self) -> str:
        """The processor's assembly, or PTX."""
        return llvm.assembly(self._text, self.variant.target)

    def __repr__(self) -> str:
        return f"<kernel {self._name} compiled for {self.target}: {self.schedule.strategy}>"
