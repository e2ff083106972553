"""Answers questions about a program's values with new values, also through its loops and branches."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeAlias

from permutile.dtypes import DType
from permutile.ir import build
from permutile.ir import nodes as ir
from permutile.ir.edges import Edges
from permutile.view import Shape

Group: TypeAlias = ir.Carry | ir.Merge

# A query is a method and its arguments. The method yields the queries that it needs answered, so that a long
# chain of operations needs no deep recursion.
_Query: TypeAlias = tuple[Any, ...]
Answering: TypeAlias = Generator[_Query, Any, Any]


class Queries:
    """Makes new values from those that `edges` knows. They are in no body.

    Attributes:
        shadows: For a loop's or a branch's variable, the new ones that have to be carried or merged with it.
            Each key is a query, whose first argument is that variable.
    """

    def __init__(
        self, edges: Edges, definition: Callable[[ir.Value], ir.Value], groups: Mapping[ir.Value, Group]
    ) -> None:
        self.shadows: dict[_Query, Group] = {}
        self._edges, self._definition, self._groups = edges, definition, groups
        self._answers: dict[_Query, Any] = {}

    def _answer(self, query: _Query) -> Any:
        if query in self._answers:  # Asking again about a variable would replace its shadow, which is in use.
            return self._answers[query]
        stack, answer = [(query, query[0](*query[1:]))], None
        while stack:
            query, steps = stack[-1]
            try:
                wanted = steps.send(answer)
            except StopIteration as finished:
                answer = self._answers[query] = finished.value
                stack.pop()
                continue
            answer = self._answers.get(wanted)
            if wanted not in self._answers:
                stack.append((wanted, wanted[0](*wanted[1:])))
        return answer

    def _shadow(
        self,
        query: _Query,
        shape: Shape,
        dtype: DType,
        needless: Callable[[ir.Value], Any],
        blank: Any = None,
    ) -> Answering:
        """Answers a query about a variable with another variable, which is set wherever that one is.

        None is needed if each value that the variable takes has the answer `needless(value)`.
        """
        method, variable, *arguments = query
        group = self._groups[variable]
        if query not in self.shadows:
            known = len(self._answers)
            self._answers[query] = needless(variable)  # what the next turn sees, if this guess is right
            for value in group[1:]:
                if (yield (method, value, *arguments)) is not needless(value):
                    break
            else:
                return needless(variable)
            while len(self._answers) > known:
                self._answers.popitem()
        shadow = self._answers[query] = ir.Variable(shape, dtype, location=variable.location)
        taken = []
        for value in group[1:]:
            answer = yield (method, value, *arguments)
            taken.append(build.broadcast(build.constant(blank, dtype) if answer is None else answer, shape))
        self.shadows[query] = type(group)(shadow, *taken)
        return shadow
