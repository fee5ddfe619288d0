"""One run of a sweep: what identifies it, and carrying it out."""

import functools
import hashlib
import importlib.metadata
import inspect
import json
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_frl.aggregators import AGGREGATORS
from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.choice import algorithm_for, defaults
from sb3_frl.algorithms.evaluation import play, site_to_test
from sb3_frl.attacks import ATTACKS
from sb3_frl.ensemble.evaluation import Witness, shares
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.policies.isolation import one_thread
from sb3_frl.storage import codec
from sb3_frl.version import VERSION

#: Settings that say where or how loudly a run takes place, and do not change its result.
_INCIDENTAL = ("n_workers", "verbose", "tensorboard_log", "cluster", "resources")


@dataclass(frozen=True)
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
    def identity(self) -> dict[str, Any]:
        """All that decides the result, with defaults filled in, so that a changed default counts as a change."""
        settings = defaults(self.settings) | self.settings
        try:
            described = codec.encode({name: value for name, value in settings.items() if name not in _INCIDENTAL})
        except codec.NotBuiltInError as error:
            raise ValueError(f"A sweep cannot store {error.args[0]!r}: register it, and use its name") from None
        return {
            "env": self.env,
            "seed": self.seed,
            "settings": described,
            "test_episodes": self.test_episodes,
            "curve_points": self.curve_points,
            "code": _custom_code(settings),
        }

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:20]

    def build(self, n_workers: int = 1) -> FederatedAlgorithm:
        settings = self.settings | {"seed": self.seed, "n_workers": n_workers}
        if settings.get("attack") is None:
            settings |= {"n_byzantine": None, "placement": "random"}
        return algorithm_for(settings).from_entry(self.env, settings)


def _custom_code(settings: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each registered rule or attack in use, so that editing it runs its cells again."""
    digests = {}
    for name, parts in (("aggregator", AGGREGATORS), ("attack", ATTACKS)):
        chosen = settings[name]
        for choice in chosen if isinstance(chosen, list | tuple) else [chosen]:
            if isinstance(choice, str) and choice in parts.custom:
                digests[choice] = hashlib.sha256(_source(parts.custom[choice]).encode()).hexdigest()[:20]
    return digests


def _source(function: Any) -> str:
    if isinstance(function, functools.partial):
        return f"{_source(function.func)}{function.args}{function.keywords}"
    try:
        return inspect.getsource(function if inspect.isfunction(function) else type(function))
    except (OSError, TypeError):
        code = getattr(function, "__code__", None)
        return (
            f"{code.co_code!r}{code.co_names}{[c for c in code.co_consts if not inspect.iscode(c)]}"
            if code
            else repr(function)
        )


class _Curve(BaseCallback):
    """Tests the policy at even intervals of the training."""

    def __init__(self, run: Run, model: FederatedAlgorithm) -> None:
        super().__init__()
        self._run, self._trained, self._site = run, model, site_to_test(model)
        self.points: list[dict[str, float]] = []

    def test(self, witness: Witness | None = None) -> list[np.ndarray]:
        model = self._trained
        returns, rows = play(model, self._site, self._run.test_episodes, 0, witness)
        point = {"round": model.num_rounds, "timesteps": int(model.num_timesteps), "test_reward": float(returns.mean())}
        self.points.append(point)
        return rows

    def _on_step(self) -> bool:
        done = 1 - self.model._current_progress_remaining
        if done < 1 and done * self._run.curve_points >= len(self.points) + 1 - 1e-9:
            self.test()
        return True


def execute(run: Run, n_workers: int = 1) -> dict[str, Any]:
    """Train and test. The result is plain JSON."""
    started = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught, one_thread():
        warnings.simplefilter("always", UserWarning)
        model = run.build(n_workers)
        try:
            curve = _Curve(run, model)
            model.learn(callback=curve)
            rows = curve.test(Witness(model.policy) if isinstance(model.policy, EnsembleVotingPolicy) else None)
        finally:
            model.close()
    packages = ("stable-baselines3", "gymnasium", "torch", "numpy", "numba")
    return {
        "test_reward": curve.points[-1]["test_reward"],
        "curve": curve.points,
        "ensemble": shares(rows) if rows else {},
        "engine": model.engine_name,
        "n_groups": len(model.groups),
        "byzantine": model.byzantine,
        "seconds": round(time.perf_counter() - started, 3),
        "warnings": sorted({str(warning.message) for warning in caught if warning.category is UserWarning}),
        "versions": {"sb3-frl": VERSION} | {name: importlib.metadata.version(name) for name in packages},
    }
