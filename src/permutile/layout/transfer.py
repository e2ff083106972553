"""Copies between the host and a GPU. Bytes cross the bus as one block, and the GPU puts them in order."""

from permutile.arrays import Operand, launching
from permutile.arrays.numpy_adapter import ADAPTER as NUMPY
from permutile.layout.move import MOVE
from permutile.layout.results import temporary
from permutile.overlap import same_elements
from permutile.runtime import cuda
from permutile.view import View


def transfer(output: Operand, source: Operand) -> None:
    """The two are on different devices, and the source broadcasts to the output. It blocks."""
    if not output.view.nbytes:
        return
    if output.view.device == "cpu":
        _download(output.view, source)
    elif source.view.device == "cpu":
        _upload(output, source.view)
    else:
        host = temporary(source.view, NUMPY, "cpu")
        _download(host.view, source)
        _upload(output, host.view)


def _upload(output: Operand, source: View) -> None:
    source = _without_repeats(source)
    if _has_gaps(source):
        packed = temporary(source, NUMPY, "cpu")
        MOVE.perform([packed.view, source], (), 0)
        source = packed.view
    device, (low, high) = output.view.device, source.span()
    if _lie_alike(source, output.view):
        with launching([output]) as stream:
            cuda.copy_to_device(output.view.span()[0], low, high - low, device, stream)
        return
    staging = temporary(source, output.adapter, device)
    start = staging.view.span()[0]
    with launching([output, staging]) as stream:
        cuda.copy_to_device(start, low, high - low, device, stream)
        arrived = source._replace(pointer=start + source.pointer - low, device=device)
        MOVE.perform([output.view, arrived], (), stream)


def _download(output: View, source: Operand) -> None:
    if _has_gaps(output):
        packed = temporary(output, NUMPY, "cpu")
        _download(packed.view, source)
        MOVE.perform([output, packed.view], (), 0)
        return
    device, (low, high) = source.view.device, output.span()
    ready = source if _lie_alike(source.view, output) else temporary(output, source.adapter, device)
    with launching([source] if ready is source else [source, ready]) as stream:
        if ready is not source:
            MOVE.perform([ready.view, source.view], (), stream)
        cuda.copy_to_host(low, ready.view.span()[0], high - low, device, stream)


def _without_repeats(view: View) -> View:
    """An axis of stride 0 need cross only once."""
    return view._replace(
        shape=tuple(extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True))
    )


def _has_gaps(view: View) -> bool:
    low, high = view.span()
    return high - low > view.nbytes


def _lie_alike(a: View, b: View) -> bool:
    """Whether the bytes of one, copied as they lie, make the other."""
    return a.dtype == b.dtype and same_elements(a, b._replace(pointer=a.pointer, device=a.device))
