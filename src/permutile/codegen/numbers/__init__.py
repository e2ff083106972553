"""Arithmetic, casts and math functions, lane by lane, for every target.

Values come and go as `storage(dtype)`, in any number of lanes. No lane's result depends on another lane or on
the number of lanes, a lane may be undefined, and the machine code calls no library.
"""

from permutile.codegen.numbers.casts import cast
from permutile.codegen.numbers.functions import apply

__all__ = ["apply", "cast"]
