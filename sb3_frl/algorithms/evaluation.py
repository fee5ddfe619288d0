"""Testing a model: its reward and, for an ensemble, its members' rewards and how much of its play is certified."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.attacks.backdoor import Backdoor
from sb3_frl.ensemble.certified import CertifyingPlayer
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.evaluation import TestEnv, play, quickest, site_return
from sb3_frl.policies.masks import takes_masks
from sb3_frl.registry import build
from sb3_frl.sources.base import EnvSource
from sb3_frl.sources.factory import FactorySource, from_factory
from sb3_frl.sources.normalizers import observation_normalizer, statistics_of, switch_off


def _test_env(model: PolicyPredictor, env: str | TestEnv | EnvRecipe, stack: contextlib.ExitStack) -> TestEnv:
    if isinstance(env, EnvRecipe):
        env = env.make_one(for_testing=True)
        if isinstance(env, VecEnv):
            stack.callback(env.close)
    elif callable(env) and not isinstance(env, gym.Env):
        source = from_factory(env)
        env = env if isinstance(source, FactorySource) else source.env  # ``lambda: env`` is not ours to close
    elif not isinstance(env, str | gym.Env | VecEnv):
        raise ValueError(f"env must be an id, a factory, a Gymnasium env or a VecEnv, not {type(env).__name__}")
    if hasattr(model, "copy_statistics_to") and (normalizer := observation_normalizer(env)):
        stack.callback(setattr, normalizer, "obs_rms", normalizer.obs_rms)
        if getattr(model, "fixed_statistics", None) is None:
            switch_off(normalizer)  # the policy takes raw observations
        else:
            model.copy_statistics_to(normalizer)
    return EnvRecipe(env_id=env.strip()).factory() if isinstance(env, str) else env


def _mean_return(
    model: PolicyPredictor, player: PolicyPredictor, env: str | TestEnv | None, n_episodes: int, seed: int
) -> float:
    """Let `player` act for the model: with its statistics and its horizon, and by default in its env."""
    tested = getattr(model, "env_recipe", None) if env is None else env
    if tested is None:
        raise ValueError("This model was not made from an env id or a config: pass the env to test on")
    kinds = tested.kinds() if isinstance(tested, EnvRecipe) and tested.sites else [(1, tested)]
    means = []
    for index, (_, kind) in enumerate(kinds):
        with contextlib.ExitStack() as stack:
            returns = play(
                player,
                _test_env(model, kind, stack),
                n_episodes,
                seed + index,
                horizon=getattr(model, "horizon", None),
                always_cut=env is None,
                statistics=statistics_of(model),
            )
        means.append(returns.mean())
    return float(np.average(means, weights=[count for count, _ in kinds]))


def evaluate_sites(
    policy: BasePolicy, sources: Mapping[int, EnvSource], n_episodes: int, seed: int, horizon: int | None
) -> np.ndarray:
    if n_episodes < 1:
        raise ValueError(f"n_episodes={n_episodes} must be at least 1")
    scores = {}
    for agent, source in sources.items():
        if source.origin not in scores:
            try:
                scores[source.origin] = source.run_at_site(
                    functools.partial(site_return, policy, source, n_episodes, seed, horizon)
                )
            except Exception as error:
                logging.getLogger("sb3_frl").warning("Agent %d's env raised %r, so its score is NaN", agent, error)
                scores[source.origin] = np.nan
    return np.array([scores[source.origin] for source in sources.values()])


def evaluate(model: PolicyPredictor, env: str | TestEnv | None = None, n_episodes: int = 10, seed: int = 0) -> float:
    """The mean return of seeded, deterministic episodes, as ``evaluate_policy`` counts it.

    :param model: An SB3 model or policy, or anything else with their ``predict``.
    :param env: An id, a factory, an env or a VecEnv. By default the id or config that the model was made from,
        without poisoning or reward noise, and with the model's `horizon`. With a config's ``sites``, it is the mean
        over the agents, and each entry plays `n_episodes`.
    """
    return _mean_return(model, model, env, n_episodes, seed)


class _Watcher:
    """Acts as the policy does, and notes what it would have done with the trigger put in, after the same history."""

    def __init__(self, policy: BasePolicy, attack: Backdoor) -> None:
        self._policy, self._attack, self._player = policy, attack, quickest(policy)
        self.takes_masks, self.triggered_actions = takes_masks(self._player), list[np.ndarray]()

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
        triggered = self._attack.triggered(np.array(observation), self._policy.observation_space)
        self.triggered_actions.append(self._player.predict(triggered, *args, **kwargs)[0])
        return self._player.predict(observation, *args, **kwargs)


def attack_success(
    model: BaseAlgorithm | BasePolicy,
    env: str | TestEnv | None = None,
    n_episodes: int = 10,
    seed: int = 0,
    **backdoor: object,
) -> float:
    """Of the states of `evaluate`'s episodes, the share in which the model takes the target once the trigger is put in.

    :param backdoor: `trigger`, `target` and `tolerance`. By default those of the model's own ``backdoor`` attack.
        Give them for a model that was not attacked: it takes the target in some states anyway.
    """
    server = getattr(model, "server", None)
    own = server and server.adversary.attack
    if not (backdoor or isinstance(own, Backdoor)):
        raise ValueError("This model was not trained under the backdoor attack: pass trigger= and target=")
    attack = build(Backdoor, (dataclasses.asdict(own) if isinstance(own, Backdoor) else {}) | backdoor)
    policy = model.policy if isinstance(model, BaseAlgorithm) else model
    watcher = _Watcher(policy, attack)
    _mean_return(model, watcher, env, n_episodes, seed)
    return float(attack.hits(np.concatenate(watcher.triggered_actions), policy.action_space).mean())


def _ensemble(model: PolicyPredictor) -> EnsembleVotingPolicy | None:
    policy = getattr(model, "policy", model)
    return policy if isinstance(policy, EnsembleVotingPolicy) else None


def evaluate_and_certify(
    model: PolicyPredictor, env: str | TestEnv | None, n_episodes: int, seed: int, max_radius: float | None = None
) -> tuple[float, dict[str, float]]:
    """The result of `evaluate` and, if the model is an ensemble, its agreement and certified shares."""
    if (ensemble := _ensemble(model)) is None:
        return evaluate(model, env, n_episodes, seed), {}
    player = CertifyingPlayer(ensemble, max_radius)
    return _mean_return(model, player, env, n_episodes, seed), player.shares()


def evaluate_ensemble(
    ensemble: EnsembleVotingPolicy | BaseAlgorithm,
    env: str | TestEnv | None = None,
    n_eval_episodes: int = 10,
    *,
    seed: int = 0,
    max_radius: float | None = None,
    tensorboard_log: str | os.PathLike | None = None,
    step: int = 0,
) -> dict[str, float]:
    """Play the ensemble and each member alone, as `evaluate` does. Returns the results under their ``ensemble/`` tags.

    :param ensemble: An `EnsembleVotingPolicy`, or a model with several groups.
    :param max_radius: For Box actions, a state is certified if its radius is at most this, and a member agrees if
        it is this near. A tenth of the action space's diagonal by default.
    :param tensorboard_log: A folder to log the results to, at `step`.
    """
    if (policy := _ensemble(ensemble)) is None:
        raise ValueError("evaluate_ensemble needs an EnsembleVotingPolicy, or a model with n_groups above 1")
    reward, shares = evaluate_and_certify(ensemble, env, n_eval_episodes, seed, max_radius)
    results = {"mean_reward": reward, **shares}
    for index, member in enumerate(policy.members):
        alone = EnsembleVotingPolicy([member])  # type: ignore[list-item]
        results[f"member_{index}_reward"] = _mean_return(ensemble, alone, env, n_eval_episodes, seed)
    results = {f"ensemble/{name}": value for name, value in results.items()}
    if tensorboard_log is not None:
        logger = configure(str(tensorboard_log), ["tensorboard"])
        for tag, value in results.items():
            logger.record(tag, value)
        logger.dump(step)
        logger.close()
    return results


class EnsembleEvalCallback(BaseCallback):
    """Logs `evaluate_ensemble` every `eval_freq` steps while a model with several groups trains."""

    def __init__(
        self,
        eval_env: str | TestEnv,
        eval_freq: int = 1_000_000,
        n_eval_episodes: int = 5,
        max_radius: float | None = None,
    ) -> None:
        super().__init__()
        self.eval_env, self.eval_freq = eval_env, eval_freq
        self.n_eval_episodes, self.max_radius = n_eval_episodes, max_radius
        self.last_results: dict[str, float] = {}

    def _init_callback(self) -> None:
        if _ensemble(self.model) is None:
            raise ValueError("EnsembleEvalCallback needs a model with n_groups above 1: use EvalCallback")

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq == 0:
            self.last_results = evaluate_ensemble(
                self.model, self.eval_env, self.n_eval_episodes, max_radius=self.max_radius
            )
            for tag, value in self.last_results.items():
                self.logger.record(tag, value)
            self.logger.dump(self.num_timesteps)
        return True
