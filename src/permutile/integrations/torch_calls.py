"""The layout functions on tensors that torch differentiates, batches or traces."""

from typing import Any

import torch

from permutile.arrays.torch_adapter import needs_gradient


def is_tracked(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (torch.compiler.is_compiling() or needs_gradient(x))
