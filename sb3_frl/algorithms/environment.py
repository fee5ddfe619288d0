"""A model's envs: the agents' sites, the server's own env, and the VecEnv that SB3's tools ask for."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_frl import rng
from sb3_frl.federation.messages import Broadcast
from sb3_frl.federation.steps import Correction
from sb3_frl.methods.base import ClosableServerAgent, Method, RewardScaling
from sb3_frl.settings import Settings
from sb3_frl.sites import Sites
from sb3_frl.sites.momentum import Momentum
from sb3_frl.sources import count_sites, distinct, make_source, make_sources, normalizers, require_same_spaces
from sb3_frl.sources.base import EnvLike, EnvSource, SpacesOnly
from sb3_frl.sources.factory import RemoteSource
from sb3_frl.sources.normalizers import FixedStatistics
from sb3_frl.sources.view import SiteEnvs
from sb3_frl.storage.literals import interpret
from sb3_frl.transports.cluster import connect, run_at_site

#: In a loaded model's settings: the server had an env of its own, and envs are not saved.
SERVER_ENV_NOT_SAVED = "<not saved>"
NO_ENV = "This model has no env: pass env= to load, or call set_env"


def sources_for(env: EnvLike, settings: Settings, statistics: FixedStatistics | None) -> list[EnvSource]:
    cluster, resources = settings.cluster, settings.resources
    remote = functools.partial(run_at_site, cluster, resources) if cluster and connect(cluster) else None
    return make_sources(env, settings.agent_count, statistics and statistics.wrap, remote)


def implied_by(env: EnvLike, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments, with those that the env settles."""
    arguments = dict(arguments)
    n_sites, statistics = count_sites(env), fixed_statistics(env)
    if isinstance(env, list | tuple) and arguments["n_agents"] not in (None, n_sites):
        raise ValueError(f"The list of {n_sites} envs sets n_agents: give one env for each agent, or one for all")
    if arguments["n_agents"] is None:
        arguments["n_agents"] = n_sites
    if normalizers.observation_normalizer(env):
        wanted = interpret("normalize_observations", arguments["normalize_observations"])
        if wanted is False and statistics is None:
            raise ValueError(
                "A VecNormalize hands its job to the policy, but normalize_observations is False: leave one out"
            )
        arguments["normalize_observations"] = statistics is None if wanted is None else wanted
    return arguments


def match_statistics(env: EnvLike, statistics: FixedStatistics | None, normalizes: bool) -> None:
    """Refuse an env that would give a trained model other observations. A new ``VecNormalize`` gets `statistics`."""
    normalizer = normalizers.observation_normalizer(env)
    if normalizer and statistics and not normalizers.has_statistics(normalizer):
        statistics.copy_to(normalizer)
    elif normalizer and not statistics and (fixed_statistics(env) or not normalizes):
        raise ValueError("This model was trained on raw observations: pass the env without its VecNormalize")
    elif (given := fixed_statistics(env)) and statistics and not statistics.is_close_to(given):
        raise ValueError(
            "This VecNormalize has other statistics than the model was trained with: "
            "pass the one from training, or a new one, which gets the model's"
        )
    elif isinstance(env, VecEnv) and statistics and not normalizer:
        raise ValueError("This model was trained under a VecNormalize: wrap the VecEnv in a new one")


def policy_spaces(env: EnvLike, sources: Sequence[EnvSource]) -> tuple[gym.Space, gym.Space]:
    """The spaces as SB3 gives them to a policy, which takes images with their channels first."""
    spaces = (env.observation_space, env.action_space) if isinstance(env, VecEnv | SpacesOnly) else sources[0].info[:2]
    wrapped = BaseAlgorithm._wrap_env(SpacesOnly(*spaces), monitor_wrapper=False)
    return wrapped.observation_space, wrapped.action_space


def _check_groups(sources: Sequence[EnvSource], groups: Sequence[Sequence[int]]) -> None:
    users: dict[int, int] = {}
    for group, agents in enumerate(groups):
        for source in (sources[agent] for agent in agents):
            if not (source.can_copy or source.info.shareable) and users.setdefault(id(source.env), group) != group:
                raise ValueError(
                    f"Several groups would step one env ({source.why_no_copies}), and its state would couple them, "
                    "which voids the certificate: pass a factory or one env per agent, or use n_groups=1"
                )


class Environment:
    """:param statistics: Those of a ``VecNormalize`` whose output the policy takes, if it does.

    :param rewards: How the model has its sites scale their rewards. Without it, a ``VecNormalize`` decides.
    """

    def __init__(
        self,
        env: EnvLike,
        sources: Sequence[EnvSource],
        *,
        method: Method,
        groups: Sequence[Sequence[int]],
        seed: int,
        momentum: Momentum,
        statistics: FixedStatistics | None,
        rewards: RewardScaling,
    ) -> None:
        _check_groups(sources, groups)
        self._given, self._method, self._groups, self._seed, self._statistics = env, method, groups, seed, statistics
        self.normalizer = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
        self.rewards = rewards
        if rewards is None and self.normalizer is not None and self.normalizer.norm_reward:
            self.rewards = {name: getattr(self.normalizer, name) for name in ("gamma", "clip_reward", "epsilon")}
        self.sites = Sites(method, dict(enumerate(sources)), seed, momentum, self.rewards)
        #: SB3 counts one call of a callback for this many steps.
        self.n_envs = env.num_envs if isinstance(env, VecEnv) else 1
        self._server_agent: ClosableServerAgent | None = None

    @functools.cached_property
    def venv(self) -> VecEnv:
        """The user's VecEnv, or one over the env of each site. A change made through it reaches that site."""
        if isinstance(self._given, VecEnv):
            return BaseAlgorithm._wrap_env(self._given)
        return BaseAlgorithm._wrap_env(SiteEnvs([source.env for source in dict.fromkeys(self.sites.sources.values())]))

    @functools.cached_property
    def _own_source(self) -> EnvSource:
        source = make_source(self._method.settings.server_env, self._statistics and self._statistics.wrap)  # type: ignore[arg-type]
        require_same_spaces(source, self.sites.sources[0], "server_env")
        return source

    def _server_source(self) -> EnvSource:
        given, sources = self._method.settings.server_env, list(self.sites.sources.values())
        if given is not None and not (isinstance(given, str) and given == SERVER_ENV_NOT_SAVED):
            return self._own_source
        alike = count_sites(self._given) is None or len(distinct(sources)) == 1
        if given is not None or not alike or isinstance(sources[0], RemoteSource):
            raise ValueError(
                "This aggregator or server step plays episodes on the server, which cannot borrow an agent's env "
                "here: pass server_env= with an env that you trust"
            )
        return sources[0]

    def server_agent(self) -> ClosableServerAgent:
        if self._server_agent is None:
            source, n_groups = self._server_source(), len(self._groups)
            _check_groups([source] * n_groups, [[group] for group in range(n_groups)])
            sources = dict.fromkeys(range(n_groups), source)
            self._server_agent = self._method.make_server_agent(sources, rng.key(self._seed, "server"), self.rewards)
        return self._server_agent

    def follow_changes(self) -> None:
        changed = self.sites.follow_changes()
        if "_own_source" in vars(self) and (fresh := self._own_source.refreshed()) is not self._own_source:
            self._own_source, changed = fresh, True
        if changed:
            _check_groups(list(self.sites.sources.values()), self._groups)
            self._close_server_agent()

    def update(self, seed: int) -> None:
        """Follow a change of the seed or of the settings."""
        self.sites.update(seed=seed)
        self._seed = seed
        self._close_server_agent()

    def _close_server_agent(self) -> None:
        if self._server_agent is not None:
            self._server_agent.close()
        self._server_agent = None

    def close(self) -> None:
        self.sites.close()
        self._close_server_agent()


class LazyServerAgent:
    """Asks for the server's env only if a rule or a step does."""

    def __init__(self, get: Callable[[], ClosableServerAgent]) -> None:
        self._get = get

    def update(self, broadcast: Broadcast) -> tuple[np.ndarray, int]:
        return self._get().update(broadcast)

    def correction(self, current: Broadcast, start: np.ndarray, draw: int, per_episode: bool) -> Correction:
        return self._get().correction(current, start, draw, per_episode)

    def play(self, broadcast: Broadcast, purpose: str) -> tuple[float, int]:
        return self._get().play(broadcast, purpose)


def fixed_statistics(env: EnvLike) -> FixedStatistics | None:
    """Those of a ``VecNormalize`` around the envs, if it has any."""
    normalizer = normalizers.observation_normalizer(env)
    return FixedStatistics.of(normalizer) if normalizer and normalizers.has_statistics(normalizer) else None
