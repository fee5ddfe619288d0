"""Saving the served model after every round, without making a round wait for the disk."""

import io
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.storage import archive
from sb3_frl.storage.files import write_atomically


def check_folder(model: FederatedAlgorithm, path: Path) -> None:
    """A folder's model is only ever replaced by a later state of itself."""
    if path.exists():
        saved = archive.read(path, model.kind)[1]["pytorch_variables"].get("server", {}).get("round")
        if saved not in (0, model.num_rounds):
            raise ValueError(
                f"{path} holds another model, or this one at another round: serve {model.kind}.load({str(path)!r}) "
                "to carry on, or choose another folder"
            )


class Checkpoints:
    """One write is under way at most. The sites' journals count on that: the file is never over two rounds behind."""

    def __init__(self, path: Path) -> None:
        self._path, self._writer = path, ThreadPoolExecutor(1, "sb3-frl checkpoints")
        self._writing: Future[None] | None = None

    def begin(self, model: FederatedAlgorithm) -> None:
        model.save(content := io.BytesIO())
        self.wait()
        self._writing = self._writer.submit(write_atomically, self._path, content.getvalue())

    def wait(self) -> None:
        """Raises if the write failed."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()
