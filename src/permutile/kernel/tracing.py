"""From a function and its arguments' types to a proved program, traced again only if it may differ."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from permutile.ir.nodes import Array, walk
from permutile.ir.printer import render
from permutile.ir.prover import Proof, prove
from permutile.kernel.fingerprint import Volatile, fingerprint
from permutile.kernel.options import CheckMode
from permutile.language.tracer import ScalarArgument, Signature, trace
from permutile.runtime.caches import Bounded

PROGRAMS_KEPT = 1024  # each takes tens of KiB, and a millisecond or two to make again

# Shared by all kernels, so that one that is defined anew in a loop finds its earlier self.
_by_fingerprint: Bounded[Hashable, Proof] = Bounded(PROGRAMS_KEPT)
_by_text: Bounded[Hashable, Proof] = Bounded(PROGRAMS_KEPT)


def state_of(fn: Callable[..., object], constants: Mapping[str, Any]) -> Hashable:
    """All but the arguments that a trace depends on."""
    return fingerprint((fn, *constants.items()) if constants else fn)


def proved_program(
    fn: Callable[..., object],
    arguments: tuple[Array | ScalarArgument, ...],
    constants: Mapping[str, Any],
    checks: CheckMode,
) -> Proof:
    state = state_of(fn, constants)
    key = state, fn.__code__.co_filename, fn.__name__, arguments, checks
    proof = _by_fingerprint.get(key)
    if proof is None:
        proof = _trace_and_prove(fn, Signature(arguments, tuple(constants.items())), checks)
        if not isinstance(state, Volatile):
            _by_fingerprint.put(key, proof)
    return proof


def _trace_and_prove(fn: Callable[..., object], signature: Signature, checks: CheckMode) -> Proof:
    program = trace(fn, signature)
    # Errors quote the source, so the same text from other lines is another program.
    lines = tuple(node.location for node in walk(program.body))
    key = render(program), lines, signature.arguments, checks
    proof = _by_text.get(key)
    if proof is None:
        proof = _by_text.put(key, prove(program, checks))
    return proof
