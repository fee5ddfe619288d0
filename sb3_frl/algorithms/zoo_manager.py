"""RL Zoo's experiment manager, taught what its entries mean for a federation. Importing this imports the Zoo."""

import argparse
import functools
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback, EventCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_frl.algorithms import configs, entries
from sb3_frl.evaluation import quickest
from sb3_frl.registry import keywords
from sb3_frl.settings import FederatedSettings
from sb3_frl.sources.vectorized import FactoryVecEnv

#: The most time for evaluations during training, as a share of the time for the training itself.
_EVALUATION_SHARE = 0.2
#: Seconds of that which are set aside for the evaluation at the end.
_RESERVE = 1.0


class _QuickModel:
    """The model, with the same deterministic actions from our kernels."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model, self.predict = model, quickest(model).predict

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class PacedEvaluation(EventCallback):
    """Evaluates at the callback's frequency, unless evaluating has had its share of the time; and once at the end."""

    def __init__(self, evaluation: EvalCallback) -> None:
        super().__init__(evaluation)
        self._evaluation, self._frequency, evaluation.eval_freq = evaluation, evaluation.eval_freq, 1
        self._spent, self._last_call = 0.0, 0

    def _on_training_start(self) -> None:
        self._evaluation.on_training_start(self.locals, self.globals)
        self._started = time.perf_counter()

    def _evaluate(self) -> bool:
        start, self._last_call = time.perf_counter(), int(self.n_calls)
        if self._evaluation.deterministic:
            self._evaluation.model = cast(BaseAlgorithm, _QuickModel(self.model))
        going = self._on_event()
        self._spent += time.perf_counter() - start
        return going

    def _on_step(self) -> bool:
        trained = time.perf_counter() - self._started - self._spent
        has_time = self._spent + _RESERVE <= _EVALUATION_SHARE * trained
        is_due = has_time and self.n_calls - self._last_call >= self._frequency
        return self._evaluate() if is_due else True

    def _on_training_end(self) -> None:
        if self.n_calls > self._last_call and sys.exception() is None:
            self._evaluate()


def _site_env(
    spec: EnvSpec, arguments: dict[str, Any], monitor: dict[str, Any], wrap: Callable[[gym.Env], gym.Env] | None
) -> gym.Env:
    """As the Zoo builds its own, but with a ``Monitor`` that has no file."""
    env: gym.Env = Monitor(spec.make(**arguments), **monitor)
    return env if wrap is None else wrap(env)


def _is_given(flag: str) -> bool:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument(flag, dest="value")
    return parser.parse_known_args()[0].value is not None


class Manager(ExperimentManager):
    """For the Zoo's own algorithms it changes nothing."""

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.algo != "federated":
            return super().read_hyperparameters()
        overrides, self.custom_hyperparams = dict(self.custom_hyperparams or {}), None  # type: ignore[has-type]
        entry = configs.with_algorithm(super().read_hyperparameters()[0], self.config)
        if "algorithm" not in entry | overrides:
            raise configs.no_algorithm(self.config)
        # The Zoo's -params replace whole values, and its n_timesteps counts beside n_rounds.
        rounds = overrides.pop("n_rounds", entry.pop("n_rounds", None))
        entry = configs.merged(
            {k: v for k, v in entry.items() if not (k in overrides and k.endswith("_kwargs"))}, overrides.items()
        )
        entry |= {"n_timesteps": configs.pop_budget(entry, entry.get("n_agents")), "n_rounds": rounds}
        print(f"For the federation: {entry}")
        return entry, OrderedDict(sorted(entry.items()))

    def _preprocess_action_noise(self, hyperparams: dict[str, Any], *arguments: Any) -> dict[str, Any]:
        """The Zoo's last step before it builds the model."""
        if self.algo != "federated":
            return super()._preprocess_action_noise(hyperparams, *arguments)
        if self.normalize_kwargs.get("norm_obs") is False:
            hyperparams.setdefault("normalize_observations", False)
        return entries.with_algorithm_kwargs(hyperparams, keywords(FederatedSettings))

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        if self.algo != "federated" or eval_env:
            return super().create_envs(n_envs, eval_env, no_log)
        usual = self.vec_env_class  # type: ignore[has-type]
        self.vec_env_class = self._vec_env
        try:
            return super().create_envs(n_envs, eval_env, no_log)
        finally:
            self.vec_env_class = usual

    def _vec_env(self, env_fns: list[Callable[[], gym.Env]]) -> VecEnv:
        spec = gym.spec(self.env_name.gym_id)
        factory = functools.partial(_site_env, spec, self.env_kwargs, self.monitor_kwargs, self.env_wrapper)
        return FactoryVecEnv(env_fns, [factory] * len(env_fns))

    def create_callbacks(self) -> None:
        """The Zoo's default frequency suits SB3's speed. At ours it would evaluate after almost every round."""
        super().create_callbacks()
        evaluates = self.eval_freq > 0 and not self.optimize_hyperparameters
        if evaluates and self.algo in ("fedpg", "federated") and not _is_given("--eval-freq"):
            self.callbacks[-1] = PacedEvaluation(self.callbacks[-1])
