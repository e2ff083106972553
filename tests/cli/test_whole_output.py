"""The output appears whole or not at all."""

import errno
import os
import pty
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from command_runner import refusal, start, succeed

from permutile.cli.files import output

X = np.arange(160 * 200, dtype="f4").reshape(160, 200)
EARLIER = b"an earlier file"
PERMUTE = ("permute", "in.npy", "out.npy", "--axes", "1,0", "--memory", "8KiB")

# Sends the process a signal in the middle of the data.
SIGNAL_MIDWAY = """
import itertools, os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
writes, pwrite = itertools.count(), os.pwrite
def write_or_signal(*arguments):
    if next(writes) == 10:
        os.kill(os.getpid(), {number})
    return pwrite(*arguments)
os.pwrite = write_or_signal
"""
NAMED_ONLY = "from permutile.cli.files import output; output._open_nameless = lambda folder: None"


@pytest.fixture(autouse=True)
def files(in_tmp_path):
    np.save("in.npy", X)
    Path("out.npy").write_bytes(EARLIER)


@pytest.fixture(params=["nameless", "named"])
def either_kind_of_file(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(output, "_open_nameless", lambda folder: None)


def assert_untouched():
    assert sorted(os.listdir()) == ["in.npy", "out.npy"]
    assert Path("out.npy").read_bytes() == EARLIER


def assert_written(name="out.npy"):
    assert np.array_equal(np.load(name), X.T)
    assert not [name for name in os.listdir() if name.startswith(".")]


@pytest.mark.usefixtures("either_kind_of_file")
def test_an_existing_output_needs_force_and_keeps_its_mode():
    os.chmod("out.npy", 0o640)
    assert "out.npy already exists; add --force" in refusal(*PERMUTE)
    assert_untouched()
    assert succeed(*PERMUTE, "--force").output == ""
    assert_written()
    assert os.stat("out.npy").st_mode & 0o777 == 0o640


@pytest.mark.usefixtures("either_kind_of_file")
def test_a_new_output_has_the_mode_of_any_new_file():
    succeed("permute", "in.npy", "n" * 255)
    assert os.stat("n" * 255).st_mode == os.stat("in.npy").st_mode


@pytest.mark.usefixtures("either_kind_of_file")
def test_the_output_may_be_the_input():
    assert "--force" in refusal("permute", "in.npy", "./in.npy")
    succeed("permute", "in.npy", "./in.npy", "--memory", "8KiB", "--force")
    assert_written("in.npy")


def test_symbolic_links_are_followed_and_kept():
    os.symlink("in.npy", "source")
    os.symlink("out.npy", "target")
    assert "--force" in refusal("permute", "source", "target")
    succeed("permute", "source", "target", "--force")
    assert os.readlink("target") == "out.npy"
    assert_written()


def test_an_output_that_cannot_be_a_file():
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    assert "is a directory" in refusal("permute", "in.npy", ".", "--force")
    assert "is a pipe" in refusal("permute", "in.npy", "pipe", "--force")
    assert "cannot write loop: Too many levels" in refusal("permute", "in.npy", "loop", "--force")
    assert "cannot write gone/out.npy: No such file" in refusal("permute", "in.npy", "gone/out.npy")


@pytest.mark.usefixtures("either_kind_of_file")
@pytest.mark.parametrize(("call", "successes"), [("posix_fallocate", 0), ("pwrite", 10), ("fsync", 0)])
def test_a_full_disk(monkeypatch, call, successes):
    real, allowed = getattr(os, call), iter(range(successes))

    def fill_up(*arguments):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    monkeypatch.setattr(os, call, fill_up)
    assert "cannot write out.npy: No space left on device" in refusal(*PERMUTE, "--force")
    assert_untouched()


def test_a_limit_on_the_size_of_files():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))"
    process = start(*PERMUTE, "--force", prelude=limit)
    assert process.communicate() == ("", "permutile: cannot write out.npy: File too large\n")
    assert process.returncode == 1
    assert_untouched()


def test_an_input_that_shrinks_meanwhile(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: os.truncate("in.npy", 9000))
    assert "in.npy was truncated while it was being read" in refusal(*PERMUTE, "--force")
    assert_untouched()


@pytest.mark.usefixtures("either_kind_of_file")
def test_an_output_that_appears_meanwhile_is_kept(monkeypatch):
    os.remove("out.npy")
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: Path("out.npy").write_bytes(EARLIER))
    assert "already exists" in refusal(*PERMUTE)
    assert_untouched()


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGINT, "permutile: interrupted\n"), (signal.SIGTERM, ""), (signal.SIGHUP, "")],
)
def test_a_signal_leaves_nothing_behind_on_any_file_system(number, message):
    process = start(*PERMUTE, "--force", prelude=SIGNAL_MIDWAY.format(number=int(number)) + NAMED_ONLY)
    assert process.communicate() == ("", message)
    assert process.returncode == 128 + number
    assert_untouched()


def test_a_kill_leaves_nothing_behind():
    try:
        os.close(os.open(".", os.O_WRONLY | os.O_TMPFILE))
    except OSError:
        pytest.skip("this file system has no nameless files")
    process = start(*PERMUTE, "--force", prelude=SIGNAL_MIDWAY.format(number=int(signal.SIGKILL)))
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert_untouched()


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    with start(*PERMUTE, "--force", stderr=terminal) as process, open(screen, "rb", buffering=0) as reader:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how a terminal says that its last writer has gone
            while text := reader.read(4096):
                shown += text
    assert process.returncode == 0
    assert b"100%" in shown
    assert_written()
