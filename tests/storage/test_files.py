import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_frl.storage.files import write_atomically

KILLED = """
import os, pathlib, signal
from sb3_frl.storage.files import write_atomically
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
write_atomically(pathlib.Path("model.zip"), b"new")
"""


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="only Linux has files without a name")
def test_a_killed_write_leaves_the_old_file_and_nothing_else():
    write_atomically(Path("model.zip"), b"old")
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    assert (os.listdir(), Path("model.zip").read_bytes()) == (["model.zip"], b"old")


def test_both_ways_of_writing_give_an_ordinary_file(monkeypatch):
    Path("plain").write_bytes(b"content")
    write_atomically(Path("unnamed"), b"content")
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    write_atomically(Path("named"), b"content")
    assert len(os.listdir()) == 3
    assert len({(path.read_bytes(), path.stat().st_mode) for path in Path().iterdir()}) == 1
