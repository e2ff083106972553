"""Copies a program without what no store, print or check needs."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from permutile.ir import nodes as ir

_OPERAND_FIELDS = frozenset(
    {"source", "operands", "parts", "index", "indices", "pad", "value", "limit", "items"}
    | {"start", "stop", "step", "condition"}
)


def prune(
    program: ir.Program, checks: Collection[ir.CheckIndex], masks: Mapping[ir.Node, tuple[bool, ...]]
) -> ir.Program:
    """Keeps only these of the index checks, and gives these accesses new masks."""
    live = _live(program.body, checks)
    copies: dict[ir.Node, ir.Node] = {}

    def renamed(item: Any) -> Any:
        return (
            tuple([copies.get(part, part) for part in item])
            if type(item) is tuple
            else copies.get(item, item)
        )

    def copy_body(body: ir.Body) -> ir.Body:
        return [copy_node(node) for node in body if node in live]

    def copy_node(node: ir.Node) -> ir.Node:
        fields = vars(node)
        changes: dict[str, Any] = {name: copy_body(old) for name, old in fields.items() if type(old) is list}
        for name, old in fields.items():
            if name in ("carries", "merges"):
                changes[name] = tuple(
                    group._make(map(renamed, group)) for group in old if group.variable in live
                )
            elif name in _OPERAND_FIELDS and (new := renamed(old)) != old:
                changes[name] = new
        if node in masks:
            changes["masked"] = masks[node]
        if changes:
            copies[node] = replace(node, **changes)
        return copies.get(node, node)

    return replace(program, body=copy_body(program.body))


def _live(body: ir.Body, checks: Collection[ir.CheckIndex]) -> set[ir.Node]:
    needs: dict[ir.Node, list[ir.Node]] = {}
    pending: list[ir.Node] = list(checks)

    def survey(body: ir.Body, around: tuple[ir.Node, ...]) -> None:
        for node in body:
            if isinstance(node, ir.For | ir.While | ir.If):
                controls = (
                    (node.start, node.stop, node.step) if isinstance(node, ir.For) else (node.condition,)
                )
                needs[node] = [*around, *controls]
                for variable, *sources in node.merges if isinstance(node, ir.If) else node.carries:
                    needs[variable] = [node, *sources]
                for inner in ir.bodies(node):
                    survey(inner, (node,))
            else:
                needs[node] = [*around, *ir.operands(node)]
                if isinstance(node, ir.Store | ir.Print):
                    pending.append(node)

    survey(body, ())
    live: set[ir.Node] = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += needs.get(node, ())
    return live
