"""Derives the polynomials of `permutile.codegen.numbers.coefficients`. Run it to print them.

Each is a least-squares fit at Chebyshev nodes, weighted by how much its error matters in the final result,
which comes within a fraction of a bit of the minimax polynomial. Coefficients are rounded one at a time,
lowest first, and the rest are fitted again to make up for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp

NODES = 48
DIGITS = 80
PRECISION = {32: 24, 64: 53}


class Problem(NamedTuple):
    function: Callable
    weight: Callable  # from an error of the polynomial to the relative error of the result
    low: float
    high: float
    degree: int


def problems(bits):
    single = bits == 32

    def over_root(function):
        return lambda z: function(mp.sqrt(z)) / mp.sqrt(z)

    sine, atanh, atan, erf = map(over_root, (mp.sin, mp.atanh, mp.atan, mp.erf))
    table = {
        "EXP": Problem(lambda r: (mp.expm1(r) - r) / r**2, abs, -0.347, 0.347, 4 if single else 9),
        "LOG": Problem(
            lambda z: (2 * atanh(z) - 2 - 2 * z / 3) / z**2,
            lambda z: z * z / 2,
            0,
            0.0295,
            1 if single else 6,
        ),
        "SIN": Problem(lambda z: (sine(z) - 1) / z, abs, 0, 0.63, 2 if single else 5),
        "COS": Problem(lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, abs, 0, 0.63, 3 if single else 6),
        "ERF_NEAR": Problem(lambda z: erf(z) - 1, lambda z: 1, 0, 1, 6 if single else 12),
        "ERF_FAR": Problem(
            lambda t: mp.log(mp.erfc(1 + t)),
            lambda t: mp.erfc(1 + t),
            0,
            3 if single else 5,
            5 if single else 16,
        ),
    }
    atan_rest = Problem(lambda z: (atan(z) - 1 + z / 3) / z**2, lambda z: z * z, 0, 0.1717, 11)
    return table if single else {**table, "ATAN": atan_rest}


def fit(problem, bits):
    """The coefficients, constant term first, and the largest weighted error at the nodes."""
    with mp.workdps(DIGITS):
        middle, radius = mp.mpf(problem.high + problem.low) / 2, mp.mpf(problem.high - problem.low) / 2
        nodes = [middle + radius * mp.cospi(mp.mpf(2 * k + 1) / (2 * NODES)) for k in range(NODES)]
        columns = [[problem.weight(x) * x**power for x in nodes] for power in range(problem.degree + 1)]
        gram = mp.matrix([[mp.fdot(u, v) for v in columns] for u in columns])
        rest = [problem.weight(x) * problem.function(x) for x in nodes]
        coefficients = []
        for power, column in enumerate(columns):
            best = mp.lu_solve(gram[power:, power:], [mp.fdot(u, rest) for u in columns[power:]])[0]
            with mp.workprec(PRECISION[bits]):
                coefficients.append(float(+best))
            rest = [r - coefficients[-1] * c for r, c in zip(rest, column, strict=True)]
        return tuple(coefficients), float(max(map(abs, rest)))


if __name__ == "__main__":
    for bits in PRECISION:
        for name, problem in problems(bits).items():
            coefficients, error = fit(problem, bits)
            print(f"{name}[{bits}] = {coefficients}  # error {error * 2 ** PRECISION[bits]:.2g} half-ulp")
