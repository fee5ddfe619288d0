"""One run of a sweep: what identifies it, and carrying it out."""

import contextlib
import dataclasses
import io
import json
import logging
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_frl import rng
from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.choice import algorithm_for, defaults
from sb3_frl.algorithms.evaluation import evaluate, evaluate_and_certify
from sb3_frl.experiments import fingerprints, metrics
from sb3_frl.experiments.registered import Registered
from sb3_frl.experiments.store import Record
from sb3_frl.frozen import frozen
from sb3_frl.policies.isolation import seeded
from sb3_frl.settings import Mark, marked
from sb3_frl.storage import codec

#: The most times in a run that each agent's trust is noted.
_TRUST_POINTS = 50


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


class _Recorder(BaseCallback):
    """Tests the policy at even intervals of the training, except at its end, and notes the agents' trust."""

    model: FederatedAlgorithm

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self.curve: list[dict[str, float]] = []
        self.trust: list[Record] = []

    def _test(self) -> None:
        self.curve.append(_point(self.model, evaluate(self.model, n_episodes=self._run.test_episodes)))

    def _on_training_start(self) -> None:
        self._test()

    def _on_step(self) -> bool:
        done = 1 - self.model._current_progress_remaining
        if done < 1 and done * self._run.curve_points >= len(self.curve) - 1e-9:
            self._test()
        if done >= 1 or done * _TRUST_POINTS >= len(self.trust) + 1 - 1e-9:
            trust = [None if math.isnan(each["trust"]) else round(100 * each["trust"]) for each in self.model.health()]
            self.trust.append({"round": self.model.num_rounds, "trust": trust})
        return True


def _measured(
    run: Run, record: Record, model: FederatedAlgorithm | None, wanted: Mapping[str, metrics.Choice]
) -> dict[str, Record]:
    context = metrics.RunContext(run.env, run.seed, record["n_agents"], run.test_episodes, frozen(record["curve"]))
    results = {}
    for digest, choice in wanted.items():
        with seeded(rng.seed(run.seed, "metric")):
            results[digest] = metrics.measure(choice, model, context)._asdict()
    return results


@contextlib.contextmanager
def _quietly() -> Iterator[list[warnings.WarningMessage]]:
    """A line on the terminal would not say which run it is about. The record has the faults and the trust."""
    logger = logging.getLogger("sb3_frl")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield caught
    finally:
        logger.disabled = disabled


def execute(
    run: Run, n_workers: int = 1, wanted: Mapping[str, metrics.Choice] | None = None, keep_model: bool = False
) -> Record:
    """Train, test and measure. The global generators, which a user's code may draw from, start from the run's seed.

    :param wanted: Metrics, by the digests to store them under.
    :param keep_model: Add the saved model's bytes, as ``model``.
    """
    started = time.perf_counter()
    with _quietly() as caught, seeded(rng.seed(run.seed, "sweep")), contextlib.closing(run.build(n_workers)) as model:
        model.learn(callback=(recorder := _Recorder(run)))
        reward, shares = evaluate_and_certify(model, None, run.test_episodes, 0)
        rated = any(value is not None for point in recorder.trust for value in point["trust"])
        record: Record = {
            "test_reward": reward,
            "curve": [*recorder.curve, _point(model, reward)],
            "trust": recorder.trust if rated else [],
            "ensemble": shares,
            "engine": model.engine_name,
            "n_agents": model.n_agents,
            "n_groups": len(model.groups),
            "byzantine": model.byzantine,
            "seconds": round(time.perf_counter() - started, 3),
        }
        if keep_model:
            model.save(file := io.BytesIO())
            record["model"] = file.getvalue()
        record["measured"] = _measured(run, record, model, wanted or {})
    faults = {f"An honest agent {fault.cause}" for _, fault in model.faults if fault.agent not in model.byzantine}
    return record | {
        "warnings": sorted(faults | {str(each.message) for each in caught if each.category is UserWarning})
    }


def measure_stored(run: Run, record: Record, saved: bytes | None, wanted: Mapping[str, metrics.Choice]) -> Record:
    """More metrics of a run that has ended, from its record and, if they need it, its saved model."""
    if saved is None:
        return {"measured": _measured(run, record, None, wanted)}
    with contextlib.closing(algorithm_for(run.settings).load(io.BytesIO(saved), n_workers=1)) as model:
        return {"measured": _measured(run, record, model, wanted)}
