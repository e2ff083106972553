"""Chooses the stream of a launch, and ties it to the streams of those who lent the arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from permutile.arrays.adapter import DEFAULT_STREAM, Operand
from permutile.runtime import cuda


@contextmanager
def launching(operands: Sequence[Operand]) -> Iterator[int]:
    """Yields the stream on which to queue work on `operands`, which include results and temporaries."""
    on_gpu = [operand for operand in operands if operand.view.device != "cpu"]
    if not on_gpu:
        yield DEFAULT_STREAM
        return
    stream = _choose_stream(on_gpu)
    for operand in on_gpu:
        operand.adapter.before_launch(operand, stream)
    try:
        yield stream
    finally:
        for operand in on_gpu:
            operand.adapter.after_launch(operand, stream)


def _choose_stream(operands: Sequence[Operand]) -> int:
    """That of `pt.stream`, else a framework's current stream, else the one that a producer names."""
    frameworks_first = sorted(operands, key=lambda operand: not operand.adapter.has_current_stream)
    wishes = [cuda.override(), *(operand.stream for operand in frameworks_first)]
    return next((stream for stream in wishes if stream is not None), DEFAULT_STREAM)
