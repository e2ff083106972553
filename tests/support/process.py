"""This process's memory, and new processes that can import the package and these helpers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import permutile


def resident_bytes(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def peak_growth(call):
    """How far resident memory rose during the call."""
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again from the present
    before = resident_bytes()
    call()
    return resident_bytes("VmHWM") - before


def run_python(*arguments, timeout=600, **environment):
    """Returns the finished process, whose `stdout` has both its streams."""
    roots = [str(Path(file).parents[1]) for file in (permutile.__file__, __file__)]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | environment | {"PYTHONPATH": os.pathsep.join(roots)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        check=False,
    )


def check_python(*arguments, **options):
    """The output of a process that succeeded."""
    process = run_python(*arguments, **options)
    assert process.returncode == 0, process.stdout[-6000:]
    return process.stdout
