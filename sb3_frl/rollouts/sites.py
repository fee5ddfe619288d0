"""From what the user passed as `env` to one site for each agent."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize, VecTransposeImage

from sb3_frl.rollouts.copying import changed_by_playing, copier, is_memoryless
from sb3_frl.rollouts.ids import make, portable_spec
from sb3_frl.rollouts.inspection import all_settings, layers, settings, time_limit
from sb3_frl.rollouts.tasks import Task, as_task


class Facts(NamedTuple):
    """What the server needs to know about an env. It can be found out on another machine."""

    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int | None = None
    task: Task | str = "a VecEnv with these wrappers has to be stepped itself"
    memoryless: bool = False


def describe(env: gym.Env) -> Facts:
    return Facts(env.observation_space, env.action_space, time_limit(env), as_task(env), is_memoryless(env))


@dataclasses.dataclass(eq=False)
class Site:
    """An environment as agents get it: copies from `build` or, if there can be none, `env` itself."""

    facts: Facts
    build: Callable[[], gym.Env] | None
    #: The instance in this process. It stays behind when the site is sent elsewhere.
    env: gym.Env | VecEnv | None
    #: Why there can be no copies.
    pinned_because: str = ""
    #: The id, if the site is a registered env and nothing more.
    env_id: str | None = None
    #: The user's ``Monitor`` or ``VecMonitor`` wrappers, which are told of the episodes that copies play.
    monitors: list[Any] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._settings = self._current_settings()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"env": None, "monitors": [], "_settings": {}}

    def _current_settings(self) -> dict[tuple[int, str], Any]:
        return all_settings(self.env) if self.build is not None and isinstance(self.env, gym.Env) else {}

    @functools.cached_property
    def _episode_state(self) -> set[tuple[int, str]]:
        assert self.build is not None
        return changed_by_playing(self.build())

    def refreshed(self) -> "Site":
        """This site, or a new one if the user has changed its env, and not just played it, since it was copied."""
        now = self._current_settings()
        changed = {name for name, value in self._settings.items() if now.get(name) != value}
        if not changed or changed <= self._episode_state:
            return self
        assert isinstance(self.env, gym.Env)
        return _from_instance(self.env, [monitor for monitor in self.monitors if isinstance(monitor, VecMonitor)])

    @functools.cached_property
    def can_travel(self) -> bool:
        try:
            return self.build is not None and bool(cloudpickle.dumps(self.build))
        except Exception:
            return False


def _from_instance(env: gym.Env, vec_monitors: Sequence[VecMonitor] = ()) -> Site:
    build = copier(env)
    facts = describe(env)
    if isinstance(build, str):
        return Site(
            facts._replace(task=f"the env is stepped itself, because {build}"), None, env, build, None, [*vec_monitors]
        )
    monitors = [layer for layer in layers(env) if isinstance(layer, Monitor)]
    return Site(facts, build, env, monitors=[*monitors[:1], *vec_monitors])


def _built(factory: Callable[[], Any]) -> gym.Env:
    env = factory()
    if not isinstance(env, gym.Env):
        raise ValueError(f"An env factory must return one Gymnasium env, not {type(env).__name__}")
    return env


def _describe_built(factory: Callable[[], Any]) -> Facts:
    with contextlib.closing(_built(factory)) as env:
        return describe(env)


def _from_factory(factory: Callable[[], Any]) -> Site:
    env = _built(factory)
    if any(isinstance(layer, Monitor) and layer.results_writer for layer in layers(env)):
        return _from_instance(env)  # a second call would overwrite the Monitor's file
    second = _built(factory)
    if second.unwrapped is env.unwrapped:
        return _from_instance(env)
    facts, other = describe(env), describe(second)
    second.close()
    if isinstance(facts.task, Task) and facts.task.physics != getattr(other.task, "physics", None):
        facts = facts._replace(task="the factory's envs differ from each other", memoryless=False)
    elif settings(env.unwrapped) != settings(second.unwrapped):
        facts = facts._replace(memoryless=False)
    return Site(facts, factory, env)


def _from_vec_env(venv: VecEnv, look_through: tuple[type, ...]) -> list[Site]:
    """The envs of a ``DummyVecEnv`` under wrappers that do not change them, or else the VecEnv itself."""
    inner: Any = venv
    monitors = []
    while type(inner) in (VecMonitor, VecTransposeImage, *look_through) and not vars(inner).get("info_keywords"):
        monitors += [inner] if isinstance(inner, VecMonitor) else []
        inner = inner.venv
    if type(inner) is DummyVecEnv:
        return [_from_instance(env, monitors) for env in inner.envs]
    limits = [spec and spec.max_episode_steps for spec in venv.get_attr("spec")]
    facts = Facts(venv.observation_space, venv.action_space, max(limits) if all(limits) else None)
    if isinstance(inner, VecNormalize) and not inner.training and type(inner.venv) is DummyVecEnv:
        facts = facts._replace(memoryless=all(map(is_memoryless, inner.venv.envs)))
    elif type(inner).__name__ in ("SubprocVecEnv", "VecFrameStack") and not _normalises(inner):
        facts = facts._replace(memoryless=True)
    return [Site(facts, None, venv, f"it is a {type(inner).__name__}")]


def _normalises(venv: Any) -> bool:
    """Whether a ``VecNormalize`` that still updates its statistics is among the wrappers."""
    return (isinstance(venv, VecNormalize) and venv.training) or ("venv" in vars(venv) and _normalises(venv.venv))


def make_sites(
    env: Any,
    n_agents: int,
    *,
    look_through: tuple[type, ...] = (),
    call_at_site: Callable[[int, Callable[[], Facts]], Facts] | None = None,
) -> list[Site]:
    """One site for each agent. Agents that were given the same thing share a site.

    :param look_through: More VecEnv wrappers to skip, because the caller honours them itself.
    :param call_at_site: Calls a function where the given agent runs. With it, no factory is called here.
    """
    if isinstance(env, VecEnv):
        sites = _from_vec_env(env, look_through)
        return [sites[agent % len(sites)] for agent in range(n_agents)]

    def site(agent: int, source: Any) -> Site:
        if isinstance(source, str):
            build = functools.partial(make, portable_spec(source.strip()))
            instance = build()
            return Site(describe(instance), build, instance, env_id=source.strip())
        if isinstance(source, gym.Env):
            return _from_instance(source)
        if callable(source) and call_at_site:
            return Site(call_at_site(agent, functools.partial(_describe_built, source)), source, None)
        if callable(source):
            return _from_factory(source)
        raise ValueError(
            "env must be an id, a factory, a Gymnasium env, an SB3 VecEnv, or a list with one id, factory or env "
            f"for each agent, not {type(source).__name__}"
        )

    sources = list(env) if isinstance(env, list | tuple) else [env] * n_agents
    made: dict[Any, Site] = {}
    sites = []
    for agent, source in enumerate(sources):
        identity = source if isinstance(source, str) else id(source)
        if identity not in made:
            made[identity] = site(agent, source)
            require_same_spaces(made[identity], next(iter(made.values())), f"agent {agent}'s env")
        sites.append(made[identity])
    return sites


def require_same_spaces(site: Site, first: Site, name: str) -> None:
    for kind, own, wanted in zip(("observation", "action"), site.facts[:2], first.facts[:2], strict=True):
        if own != wanted:
            raise ValueError(
                f"The {kind} space of {name} is {own}, but agent 0's is {wanted}. "
                "All sites train one policy: wrap their envs so that the spaces are equal"
            )


class SpacesOnly(gym.Env):
    """Stands in where SB3 wants an env and the real ones are elsewhere."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, **_: Any) -> Any:
        raise RuntimeError("This env lives at an agent's site and cannot be stepped here: make one of your own")
