"""Each script in examples/ checks itself."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).resolve().parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_example(device, script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script), device.string])
    runpy.run_path(str(script), run_name="__main__")
    assert f" on {device.string}" in capsys.readouterr().out
