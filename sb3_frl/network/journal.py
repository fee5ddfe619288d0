"""A site's momentum on disk.

The site cannot know whether its last result counted: it may have been late, or the server may have died before it
saved that round. So it keeps its last few messages, and each task says which was the last one used.
"""

import contextlib
import io
from pathlib import Path

import numpy as np

from sb3_frl.storage.files import write_atomically

#: The newest, the last one used, and two before it: a restarted server goes back two rounds at most.
_SLOTS = 4


class Journal:
    """A file mapped into memory, so that a round waits for no disk, and a killed process loses nothing.

    Each slot has a message and its round. The round is -1 while the slot is empty or being written.
    """

    def __init__(self, path: Path, size: int) -> None:
        empty, slots = np.zeros(_SLOTS, [("round", "<i8"), ("message", "<f4", (size,))]), None
        with contextlib.suppress(FileNotFoundError, ValueError):
            slots = np.lib.format.open_memmap(path)
        if slots is None or (slots.dtype, slots.shape) != (empty.dtype, empty.shape):
            empty["round"] = -1
            np.save(content := io.BytesIO(), empty)
            write_atomically(path, content.getvalue())
            slots = np.lib.format.open_memmap(path)
        self._rounds, self._messages = np.asarray(slots["round"]), np.asarray(slots["message"])

    def rewind(self, last_used: int) -> np.ndarray | None:
        """Forget the messages after this round, and return the newest that is left."""
        self._rounds[self._rounds > last_used] = -1
        newest = self._rounds.argmax()
        return self._messages[newest].copy() if self._rounds[newest] >= 0 else None

    def add(self, number: int, message: np.ndarray) -> None:
        """Call this before the message is sent."""
        oldest = self._rounds.argmin()
        self._rounds[oldest] = -1
        self._messages[oldest] = message
        self._rounds[oldest] = number
