"""Finds the syntax of a running function, and makes sure that it is the syntax that was compiled."""

import __future__

import ast
import dis
import inspect
import linecache
import pickle
import re
import threading
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

RUNTIME = "<flow>"  # the free variable through which rewritten code reaches `flow`; no program can spell it

_FILES_REMEMBERED = 16  # a kernel and its helpers are in few files, and a parsed file is large
_PARSER = threading.Lock()  # Python 3.11's parser keeps its recursion depth in shared state

# How a call is compiled depends on the imports of its module, and a function is compiled here without them.
_UNIMPORTANT = frozenset({"PUSH_NULL", "NOP", "EXTENDED_ARG", "RESUME"})
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_CHECK": "LOAD_FAST"}
_LOADS_OF_CONSTANTS = frozenset(dis.hasconst)
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def find_definition(code: CodeType) -> Definition | None:
    """A tree of the caller's own, or None if the source is missing or is no longer this code's."""
    for _ in range(2):  # the lines that Python remembers may be older or newer than the code
        text = "".join(linecache.getlines(code.co_filename))
        for definition in _definitions(text).get(code.co_firstlineno, ()):
            if _compiles_to(definition, code):
                return pickle.loads(pickle.dumps(definition))  # type: ignore[no-any-return]
        linecache.checkcache(code.co_filename)
    return None


def why_not_rewritten(code: CodeType) -> str | None:
    """What keeps run-time control flow from a function, if its source does."""
    if RUNTIME in code.co_freevars:
        return None
    needs = f"Run-time control flow needs the source of {code.co_name}"
    if not linecache.getlines(code.co_filename):
        return f"{needs}, which is not available. Define the function in a file or a notebook cell."
    if code.co_name in ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>") or find_definition(code):
        return None
    return f"{needs}, and its file has changed since it was imported. Reload the module or restart Python."


def compile_like(definition: Definition, code: CodeType) -> CodeType:
    """Compiles a definition with the free variables, file and features of `code`."""
    place: dict[str, Any] = {"lineno": definition.lineno, "col_offset": 0}
    body: list[ast.stmt]
    if isinstance(definition, ast.Lambda):
        body = [ast.Expr(definition, **place)]
    else:  # under its own name it would hide the global that a recursive call means
        body = [ast.FunctionDef(**{**vars(definition), "name": "<function>"})]
    classes = re.findall(r"(\w+)\.(?!<locals>)", code.co_qualname)
    if classes:  # the nearest one is part of every private name
        body = [ast.ClassDef(classes[-1], [], [], body, [], **place)]
        if classes[-1] not in code.co_freevars:
            body.insert(0, ast.Global([classes[-1]], **place))
    names = [ast.arg(name, **place) for name in (*code.co_freevars, RUNTIME)]
    parameters = ast.arguments([], names, None, [], [], None, [])
    module = ast.Module([ast.FunctionDef("<scope>", parameters, body, [], **place)], [])
    with _PARSER:
        flags = code.co_flags & __future__.annotations.compiler_flag
        compiled: CodeType = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(3 if classes else 2):
        compiled = _inner_codes(compiled)[-1]
    return compiled.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _inner_codes(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@lru_cache(maxsize=_FILES_REMEMBERED)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """By the line at which Python says that each starts."""
    try:
        with _PARSER:
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    found: dict[int, list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
            found.setdefault([*decorators, node][0].lineno, []).append(node)
    return found


def _compiles_to(definition: Definition, code: CodeType) -> bool:
    try:
        candidate = compile_like(definition, code)
    except SyntaxError:
        return False
    expanded = _expanded_assertions(code)
    spans = [
        range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for node in (ast.walk(definition) if expanded else ())
        if isinstance(node, ast.Assert)
    ]
    skipped = [span for span in spans if not expanded.isdisjoint(span)]
    return _meaning(candidate, skipped) == _meaning(code, skipped)


def _expanded_assertions(code: CodeType) -> set[int | None]:
    """Lines on which pytest has replaced an `assert` by code of its own."""
    lines = {line for inner in _inner_codes(code) for line in _expanded_assertions(inner)}
    if "@pytest_ar" in code.co_names:
        steps = dis.get_instructions(code)
        lines |= {step.positions.lineno for step in steps if step.argval == "@pytest_ar" and step.positions}
    return lines


def _meaning(code: CodeType, skipped: Sequence[range]) -> Hashable:
    """What a function does, apart from some spans of lines."""
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred.bit_count()]
    interface = names, code.co_argcount, code.co_posonlyargcount, starred, code.co_freevars
    bytecode = dis.Bytecode(code)
    steps = [step for step in bytecode if step.opname not in _UNIMPORTANT]
    offsets = [step.offset for step in steps]

    def summary(step: dis.Instruction) -> Hashable:
        if step.opcode in _JUMPS:
            return step.opname, None if skipped else bisect_left(offsets, step.argval)
        if step.opcode in _LOADS_OF_CONSTANTS:
            return step.opname, _constant(code.co_consts[step.arg or 0], skipped)
        return _SYNONYMS.get(step.opname, step.opname), step.argval

    if not skipped:
        handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        guarded = tuple(bisect_left(offsets, offset) for handler in handlers for offset in handler[:3])
        return interface, guarded, tuple(map(summary, steps))
    # Blocks are laid out differently around the gaps, so the place of each step stands in for their order.
    return interface, frozenset(
        (summary(step), step.positions)
        for step in steps
        if step.positions and (line := step.positions.lineno) and not step.opname.startswith("JUMP")
        if not any(line in span for span in skipped)
    )


def _constant(constant: object, skipped: Sequence[range]) -> Hashable:
    if isinstance(constant, CodeType):
        return _meaning(constant, skipped)
    if isinstance(constant, str):  # a local class holds its qualified name
        return repr(constant.rpartition(".<locals>.")[2])
    return frozenset(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)
