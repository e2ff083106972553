"""Which cases and peers a run of the benchmark has."""

from importlib.resources import files
from pathlib import Path

from permutile.cli.bench import fused, kernels
from permutile.cli.bench.case import Case
from permutile.cli.bench.peers import installed_peers
from permutile.cli.bench.permutations import random_cases, read_cases
from permutile.cli.parsing import parse_names
from permutile.errors import ArgumentError

WORKLOADS = files("permutile.cli.bench") / "workloads.json"


def choose_cases(file: Path | None, random: int, seed: int, only: str | None, quick: bool) -> list[Case]:
    cases = [*(read_cases(file) if file else ()), *random_cases(random, seed)]
    if not cases and quick and only is None:
        return _first_of_each_group(read_cases(WORKLOADS))
    cases = cases or [*read_cases(WORKLOADS), *kernels.CASES, *fused.CASES]
    if only is None:
        return cases
    wanted = set(parse_names(only))
    if unknown := wanted.difference(*map(_labels, cases)) if wanted else {only}:
        groups = dict.fromkeys(label for case in cases for label in (case.category, case.group))
        raise ArgumentError(
            f"--only: no case or group is named {min(unknown)!r}; the groups are {', '.join(groups)}"
        )
    return [case for case in cases if wanted & _labels(case)]


def _labels(case: Case) -> set[str]:
    return {case.name, case.group, case.category}


def _first_of_each_group(cases: list[Case]) -> list[Case]:
    firsts: dict[str, Case] = {}
    for case in cases:
        firsts.setdefault(case.group, case)
    return list(firsts.values())


def choose_peers(names: str | None, device: str, quick: bool) -> list[str]:
    installed = installed_peers(device)
    if names is None:  # torch.compile takes seconds to compile each case
        return [peer for peer in installed if not (quick and peer == "torch.compile")]
    wanted = [name for name in parse_names(names.lower()) if name != "none"]
    for name in wanted:
        if name not in installed:
            choices = ", ".join([*installed, "none"])
            raise ArgumentError(
                f"--peers: {name!r} is not a peer that is installed for {device}; choose from {choices}"
            )
    return wanted
