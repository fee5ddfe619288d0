"""A sweep's folder: ``plan.json`` lists the runs that it asks for, and ``runs/`` holds one file for each that ended.

A run's file has its metrics under digests of their code and options, and the plan says which digest is which column.
"""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import pydantic

from sb3_frl.storage.files import write_atomically

FORMAT_VERSION = 1

#: A JSON object.
Record = dict[str, Any]


class _Shape(pydantic.BaseModel, strict=True, defer_build=True):
    """The keys that a file must have to be of use. It may have more."""


class _PlannedRun(_Shape):
    key: Annotated[str, pydantic.Field(pattern="^[0-9a-f]+$")]
    env: str
    labels: dict[str, str]
    seed: int


class _Plan(_Shape):
    title: str
    keys: list[str]
    runs: list[_PlannedRun]
    metrics: dict[str, str] = pydantic.Field(default_factory=dict)


class _Point(_Shape):
    round: int
    timesteps: int
    test_reward: float


class _Measured(_Shape):
    value: float | None
    error: str | None


class _Trust(_Shape):
    round: int
    #: For each agent, in hundredths.
    trust: list[int | None]


class _Result(_Shape):
    test_reward: float
    curve: Annotated[list[_Point], pydantic.Field(min_length=1)]
    ensemble: dict[str, float]
    n_groups: int
    byzantine: list[int]
    seconds: float
    warnings: list[str]
    versions: dict[str, str]
    inputs: dict[str, str | None] = pydantic.Field(default_factory=dict)
    measured: dict[str, _Measured] = pydantic.Field(default_factory=dict)
    trust: list[_Trust] = pydantic.Field(default_factory=list)


class _Failure(_Shape):
    error: str


class Store:
    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = Path(folder)
        self._damaged: set[Path] = set()

    def _read(self, path: Path) -> Record:
        """Empty if the file holds no JSON object with a format version."""
        try:
            content = json.loads(path.read_bytes())
        except ValueError, RecursionError:
            return {}
        if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
            return {}
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format {content['format_version']}: upgrade sb3-frl to read it")
        return content

    def _write(self, path: Path, content: Record) -> None:
        write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **content}).encode())

    def plan(self) -> Record:
        """A run that is listed twice for one cell counts once."""
        path, advice = self.folder / "plan.json", f"run sb3-frl sweep FILE --out {self.folder}"
        if not path.is_file():
            raise ValueError(f"{self.folder} holds no sweep: {advice}")
        plan = self._read(path)
        try:
            _Plan.model_validate(plan)
        except pydantic.ValidationError:
            raise ValueError(f"{path} is damaged: {advice}, which writes it again and keeps the runs") from None
        runs = {(run["key"], frozenset(run["labels"].items())): run for run in plan["runs"]}
        return {"metrics": {}} | plan | {"runs": list(runs.values())}

    def save_plan(self, plan: Record) -> None:
        self._write(self.folder / "plan.json", plan)

    def result(self, key: str) -> Record | None:
        """The run's record, with either a ``test_reward`` or an ``error``. None if it has not ended, or is damaged."""
        path = self.folder / "runs" / f"{key}.json"
        if not path.is_file():
            return None
        record = self._read(path)
        try:
            (_Result if record.keys() & {"test_reward", "curve", "ensemble"} else _Failure).model_validate(record)
        except pydantic.ValidationError:
            if path not in self._damaged:
                logging.getLogger("sb3_frl").warning("%s is damaged: the sweep has to make that run again", path)
            self._damaged.add(path)
            return None
        return record

    def save_result(self, key: str, record: Record) -> None:
        self._write(self.folder / "runs" / f"{key}.json", record)

    def model(self, key: str) -> Path:
        return self.folder / "models" / f"{key}.zip"

    def rows(self) -> list[Record]:
        """The plan's runs that have ended, each with its record and its ``metrics`` by column.

        A run whose metric has failed has both its ``test_reward`` and an ``error``.
        """
        plan, rows = self.plan(), []
        for run in plan["runs"]:
            if (record := self.result(run["key"])) is not None:
                found = {name: record.get("measured", {}).get(digest, {}) for name, digest in plan["metrics"].items()}
                errors = [
                    f"The metric {name} failed: {each['error']}" for name, each in found.items() if each.get("error")
                ]
                values = {name: each.get("value") for name, each in found.items()}
                rows.append(({"error": errors[0]} if errors else {}) | record | run | {"metrics": values})
        return rows


def warnings_of(runs: Iterable[Record]) -> list[str]:
    counts = Counter(warning for run in runs for warning in run.get("warnings", ()))
    return [f"In {count} run{'s' * (count > 1)}: {warning}" for warning, count in counts.most_common()]
