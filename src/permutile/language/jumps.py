"""Turns `return`, `continue` and `break` into assignments where what they skip can move into an `else`.

The result is plain Python with the same meaning. A jump that stays works only under constant conditions.
"""

import ast
import itertools
from collections.abc import Callable
from typing import TypeAlias

from permutile.language.syntax import assign, load, own_nodes

Statements: TypeAlias = list[ast.stmt]

RESULT = "<result>"

_LOOPS = (ast.For, ast.While)


def _always_jumps(body: Statements) -> bool:
    if not body:
        return False
    last = body[-1]
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Continue | ast.Break)


def _replace_last_jumps(
    body: Statements, kinds: tuple[type, ...], replacement: Callable[[ast.stmt | None], Statements]
) -> Statements:
    """Calls `replacement` for each way in which the body ends: with a jump of these kinds, or with None."""
    for position, statement in enumerate(body):
        if isinstance(statement, kinds) and statement is body[-1]:
            return body[:position] + replacement(statement)
        if not isinstance(statement, ast.If) or not any(
            isinstance(node, kinds) for node in _jumps([statement])
        ):
            continue
        rest = body[position + 1 :]
        if _always_jumps(statement.body):
            statement.orelse += rest
        elif _always_jumps(statement.orelse) or not rest:
            statement.body += rest
        else:
            continue
        statement.body = _replace_last_jumps(statement.body, kinds, replacement) or [ast.Pass()]
        statement.orelse = _replace_last_jumps(statement.orelse, kinds, replacement)
        return body[: position + 1]
    return body + replacement(None)


def _jumps(body: Statements) -> list[ast.stmt]:
    """The jumps that leave this body."""
    nodes = [node for statement in body for node in own_nodes(statement)]
    caught = {
        jump
        for loop in nodes
        if isinstance(loop, _LOOPS)
        for statement in loop.body
        for jump in own_nodes(statement)
        if not isinstance(jump, ast.Return)
    }
    return [
        node
        for node in nodes
        if isinstance(node, ast.Return | ast.Continue | ast.Break) and node not in caught
    ]


def without_early_returns(body: Statements) -> Statements:
    if all(jump is body[-1] for jump in _jumps(body)):
        return body

    def keep_result(jump: ast.stmt | None) -> Statements:
        value = jump.value if isinstance(jump, ast.Return) else None
        return [ast.copy_location(assign(RESULT, value or ast.Constant(None)), jump or body[-1])]

    end = ast.copy_location(ast.Return(load(RESULT)), body[-1])
    return [*_replace_last_jumps(body, (ast.Return,), keep_result), end]


class LoopJumps(ast.NodeTransformer):
    """Handles the loops of one function. One with a `break` gets a flag for whether it is still going."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def visit(self, node: ast.AST) -> ast.AST | Statements:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            return node
        self.generic_visit(node)
        return self._loop(node) if isinstance(node, _LOOPS) else node

    def _loop(self, loop: ast.For | ast.While) -> Statements:
        number = next(self._numbers)
        going, item = f"<going {number}>", f"<item {number}>"

        def stop(jump: ast.stmt | None) -> Statements:
            return (
                [ast.copy_location(assign(going, ast.Constant(False)), jump)]
                if isinstance(jump, ast.Break)
                else []
            )

        breaks = [jump for jump in _jumps(loop.body) if isinstance(jump, ast.Break)]
        # Only a real `break` skips the loop's `else`.
        kinds = (ast.Continue,) if loop.orelse or not breaks else (ast.Continue, ast.Break)
        loop.body = _replace_last_jumps(loop.body, kinds, stop) or [ast.Pass()]
        if set(breaks) <= set(_jumps(loop.body)):
            return [loop]
        if isinstance(loop, ast.While):
            loop.test = ast.copy_location(ast.BoolOp(ast.And(), [load(going), loop.test]), loop.test)
        else:
            turn = ast.If(load(going), [ast.Assign([loop.target], load(item)), *loop.body], [])
            stopped = ast.Compare(load(going), [ast.Is()], [ast.Constant(False)])
            loop.target, loop.body = ast.Name(item, ast.Store()), [turn, ast.If(stopped, [ast.Break()], [])]
        return [ast.copy_location(assign(going, ast.Constant(True)), loop), loop]
