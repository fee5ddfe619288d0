"""A sweep's folder: ``plan.json`` lists the runs that it asks for, and ``runs/`` holds one file for each that ended."""

import json
import os
from pathlib import Path
from typing import Any

from sb3_frl.storage.files import write_atomically

FORMAT_VERSION = 1


class Store:
    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = Path(folder)

    def _read(self, path: Path) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format {content['format_version']}: upgrade sb3-frl to read it")
        return content

    def _write(self, path: Path, content: dict[str, Any]) -> None:
        write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **content}).encode())

    def plan(self) -> dict[str, Any]:
        try:
            return self._read(self.folder / "plan.json")
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
            raise ValueError(f"{self.folder} holds no sweep: run sb3-frl sweep FILE --out {self.folder}") from None

    def save_plan(self, plan: dict[str, Any]) -> None:
        self._write(self.folder / "plan.json", plan)

    def result(self, key: str) -> dict[str, Any] | None:
        """The run's record, which has either a ``test_reward`` or an ``error``; None if it has not ended."""
        try:
            return self._read(self.folder / "runs" / f"{key}.json")
        except (FileNotFoundError, json.JSONDecodeError):
            return None

    def save_result(self, key: str, record: dict[str, Any]) -> None:
        self._write(self.folder / "runs" / f"{key}.json", record)

    def rows(self) -> list[dict[str, Any]]:
        """The plan's runs that have ended, each with its record."""
        ended = ((run, self.result(run["key"])) for run in self.plan()["runs"])
        return [record | run for run, record in ended if record is not None]
