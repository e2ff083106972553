"""Reads from a function's bytecode which outside values it can reach."""

import dis
import functools
from types import CodeType
from typing import NamedTuple, TypeAlias

CODES_KEPT = 1024

# A name and the attributes taken from it at once: ("config", "model", "eps") for `config.model.eps`.
Path: TypeAlias = tuple[str, ...]


class References(NamedTuple):
    globals: tuple[Path, ...]  # builtins among them
    cells: tuple[tuple[int, Path], ...]  # each with its place in the closure
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=CODES_KEPT)
def references(code: CodeType) -> References:
    """Those of the functions and comprehensions nested in it count too."""
    global_paths: dict[Path, None] = {}
    cell_paths: dict[Path, None] = {}
    imports: list[str] = []
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for position, step in enumerate(instructions):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            global_paths[_path(instructions, position)] = None
        elif step.opname in ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"):
            cell_paths[_path(instructions, position)] = None
        elif step.opname == "IMPORT_NAME":
            imports.append(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = references(constant)
            global_paths.update(dict.fromkeys(inner.globals))
            cell_paths.update(dict.fromkeys(path for _, path in inner.cells))
            imports += inner.imports
    free = code.co_freevars
    cells = tuple((free.index(path[0]), path) for path in cell_paths if path[0] in free)
    return References(tuple(global_paths), cells, tuple(imports))


def _path(instructions: list[dis.Instruction], position: int) -> Path:
    end = position + 1
    while end < len(instructions) and instructions[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        end += 1
    return tuple(step.argval for step in instructions[position:end])
