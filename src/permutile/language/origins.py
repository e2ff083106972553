"""Tells the user's code from ours and from that of the libraries under us."""

import sys
from collections.abc import Mapping
from typing import Any

from permutile.ir.nodes import Location

_LIBRARIES = sys.stdlib_module_names | {"numpy", "ml_dtypes", "torch", "jax", "cupy"}
_OURS = ("permutile.language", "permutile.ir")


def is_library(module: object) -> bool:
    """Whether a module of this name is one that no kernel is written in."""
    return isinstance(module, str) and (module.startswith(_OURS) or _is_foreign(module))


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and module != "builtins"


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether code with these globals may be part of a kernel."""
    return not is_library(namespace.get("__name__"))


def here() -> Location | None:
    """The innermost line of a kernel that is running."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        if frame.f_globals.get("__package__") != __package__ and is_users(frame.f_globals):
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
