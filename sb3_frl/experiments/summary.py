"""A sweep's runs, gathered into cells and laid out as a table."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_frl.experiments.store import Record

_RESAMPLES = 2000


class Estimate(NamedTuple):
    #: Scalars for one value a seed, and arrays for a curve.
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n: int

    def text(self, digits: int = 1) -> str:
        mean, low, high = (f"{value:.{digits}f}" for value in (self.mean, self.low, self.high))
        return mean if low == high else f"{mean} [{low}, {high}]"


def estimate(values: ArrayLike) -> Estimate:
    """The mean over seeds (the first axis) with its seeded 95% percentile bootstrap interval."""
    samples = np.sort(np.asarray(values, dtype=float), axis=0)
    draws = np.random.default_rng(0).integers(len(samples), size=(_RESAMPLES, len(samples)))
    low, high = np.percentile(samples[draws].mean(axis=1), [2.5, 97.5], axis=0)
    return Estimate(samples.mean(axis=0), low, high, len(samples))


@dataclass
class Cell:
    """The runs that differ only in their seed."""

    labels: dict[str, str]
    runs: list[Record]

    @cached_property
    def reward(self) -> Estimate:
        return estimate([run["test_reward"] for run in self.runs])

    def curve(self) -> tuple[np.ndarray, Estimate]:
        """The test reward by round. Seeds that were tested at other rounds are interpolated."""
        rounds = np.array([point["round"] for point in self.runs[0]["curve"]])
        curves = [[(point["round"], point["test_reward"]) for point in run["curve"]] for run in self.runs]
        return rounds, estimate([np.interp(rounds, *np.transpose(curve)) for curve in curves])

    def certified(self, kind: str) -> list[float]:
        """The share of ``states`` or ``episodes`` that is certified against 1, 2, ... attackers."""
        names = [name for name in self.runs[0]["ensemble"] if name.startswith(f"certified_{kind}_")]
        return [float(np.mean([run["ensemble"][name] for run in self.runs])) for name in names]


def describe(labels: dict[str, str]) -> str:
    """Names speak for themselves; numbers and the like need their key."""
    named = ("aggregator", "attack", "method", "baseline", "defence")
    return ", ".join(text if key in named else f"{key}={text}" for key, text in labels.items()) or "all runs"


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

    def worst(self, row: str) -> Cell:
        return min(self.rows[row].values(), key=lambda cell: float(cell.reward.mean))

    def lines(self, digits: int = 1) -> list[list[str]]:
        """The header and the rows as text."""
        body = []
        for name, row in self.rows.items():
            cells = [*map(row.get, self.columns), self.worst(name)]
            body.append([name, *(cell.reward.text(digits) if cell else "" for cell in cells)])
        blank = [""] * len(self.columns)
        body += [[f"baseline: {describe(cell.labels)}", *blank, cell.reward.text(digits)] for cell in self.baselines]
        return [[f"{self.column_key}:" if self.column_key else "", *self.columns, "worst case"], *body]


def tables(keys: list[str], runs: list[Record]) -> list[Table]:
    finished = [run for run in runs if "test_reward" in run]
    envs = dict.fromkeys(run["env"] for run in finished)
    return [Table(env, keys, [run for run in finished if run["env"] == env]) for env in envs]
