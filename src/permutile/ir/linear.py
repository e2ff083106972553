"""Linear arithmetic over unbounded integers: what follows from a set of inequalities.

A goal is proved by refuting its negation with Fourier-Motzkin elimination. Each inequality is divided by its
coefficients' common factor and rounded, which is how divisibility pays off. Giving up is always sound.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

NEAREST_FACTS = 32  # only so many assumptions join a proof, so that long traces cost linear time
ELIMINATION_LIMIT = 200  # inequalities; elimination can square their number at each step
FAR = 2**31  # a bound beyond this bears only on a goal as large, and unbounded unknowns are free to eliminate
CASE_SPLITS = 3  # enough for a clip inside a where; each one doubles the work

Terms: TypeAlias = tuple[tuple[int, int], ...]  # (unknown, coefficient), sorted, none with coefficient 0


@dataclass(frozen=True, slots=True)
class Linear:
    """A constant plus multiples of unknowns. As a fact or a goal, it says that this sum is at least 0."""

    terms: Terms
    constant: int

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        total = dict(self.terms)
        for unknown, coefficient in other.terms:
            total[unknown] = total.get(unknown, 0) + coefficient
        return Linear(
            tuple(sorted([term for term in total.items() if term[1]])), self.constant + other.constant
        )

    def __mul__(self, factor: int) -> Linear:
        terms = tuple([(unknown, coefficient * factor) for unknown, coefficient in self.terms if factor])
        return Linear(terms, self.constant * factor)

    def __neg__(self) -> Linear:
        return self * -1

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -other


def equal(left: Linear, right: Linear) -> list[Linear]:
    return [left - right, right - left]


@dataclass
class Unknown:
    """An integer in `low..high`. All its `facts` hold, and so do all those of at least one of its `cases`."""

    low: int
    high: int
    facts: list[Linear] = field(default_factory=list)
    cases: list[list[Linear]] = field(default_factory=list)


class Solver:
    def __init__(self) -> None:
        self.unknowns: list[Unknown] = []
        self.assumed: dict[Terms, int] = {}

    def fork(self) -> Solver:
        """A solver that knows the same, and whose further assumptions stay its own."""
        forked = Solver()
        forked.unknowns, forked.assumed = self.unknowns, dict(self.assumed)
        return forked

    def unknown(self, low: int, high: int) -> tuple[Linear, Unknown]:
        self.unknowns.append(Unknown(low, high))
        return Linear(((len(self.unknowns) - 1, 1),), 0), self.unknowns[-1]

    def assume(self, facts: Iterable[Linear]) -> None:
        for fact in facts:
            _include(self.assumed, fact)

    def interval(self, form: Linear) -> tuple[int, int]:
        low = high = form.constant
        for number, coefficient in form.terms:
            ends = self.unknowns[number].low * coefficient, self.unknowns[number].high * coefficient
            low, high = low + min(ends), high + max(ends)
        return low, high

    def proves(self, goal: Linear) -> bool:
        low, high = self.interval(goal)
        if low >= 0 or high < 0:
            return low >= 0
        return self._refutes([-goal - 1], ())

    def confines(self, form: Linear, low: int, high: int) -> bool:
        least, greatest = self.interval(form)
        return (least >= low or self.proves(form - low)) and (greatest <= high or self.proves(-form + high))

    def _refutes(self, claims: list[Linear], split: Sequence[int]) -> bool:
        system, involved = self._surroundings(claims)
        if _contradictory(system):
            return True
        open_cases = [number for number in involved if self.unknowns[number].cases and number not in split]
        if not open_cases or len(split) == CASE_SPLITS:
            return False
        chosen = open_cases[0]
        return all(self._refutes(claims + case, (*split, chosen)) for case in self.unknowns[chosen].cases)

    def _surroundings(self, claims: list[Linear]) -> tuple[dict[Terms, int], list[int]]:
        """The claims with the facts that bear on them, and the unknowns in these, the nearest first."""
        system: dict[Terms, int] = {}
        involved: list[int] = []

        def add(fact: Linear) -> None:
            _include(system, fact)
            involved.extend([number for number, _ in fact.terms if number not in involved])

        for claim in claims:
            add(claim)
        about_overflow = any(abs(claim.constant) >= FAR for claim in claims)
        unused = dict(self.assumed)
        for position, number in enumerate(involved):  # the list grows on the way
            unknown = self.unknowns[number]
            for sign, bound in ((1, -unknown.low), (-1, unknown.high)):
                if bound < FAR or about_overflow:
                    _include(system, Linear(((number, sign),), bound))
            if position >= NEAREST_FACTS:
                continue
            for fact in unknown.facts:
                add(fact)
            for terms in list(unused):
                if len(self.assumed) - len(unused) == NEAREST_FACTS:
                    break
                if any(other == number for other, _ in terms):
                    add(Linear(terms, unused.pop(terms)))
        return system, involved


def _include(system: dict[Terms, int], fact: Linear) -> None:
    """Adds a fact in lowest terms, keeping the stronger of two that differ only in their constants."""
    terms, constant = fact.terms, fact.constant
    factor = math.gcd(*[coefficient for _, coefficient in terms])
    if factor > 1:
        terms = tuple([(unknown, coefficient // factor) for unknown, coefficient in terms])
        constant //= factor
    system[terms] = min(constant, system.get(terms, constant))


def _contradictory(system: dict[Terms, int]) -> bool:
    while system.pop((), 0) >= 0:
        if not system or len(system) > ELIMINATION_LIMIT:
            return False
        below: dict[int, list[tuple[int, Terms]]] = {}
        above: dict[int, list[tuple[int, Terms]]] = {}
        for terms in system:
            for unknown, coefficient in terms:
                (below if coefficient > 0 else above).setdefault(unknown, []).append(
                    (abs(coefficient), terms)
                )
        sides = [(below.get(unknown, []), above.get(unknown, [])) for unknown in below | above]
        lower, upper = (
            [(weight, Linear(terms, system.pop(terms))) for weight, terms in side]
            for side in min(sides, key=_elimination_cost)
        )
        for lower_weight, lower_bound in lower:
            for upper_weight, upper_bound in upper:
                _include(system, lower_bound * upper_weight + upper_bound * lower_weight)
    return True


def _elimination_cost(sides: tuple[list[tuple[int, Terms]], list[tuple[int, Terms]]]) -> tuple[bool, int]:
    """Unknowns with unit weights on one side go first: eliminating them forgets nothing about integers."""
    lower, upper = sides
    lossy = any(weight > 1 for weight, _ in lower) and any(weight > 1 for weight, _ in upper)
    return lossy, len(lower) * len(upper)
