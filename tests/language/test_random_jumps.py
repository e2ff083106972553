"""Random nests of loops, branches and jumps give Python's result or are refused."""

import random
import runpy

import numpy as np
import pytest
from kernel_runs import both_ways

import permutile as pt
from permutile import language as tl

PROGRAMS_PER_SEED = 12


def random_block(rng, depth, in_loop):
    def condition():
        return rng.choice(["a > b", "total % 3 == 0", "i == 1", "a and total & 1", "not 0 < b < 3", "FLAG"])

    def indented(in_loop):
        return ["    " + line for line in random_block(rng, depth - 1, in_loop)]

    lines = []
    for _ in range(rng.randint(1, 3)):
        choice = rng.randrange(6 if depth else 2)
        if choice == 0:
            lines.append(f"total = (total * 3 + {rng.choice('abi')} + {rng.randrange(9)}) % 1009")
        elif choice == 1:
            jump = rng.choice(
                ["break", "continue"] if in_loop and rng.random() < 0.8 else ["return total - 5"]
            )
            lines += [f"if {condition()}:", "    total += 7", f"    {jump}"]
        elif choice < 4:
            lines += [f"if {condition()}:", *indented(in_loop)]
            lines += ["else:", *indented(in_loop)] if rng.random() < 0.5 else []
        else:
            counted = [f"for i in {rng.choice(['range(a)', 'range(b, 3)', '(0, 1)'])}:"]
            turns = f"turns{depth}"
            bounded = [f"{turns} = 0", f"while {turns} < {rng.choice('a2')}:", f"    {turns} += 1"]
            lines += [*(counted if choice == 4 else bounded), *indented(True)]
            lines += ["else:", *indented(in_loop)] if rng.random() < 0.15 else []
    return lines


def random_function(rng, path):
    body = ["total, i = 1, 0", *random_block(rng, 2, False), "return total * 10 + i"]
    path.write_text(
        f"FLAG = {rng.random() < 0.5}\ndef fn(a, b):\n" + "".join(f"    {line}\n" for line in body)
    )
    return runpy.run_path(str(path))["fn"]


def tabulate(dst, *, fn):
    dst.store(fn(*tl.block_index()))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("seed", range(4))
def test_random_program(device, tmp_path, seed):
    rng, refused = random.Random(seed), 0
    for number in range(PROGRAMS_PER_SEED):
        fn = random_function(rng, path := tmp_path / f"program{number}.py")
        try:
            results = both_ways(device, tabulate, np.zeros((4, 4), np.int64), (1, 1), fn=fn)
        except pt.CompileError as error:
            assert "cannot leave" in str(error), path.read_text()
            refused += 1
            continue
        for result in results:
            assert result.tolist() == [[fn(a, b) for b in range(4)] for a in range(4)], path.read_text()
    assert refused < PROGRAMS_PER_SEED / 2
