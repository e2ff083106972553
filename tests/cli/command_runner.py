"""Runs the command, in this process or in one of its own."""

import os
import subprocess
import sys

from typer.testing import CliRunner

from permutile.cli.main import app


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def succeed(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result


def refusal(*arguments):
    """The one line of a command that fails."""
    result = invoke(*arguments)
    assert result.exit_code == 1, result.output
    (line,) = result.stderr.splitlines()
    assert line.startswith("permutile: ")
    return line


def start(*arguments, prelude="", **options):
    """A process that runs `prelude`, then the command."""
    code = f"{prelude}\nimport runpy\nrunpy.run_module('permutile', run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TERM": "xterm"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], env=environment, **options)
