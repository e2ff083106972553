"""Several processes, one cache on disk."""

import re
from concurrent.futures import ThreadPoolExecutor

from support.process import check_python


def test_two_processes_fill_one_cache(tmp_path):
    def kernels_compiled(_=None):
        """By a process that has checked the results of the same few calls."""
        arguments = "-m", "support.fuzz", "--count", 5, "--per-class", 1
        output = check_python(*arguments, PERMUTILE_CACHE_DIR=str(tmp_path / "cache"))
        return int(re.search(r"(\d+) kernels compiled", output)[1])

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(kernels_compiled, range(2))) >= 5
    assert kernels_compiled() == 0
