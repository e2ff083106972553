"""An output file that appears whole or not at all."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from permutile.errors import ArgumentError

NEW_FILE_MODE = 0o666  # less the umask, as for any new file
_OPEN_FILES = Path("/proc/self/fd")
# What a kernel or file system says when it lacks an optional call.
_NOT_OFFERED = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL)


@contextmanager
def whole_file(path: Path, size: int, *, force: bool) -> Iterator[int]:
    """Yields a descriptor. Only when the block ends well is the file synced to disk and given its name."""
    final = Path(os.path.realpath(path))  # a symbolic link stays, and leads to the new file
    earlier = _earlier_file(path, force)
    partial = f".permutile-{secrets.token_hex(8)}.partial"
    with ExitStack() as cleanup:
        folder = os.open(final.parent, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, folder)
        cleanup.callback((final.parent / partial).unlink, missing_ok=True)
        descriptor = nameless = _open_nameless(folder)
        if descriptor is None:
            descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, NEW_FILE_MODE, dir_fd=folder)
        cleanup.callback(os.close, descriptor)
        if earlier:
            with suppress(PermissionError):  # some file systems have no modes
                os.fchmod(descriptor, earlier.st_mode & 0o777)
        with _if_offered():
            os.posix_fallocate(descriptor, 0, size)  # a disk that is too small says so now, not hours later

        yield descriptor

        os.fsync(descriptor)
        _earlier_file(path, force)  # one may have appeared meanwhile
        if nameless is not None:
            os.link(_OPEN_FILES / str(descriptor), partial, dst_dir_fd=folder)
        os.replace(final.parent / partial, final)
        with _if_offered():
            os.fsync(folder)


def _earlier_file(path: Path, force: bool) -> os.stat_result | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise ArgumentError(f"{path} is {kind}; the output must be a file")
    if not force:
        raise ArgumentError(f"{path} already exists; add --force to replace it")
    return status


def _open_nameless(folder: int) -> int | None:
    """A file with no name vanishes with the process, however that ends. NFS, for one, has none."""
    if _OPEN_FILES.is_dir():
        with _if_offered():
            return os.open(".", os.O_WRONLY | os.O_TMPFILE, NEW_FILE_MODE, dir_fd=folder)
    return None


@contextmanager
def _if_offered() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
