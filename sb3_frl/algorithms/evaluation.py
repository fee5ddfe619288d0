"""The test reward: deterministic episodes on the real environment."""

import functools
import logging
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_frl import limits, rng
from sb3_frl.ensemble.evaluation import Witness
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.policies.isolation import one_thread
from sb3_frl.rollouts.cache import EnvCache
from sb3_frl.rollouts.episodes import EnvError
from sb3_frl.rollouts.pools import GymPool, select
from sb3_frl.sources import make_source
from sb3_frl.sources.base import EnvSource

_AT_ONCE = 50


def play(
    model: Any, site: EnvSource, n_episodes: int, seed: int, witness: Witness | None = None
) -> tuple[np.ndarray, list]:
    """The episodes' returns and, if a witness plays them, its rows for each."""
    policy = getattr(model, "policy", model)
    # As an ensemble of one, an MLP runs in the kernels, and NaN weights do not raise.
    player = witness or (policy if isinstance(policy, EnsembleVotingPolicy) else EnsembleVotingPolicy([policy]))
    horizon = getattr(model, "horizon", None)
    normalizer = None if hasattr(model, "fixed_statistics") else getattr(model, "_vec_normalize_env", None)
    if not site.can_copy and isinstance(site.env, VecEnv):
        site.env.seed(rng.seed(seed, "test"))
        return np.array(evaluate_policy(player, site.env, n_episodes, return_episode_rewards=True, warn=False)[0]), []
    returns, cache = np.zeros(n_episodes), EnvCache()
    rows: list[list[np.ndarray]] = [[] for _ in range(n_episodes)]
    at_once = _AT_ONCE if site.can_copy and not site.behaviour.exclusive else 1
    try:
        for start in range(0, n_episodes, at_once):
            count = min(at_once, n_episodes - start)
            pool = GymPool(cache.lend([site] * count, [0] * count) if site.can_copy else [site.env], [0] * count)  # type: ignore[list-item]
            running, t = np.arange(count), 0
            observations = pool.reset([rng.seed(seed, "test", start + index) for index in range(count)])
            while len(running) and t != horizon:
                if t == limits.ENDLESS_EPISODE and site.info.time_limit is None and horizon is None:
                    raise ValueError(f"A test episode has not ended after {t:,} steps: wrap the env in TimeLimit")
                actions = player.predict(normalizer.normalize_obs(observations) if normalizer else observations)[0]
                for index, row in zip(running, witness.last if witness else [], strict=False):
                    rows[start + index].append(row)
                observations, rewards, ended, _ = pool.step(running, actions)
                returns[start + running] += np.ravel(rewards)
                if ended:
                    going = np.delete(np.arange(len(running)), ended)
                    running, observations = running[going], select(observations, going)
                t += 1
    except EnvError as error:
        raise error.__cause__ or error from None
    finally:
        cache.close()
    return returns, [np.array(episode) for episode in rows] if witness else []


def mean_return(model: Any, site: EnvSource, n_episodes: int, seed: int) -> float:
    if n_episodes < 1:
        raise ValueError(f"n_episodes={n_episodes} must be at least 1")
    with one_thread():
        return float(play(model, site, n_episodes, seed)[0].mean())


def site_to_test(model: Any, env: Any = None) -> EnvSource:
    """The site for `env`; by default the env that the model was made for, without poisoning or reward noise."""
    if env is None:
        if getattr(model, "env_recipe", None) is None:
            raise ValueError("This model was not made from an env id or a config: pass the env to test on")
        env = model.env_recipe.make(for_testing=True)
        if isinstance(env, VecEnv) and (normalizer := unwrap_vec_normalize(env)):
            model.copy_statistics_to(normalizer)
    statistics = getattr(model, "fixed_statistics", None)
    return make_source(env, statistics and statistics.wrap)


def evaluate_sites(
    policy: BasePolicy, sources: Mapping[int, EnvSource], n_episodes: int, seed: int, horizon: int | None
) -> np.ndarray:
    if n_episodes < 1:
        raise ValueError(f"n_episodes={n_episodes} must be at least 1")
    player, scores = SimpleNamespace(policy=policy, horizon=horizon), {}
    for agent, source in sources.items():
        if source.origin not in scores:
            try:
                scores[source.origin] = source.run_at_site(
                    functools.partial(mean_return, player, source, n_episodes, seed)
                )
            except Exception as error:
                logging.getLogger("sb3_frl").warning("Agent %d's env raised %r, so its score is NaN", agent, error)
                scores[source.origin] = np.nan
    return np.array([scores[source.origin] for source in sources.values()])


def evaluate(model: Any, env: Any = None, n_episodes: int = 10, seed: int = 0) -> float:
    """The mean return of deterministic episodes on the real env: ``evaluate_policy``, seeded and in lock step.

    :param model: An SB3 model or policy.
    :param env: An id, a factory, an env or a VecEnv. By default the id or config that the model was made from.
    """
    return mean_return(model, site_to_test(model, env), n_episodes, seed)
