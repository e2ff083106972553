# mypy: allow-untyped-calls
"""Keeps `torch.compile` out of permutile's insides, where it would swap arrays behind their raw addresses."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def under_dynamo() -> bool:
    """Whether Dynamo is tracing this call, or stands ready to compile the frames below it."""
    if "torch._dynamo" not in sys.modules:
        return False
    import torch

    return torch.compiler.is_dynamo_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def outside_graphs(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`torch.compiler.disable`, for a function that is defined whether or not torch is ever imported."""
    disabled: Callable[Parameters, Result] | None = None

    @functools.wraps(fn)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        nonlocal disabled
        if not under_dynamo():
            return fn(*args, **kwargs)
        if disabled is None:
            import torch

            # All wrappers share this code, which Dynamo would compile anew for each until it gave up.
            torch._dynamo.decorators.skip(call)
            disabled = torch.compiler.disable(fn, reason="this permutile call is not a torch operator")
        return disabled(*args, **kwargs)

    return call
