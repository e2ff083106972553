"""Runs cases in a child process, so that even one that touches a guard page is named."""

import multiprocessing
import os
import sys
import traceback

import permutile as pt
from support.devices import device_named
from support.fuzz.cases import CASES_PER_CLASS, run_case


def _work(device_name, numbers, position, failures, compiled):
    device = device_named(device_name)
    with device.active():
        while position.value < len(numbers):
            try:
                run_case(device, numbers[position.value])
                position.value += 1
            except Exception:
                traceback.print_exc(limit=-4)
                _give_up_class(numbers, position, failures)
    compiled.value = pt.cache_info().compiled


def _give_up_class(numbers, position, failures):
    """Its other cases would only repeat the news."""
    failed = numbers[position.value] // CASES_PER_CLASS
    failures.value += 1
    while position.value < len(numbers) and numbers[position.value] // CASES_PER_CLASS == failed:
        position.value += 1


def main(start: int = 0, count: int = 10_000, device: str = "cpu", per_class: int = CASES_PER_CLASS):
    """Runs COUNT cases from number START on. A smaller PER_CLASS spreads them over more classes."""
    os.environ["PERMUTILE_ALWAYS_COMPILE"] = "1"
    numbers = [start + k // per_class * CASES_PER_CLASS + k % per_class for k in range(count)]
    context = multiprocessing.get_context("spawn")
    position, failures, compiled = counters = [context.RawValue("q") for _ in range(3)]
    while position.value < count:
        child = context.Process(target=_work, args=(device, numbers, *counters))
        child.start()
        child.join()
        if child.exitcode > 0:
            sys.exit(child.exitcode)
        if child.exitcode < 0:
            print(f"case {numbers[position.value]} died of signal {-child.exitcode}", file=sys.stderr)
            _give_up_class(numbers, position, failures)
    print(f"{count} cases on {device}, {compiled.value} kernels compiled: {failures.value} classes failed")
    sys.exit(failures.value > 0)
