"""`tl.print` reaches Python's own stdout."""

import numpy as np

import permutile as pt
from permutile.runtime import log
from support.sample_kernels import announce

LINES = [f"block {block} [{2 * block} {2 * block + 1}]" for block in range(4)]


def run(device):
    announce(pt.partition(device.put(np.zeros(8)), (2,)), device.put(np.arange(8)))


def test_lines_come_in_block_order_before_the_call_returns(device, capsys):
    for _ in range(2):
        run(device)
        assert capsys.readouterr().out.splitlines() == LINES


def test_an_overflow_is_reported_and_no_line_is_invented(device, capsys, monkeypatch):
    monkeypatch.setattr(log, "CAPACITY", 100)
    run(device)
    *lines, notice = capsys.readouterr().out.splitlines()
    assert len(lines) == 2
    assert set(lines) < set(LINES)
    assert "overflowed" in notice
