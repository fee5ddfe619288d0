"""A sweep's runs, gathered into cells and laid out as a table."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sb3_frl.experiments import statistics
from sb3_frl.experiments.statistics import Estimate
from sb3_frl.experiments.store import Record

#: The columns of cells whose attack is none, or is not among their labels.
_UNATTACKED = {"none", "-"}


def digits_for(values: Iterable[float | np.ndarray | None]) -> int:
    """The decimals that show about three digits of the largest value."""
    largest = max((abs(float(value)) for value in values if value is not None and math.isfinite(value)), default=0)
    return max(2 - math.floor(math.log10(largest)), int(largest < 2000)) if largest else 0


@dataclass
class Cell:
    """The runs that differ only in their seed."""

    labels: dict[str, str]
    runs: list[Record]

    @cached_property
    def reward(self) -> Estimate:
        return statistics.mean([run["test_reward"] for run in self.runs])

    def metric_text(self, name: str, digits: int) -> str:
        """The mean over the runs in which the metric is a finite number, and how many those are unless all."""
        values = [run["metrics"][name] for run in self.runs]
        finite = [value for value in values if value is not None and math.isfinite(value)]
        if not finite:
            return "" if None in values else str(values[0])
        count = f" ({len(finite)} of {len(values)})" * (len(finite) < len(values))
        return statistics.mean(finite).text(digits) + count

    def curve(self) -> tuple[np.ndarray, Estimate]:
        """The test reward by round. Seeds that were tested at other rounds are interpolated."""
        rounds = np.array([point["round"] for point in self.runs[0]["curve"]])
        curves = [[(point["round"], point["test_reward"]) for point in run["curve"]] for run in self.runs]
        return rounds, statistics.mean([np.interp(rounds, *np.transpose(curve)) for curve in curves])

    def certified(self, kind: str) -> list[float]:
        """The share of ``states`` or ``episodes`` that is certified against 1, 2, ... attackers."""
        names = [name for name in self.runs[0]["ensemble"] if name.startswith(f"certified_{kind}_")]
        return [float(np.mean([run["ensemble"][name] for run in self.runs])) for name in names]


def describe(labels: dict[str, str]) -> str:
    """Names speak for themselves; numbers and the like need their key."""
    named = ("aggregator", "attack", "method", "baseline", "defence", "case", "reading")
    words = (
        f"no {key}" if text == "none" else text if key in named else f"{key}={text}" for key, text in labels.items()
    )
    return ", ".join(words) or "all runs"


class Table:
    """One env's cells. Columns are the attacks, or else the last key; rows are the combinations of the other keys."""

    def __init__(self, env: str, keys: list[str], runs: list[Record]) -> None:
        self.env = env
        grouped = defaultdict(list)
        for run in runs:
            grouped[tuple((key, run["labels"][key]) for key in keys if key in run["labels"])].append(run)
        cells = [Cell(dict(labels), members) for labels, members in grouped.items()]
        self.baselines = [cell for cell in cells if list(cell.labels) == ["baseline"]]
        self.cells = [cell for cell in cells if list(cell.labels) != ["baseline"]]
        keys = [key for key in keys if any(key in cell.labels for cell in self.cells)]
        self.column_key = "attack" if "attack" in keys else keys[-1] if keys else ""
        self.rows: dict[str, dict[str, Cell]] = defaultdict(dict)
        for cell in self.cells:
            self.rows[describe(self.without(cell, self.column_key))][cell.labels.get(self.column_key, "-")] = cell
        self.columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))

    @staticmethod
    def without(cell: Cell, *keys: str) -> dict[str, str]:
        return {key: text for key, text in cell.labels.items() if key not in keys}

    @property
    def has_worst_case(self) -> bool:
        """Only attacks are an adversary's choice."""
        return self.column_key == "attack" and len(self.columns) > 1

    def worst(self, row: str) -> Cell | None:
        """The row's cell with the lowest mean, unless nobody attacks in that row."""
        cells = self.rows[row]
        return None if cells.keys() <= _UNATTACKED else min(cells.values(), key=lambda cell: float(cell.reward.value))

    def cells_of(self, row: str, with_worst: bool = True) -> list[Cell | None]:
        return [*map(self.rows[row].get, self.columns), *[self.worst(row)] * (with_worst and self.has_worst_case)]

    def header(self, with_worst: bool = True) -> list[str]:
        return [*self.columns, *["worst case"] * (with_worst and self.has_worst_case)]

    def _lines(self, text: Callable[[Cell], str], with_worst: bool) -> list[list[str]]:
        body = ([name, *(text(cell) if cell else "" for cell in self.cells_of(name, with_worst))] for name in self.rows)
        return [[f"{self.column_key}:" if self.column_key else "", *self.header(with_worst)], *body]

    def _digits(self, metric: str | None = None) -> int:
        runs = (run for cell in [*self.cells, *self.baselines] for run in cell.runs)
        return digits_for(run["metrics"][metric] if metric else run["test_reward"] for run in runs)

    def lines(self, digits: int | None = None) -> list[list[str]]:
        """The header and the rows of the mean test reward, as text."""
        shown = self._digits() if digits is None else digits
        return self._lines(lambda cell: cell.reward.text(shown), with_worst=True)

    def iqm_lines(self) -> list[list[str]]:
        digits = self._digits()
        return self._lines(lambda cell: statistics.iqm([[run["test_reward"] for run in cell.runs]]).text(digits), False)

    def metric_lines(self, name: str) -> list[list[str]]:
        digits = self._digits(name)
        return self._lines(lambda cell: cell.metric_text(name, digits), with_worst=False)

    def baseline_lines(self, metrics: list[str]) -> list[list[str]]:
        lines = [["baseline", "test reward", *metrics]]
        for cell in self.baselines:
            measured = (cell.metric_text(name, self._digits(name)) for name in metrics)
            lines.append([cell.labels["baseline"], cell.reward.text(self._digits()), *measured])
        return lines


def tables(keys: list[str], runs: list[Record]) -> list[Table]:
    finished = [run for run in runs if "test_reward" in run]
    envs = dict.fromkeys(run["env"] for run in finished)
    return [Table(env, keys, [run for run in finished if run["env"] == env]) for env in envs]
