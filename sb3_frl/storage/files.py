"""Writing a file so that it is either whole or as it was, and keeping a folder to one writer."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock


def _fill(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def _write_unnamed(path: Path, content: bytes) -> bool:
    """On Linux a file can get its name once it is whole, so that a killed process leaves nothing. False elsewhere."""
    with contextlib.ExitStack() as stack:
        try:
            descriptors = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, descriptors)
            file = stack.enter_context(open(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb"))
        except AttributeError, OSError:
            return False
        _fill(file, content)
        os.link(str(file.fileno()), path, src_dir_fd=descriptors)
    return True


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        if not _write_unnamed(temporary, content):
            with temporary.open("wb") as file:
                _fill(file, content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    """Make the folder, and fail now if results could not be written to it later."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"Cannot write to the folder {folder} ({error.strerror}): choose another") from None


@contextlib.contextmanager
def claimed(folder: Path, job: str) -> Iterator[None]:
    """Have a folder to oneself. The lock ends with the process, however that ends."""
    require_writable(folder)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another {job} is running in {folder}: wait for it, or choose another folder") from None
    with lock:
        yield
