"""Small questions about Python's syntax trees, and small pieces of them."""

import ast
from collections.abc import Iterator

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """A node and those in it, without the insides of functions and classes, or a comprehension's targets."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def assigned_names(statement: ast.stmt) -> set[str]:
    names: set[str | None] = set()
    for node in own_nodes(statement):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.add(node.id)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.MatchMapping():
                names.add(node.rest)
            case _:  # a definition, an exception handler or a pattern
                names.add(getattr(node, "name", None))
    return {name for name in names if name}


def mentioned_names(node: ast.AST) -> set[str]:
    """Those of nested functions too, but not a comprehension's own."""
    if isinstance(node, ast.Name):
        return {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in mentioned_names(child)}
    for clause in getattr(node, "generators", ()):
        names -= mentioned_names(clause.target)
    return names


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def method_call(owner: str, method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), list(arguments), [])


def function_of(parameters: tuple[str, ...], body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), body)
