"""One run of a sweep: what identifies it, and carrying it out."""

import dataclasses
import json
import time
import warnings
from functools import cached_property
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_frl import rng
from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.choice import algorithm_for, defaults
from sb3_frl.algorithms.evaluation import evaluate, evaluate_and_certify
from sb3_frl.experiments import fingerprints
from sb3_frl.experiments.registered import Registered
from sb3_frl.experiments.store import Record
from sb3_frl.policies.isolation import seeded
from sb3_frl.settings import Mark, marked
from sb3_frl.storage import codec


@dataclasses.dataclass(frozen=True)
class Run:
    env: str
    #: The cell: each grid key's value, as text.
    labels: dict[str, str]
    seed: int
    #: The config's entry with all overrides.
    settings: dict[str, Any]
    test_episodes: int
    curve_points: int

    @cached_property
    def env_ids(self) -> list[str]:
        return [self.env, *filter(None, [self.settings.get("server_env")])]

    def identity(self, registered: Registered) -> Record:
        """All that is known beforehand to decide the result. Defaults are filled in, so a changed default counts."""
        settings = defaults(self.settings) | self.settings
        try:
            described = codec.encode(
                {name: value for name, value in settings.items() if name not in marked(Mark.INCIDENTAL)}
            )
        except codec.NotBuiltInError as error:
            raise ValueError(f"A sweep cannot store {error.args[0]!r}: register it, and use its name") from None
        simulators = [*registered.simulators(self.env_ids), *(["envpool"] * (settings.get("engine") == "envpool"))]
        return {
            "env": self.env,
            "seed": self.seed,
            "settings": described,
            "test_episodes": self.test_episodes,
            "curve_points": self.curve_points,
            "code": {"sb3-frl": fingerprints.own_code(), **registered.digests(self.env_ids, settings)},
            "versions": fingerprints.versions(*simulators),
        }

    def build(self, n_workers: int = 1) -> FederatedAlgorithm:
        settings = self.settings | {"seed": self.seed, "n_workers": n_workers}
        if settings.get("attack") is None:
            settings |= {"n_byzantine": None, "placement": "random"}
        return algorithm_for(settings).from_entry(self.env, settings)


def key_of(content: object) -> str:
    return fingerprints.digest(json.dumps(content, sort_keys=True).encode())


def _point(model: FederatedAlgorithm, reward: float) -> dict[str, float]:
    return {"round": model.num_rounds, "timesteps": int(model.num_timesteps), "test_reward": reward}


class _Curve(BaseCallback):
    """Tests the policy at even intervals of the training, except at its end."""

    model: FederatedAlgorithm

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self.points: list[dict[str, float]] = []

    def _on_step(self) -> bool:
        done = 1 - self.model._current_progress_remaining
        if done < 1 and done * self._run.curve_points >= len(self.points) + 1 - 1e-9:
            self.points.append(_point(self.model, evaluate(self.model, n_episodes=self._run.test_episodes)))
        return True


def execute(run: Run, n_workers: int = 1) -> Record:
    """Train and test. The global generators, which a user's code may draw from, start from the run's seed."""
    started = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught, seeded(rng.seed(run.seed, "sweep")):
        warnings.simplefilter("always", UserWarning)
        model, curve = run.build(n_workers), _Curve(run)
        try:
            model.learn(callback=curve)
            reward, shares = evaluate_and_certify(model, None, run.test_episodes, 0)
        finally:
            model.close()
    return {
        "test_reward": reward,
        "curve": [*curve.points, _point(model, reward)],
        "ensemble": shares,
        "engine": model.engine_name,
        "n_groups": len(model.groups),
        "byzantine": model.byzantine,
        "seconds": round(time.perf_counter() - started, 3),
        "warnings": sorted({str(warning.message) for warning in caught if warning.category is UserWarning}),
    }
