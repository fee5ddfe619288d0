"""From what the user passed as `env` to one env source for each agent."""

import functools
from collections.abc import Callable, Sequence

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_frl.sources import vectorized
from sb3_frl.sources.base import EnvFactory, EnvLike, EnvSource, SiteEnv
from sb3_frl.sources.factory import FactorySource, OfflineSource, RemoteSource, from_factory
from sb3_frl.sources.ids import make, portable_spec
from sb3_frl.sources.instance import from_instance
from sb3_frl.sources.vectorized import Wrap, build_wrapped

#: Calls a function on the machine of the agent with this id.
type RunAtSite[T] = Callable[[int, Callable[[], T]], T]


def count_sites(env: EnvLike) -> int | None:
    """The number of sites that `env` tells apart, or None if it is one env for any number of agents."""
    if isinstance(env, list | tuple):
        if not env:
            raise ValueError("The list of envs is empty: give one env for each agent, or one for all")
        return len(env)
    return env.num_envs if isinstance(env, VecEnv) and not vectorized.are_alike(env) else None


def make_source[T](
    env: SiteEnv, wrap: Wrap | None = None, run_at_site: Callable[[Callable[[], T]], T] | None = None
) -> EnvSource:
    """The source for one site.

    :param wrap: Goes around the env, unless that is a VecEnv.
    :param run_at_site: With it, a factory is called only there.
    """
    if isinstance(env, VecEnv):
        return vectorized.as_one_site(env)
    if isinstance(env, gym.Env):
        return from_instance(wrap(env) if wrap else env)
    if isinstance(env, str):
        build: EnvFactory = functools.partial(make, portable_spec(env.strip()))
        return from_factory(functools.partial(build_wrapped, build, wrap)) if wrap else from_factory(build, env.strip())
    if callable(env):
        build = functools.partial(build_wrapped, env, wrap) if wrap else env
        return RemoteSource(build, run_at_site) if run_at_site else from_factory(build)
    raise ValueError(
        "env must be an id, a factory, a Gymnasium env, an SB3 VecEnv, or a list with one of those for each agent, "
        f"not {type(env).__name__}"
    )


def make_sources(
    env: EnvLike, n_agents: int, wrap: Wrap | None = None, run_at_site: RunAtSite | None = None
) -> list[EnvSource]:
    """One entry for each agent. Agents that were given the very same env share a source."""
    if isinstance(env, VecEnv):
        if n_agents < env.num_envs and count_sites(env):
            raise ValueError(
                f"The {env.num_envs} envs of this VecEnv may differ, and {n_agents} agents would leave some of them "
                f"out: use n_agents={env.num_envs}"
            )
        sources = vectorized.as_sites(env)
        return [sources[agent % len(sources)] for agent in range(n_agents)]
    if not isinstance(env, list | tuple):
        return [make_source(env, wrap, run_at_site and functools.partial(run_at_site, 0))] * n_agents  # type: ignore[arg-type]
    if len(env) != n_agents:
        raise ValueError(f"This model has {n_agents} agents, but the list has {len(env)} envs: give one for each")
    return _from_list(env, wrap, run_at_site)


def _from_list(envs: Sequence[SiteEnv], wrap: Wrap | None, run_at_site: RunAtSite | None) -> list[EnvSource]:
    """A minority of the factories may fail with an ``OSError``, as those of sites that are offline do."""
    identities = [env if isinstance(env, str) else id(env) for env in envs]
    made: dict[object, EnvSource] = {}
    offline: dict[object, OSError] = {}
    for agent, (identity, env) in enumerate(zip(identities, envs, strict=True)):
        if identity not in made and identity not in offline:
            try:
                made[identity] = make_source(env, wrap, run_at_site and functools.partial(run_at_site, agent))
            except Exception as error:
                error.add_note(f"This is agent {agent}'s env")
                if not (isinstance(error, OSError) and callable(env)):
                    raise
                offline[identity] = error
            else:
                require_same_spaces(made[identity], next(iter(made.values())), f"agent {agent}'s env")
    if 2 * sum(identity in offline for identity in identities) >= len(envs):
        raise next(iter(offline.values()))
    info = next(iter(made.values())).info
    for identity, env in zip(identities, envs, strict=True):
        if identity not in made and callable(env):
            made[identity] = OfflineSource(functools.partial(build_wrapped, env, wrap) if wrap else env, info)
    return [
        source.twin() if isinstance(source, FactorySource) else source for source in map(made.__getitem__, identities)
    ]


def require_same_spaces(source: EnvSource, first: EnvSource, name: str) -> None:
    for kind, own, wanted in zip(("observation", "action"), source.info[:2], first.info[:2], strict=True):
        if own != wanted:
            raise ValueError(
                f"The {kind} space of {name} is {own}, but agent 0's is {wanted}. "
                "All sites train one policy: wrap their envs so that the spaces are equal"
            )


def distinct(sources: Sequence[EnvSource]) -> list[EnvSource]:
    """One source for each origin."""
    return list({source.origin: source for source in reversed(sources)}.values())[::-1]
