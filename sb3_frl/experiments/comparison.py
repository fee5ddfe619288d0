"""Which method is better, over all attacks: on one env, or across envs."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from sb3_frl.experiments import statistics
from sb3_frl.experiments.statistics import Estimate
from sb3_frl.experiments.summary import Table, describe, digits_for

#: The most methods that are compared in pairs.
MOST_PAIRED = 12

#: One method's scores on one env, by attack and then by seed.
Scores = dict[str, dict[int, float]]


def _methods(table: Table, scaled: bool) -> dict[str, Scores]:
    """A method is all of a cell's labels but its attack. If only the attack differs, each cell is one."""
    rewards = [run["test_reward"] for cell in [*table.cells, *table.baselines] for run in cell.runs]
    low, span = (min(rewards), np.ptp(rewards) or 1.0) if scaled else (0.0, 1.0)
    pooled = ["attack"] * (table.column_key == "attack" and len(table.rows) > 1)
    methods: dict[str, Scores] = defaultdict(dict)
    for cell in table.cells:
        scores = {run["seed"]: (run["test_reward"] - low) / span for run in cell.runs}
        methods[describe(table.without(cell, *pooled))][cell.labels.get("attack", "") if pooled else ""] = scores
    return methods


def _matched(*methods: Scores) -> list[np.ndarray]:
    """Each one's (seeds, attacks), for the attacks that all have, and the seeds that all have under all of those."""
    attacks = [attack for attack in methods[0] if all(attack in method for method in methods)]
    each = [set(method[attack]) for method in methods for attack in attacks]
    seeds = sorted(set.intersection(*each)) if each else []
    return [np.array([[method[attack][seed] for attack in attacks] for seed in seeds]) for method in methods]


class Comparison:
    """The methods that every one of the tables has: those under the most attacks first, and then the best.

    Across envs, a score is (test reward - the env's lowest) / (its highest - its lowest), of all runs in the sweep.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self.scaled = len(tables) > 1
        self.title = f"{len(tables)} envs" if self.scaled else tables[0].env
        self._tasks = [_methods(table, self.scaled) for table in tables]
        found = {}
        for name in self._tasks[0]:
            scores = [_matched(task[name])[0] for task in self._tasks if name in task]
            if len(scores) == len(tables) and all(map(len, scores)):
                found[name] = statistics.iqm(scores)
        order = sorted(found, key=lambda name: (-len(self.attacks(name)), -float(found[name].value)))
        self.iqm: Mapping[str, Estimate] = {name: found[name] for name in order}

    @property
    def score_name(self) -> str:
        return "scaled test reward" if self.scaled else "test reward"

    def attacks(self, name: str) -> list[str]:
        return [attack for attack in dict.fromkeys(itertools.chain(*(task[name] for task in self._tasks))) if attack]

    def label(self, name: str) -> str:
        """It says so if the method has not met all attacks, since its IQM then answers another question."""
        own, everyones = self.attacks(name), {attack for other in self.iqm for attack in self.attacks(other)} - {"none"}
        met = len(everyones.intersection(own))
        return name if met == len(everyones) else f"{name} ({met} of {len(everyones)} attacks)"

    def improvement(self, name: str, other: str) -> Estimate | None:
        """None if they have no attack and seed in common on some env."""
        ours, theirs = zip(*(_matched(task[name], task[other]) for task in self._tasks), strict=True)
        return statistics.improvement(ours, theirs) if all(map(len, ours)) else None

    def iqm_lines(self) -> list[list[str]]:
        digits = digits_for([estimate.value for estimate in self.iqm.values()])
        lines = [["", f"IQM of the {self.score_name}", "seeds", "under the attacks"]]
        lines += [
            [name, each.text(digits), str(each.n), ", ".join(self.attacks(name))] for name, each in self.iqm.items()
        ]
        return lines if any(map(self.attacks, self.iqm)) else [line[:-1] for line in lines]

    def improvement_lines(self) -> list[list[str]]:
        names = list(self.iqm)[:MOST_PAIRED]
        texts = {}
        for name, other in itertools.combinations(names, 2):
            if (chance := self.improvement(name, other)) is not None:
                texts[name, other] = chance.text(2)
                texts[other, name] = Estimate(1 - chance.value, 1 - chance.high, 1 - chance.low, chance.n).text(2)
        return [["beats:", *names], *([name, *(texts.get((name, other), "") for other in names)] for name in names)]
