"""Sources for an id or a factory: envs are built where they run."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import cloudpickle
import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor

from sb3_frl.errors import NotCompilableError
from sb3_frl.sources.base import EnvFactory, EnvInfo, EnvSource, SpacesOnly
from sb3_frl.sources.copying import attributes, without_bookkeeping
from sb3_frl.sources.inspection import layers
from sb3_frl.sources.instance import Watch, from_instance, monitors_of
from sb3_frl.sources.probing import Behaviour, probe


class Factory:
    """A function that builds envs, and what is known of them. Several sources may have the same one.

    :param alike: Whether two calls gave the same env. A factory may draw its constants at random.
    """

    def __init__(self, build: EnvFactory, info: EnvInfo, alike: bool) -> None:
        self.build, self.alike = build, alike
        self.info = info._replace(shareable=info.shareable and alike)
        self._known = info.shareable

    @functools.cached_property
    def can_move(self) -> bool:
        try:
            return bool(cloudpickle.dumps(self.build))
        except Exception:
            return False

    @functools.cached_property
    def behaviour(self) -> Behaviour:
        """Found out on first use, where the agent runs: there an env that hangs or dies is one agent's fault."""
        if self._known:
            return Behaviour()
        with contextlib.ExitStack() as stack:
            return probe(_closed_by(stack, self.build()), lambda: _closed_by(stack, self.build()))


def close_quietly(env: gym.Env) -> None:
    with contextlib.suppress(Exception):  # it may be an env that has just failed
        env.close()


def _closed_by(stack: contextlib.ExitStack, env: gym.Env) -> gym.Env:
    stack.callback(close_quietly, env)
    return env


class FactorySource(EnvSource):
    def __init__(self, factory: Factory, env_id: str | None = None) -> None:
        self._factory, self.info, self.env_id = factory, factory.info, env_id
        self._watch: Watch | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return FactorySource, (self._factory, self.env_id)

    @property
    def env(self) -> gym.Env:
        """Built when it is first asked for."""
        self._watch = self._watch or Watch(self._factory.build(), self._factory.build)
        return self._watch.env

    @property
    def origin(self) -> object:
        return self._factory

    @property
    def can_move(self) -> bool:
        return self._factory.can_move

    @property
    def behaviour(self) -> Behaviour:
        return self._factory.behaviour

    def make(self) -> gym.Env:
        return without_bookkeeping(self._factory.build())

    def refreshed(self) -> EnvSource:
        if self._watch is None or not self._watch.has_changed():
            return self
        if not self._factory.alike:
            raise ValueError(
                "The env from get_env() was changed, but its factory builds envs that differ from each other, so "
                "the change cannot be passed on to the agents' envs: call set_env with a new factory"
            )
        return from_instance(self._watch.env, [each for each in self.monitors if isinstance(each, VecMonitor)])

    def twin(self) -> FactorySource:
        """A source of the same envs, whose `env` can be changed on its own."""
        return FactorySource(self._factory, self.env_id)

    def shown_as(self, env: gym.Env, vec_monitors: Sequence[VecMonitor]) -> FactorySource:
        """A twin whose `env` is one that the user holds already."""
        twin = self.twin()
        twin._watch, twin.monitors = Watch(env, self._factory.build), monitors_of(env, vec_monitors)
        return twin


class RemoteSource(FactorySource):
    """A factory that may only be called on the agent's machine."""

    def __init__[T](self, build: EnvFactory, run_at_site: Callable[[Callable[[], T]], T]) -> None:
        self._run_at_site: Callable = run_at_site
        super().__init__(Factory(build, *self.run_at_site(lambda: _compare(_built(build), build)[:2])))

    @property
    def env(self) -> gym.Env:
        return SpacesOnly(*self.info[:2])

    def run_at_site[T](self, function: Callable[[], T]) -> T:
        return self._run_at_site(function)

    def inspect[T](self, function: Callable[[gym.Env], T]) -> T:
        return self.run_at_site(functools.partial(FactorySource(self._factory).inspect, function))

    def twin(self) -> FactorySource:
        return self


class OfflineSource(FactorySource):
    """A factory that failed when the model was built. It is tried again in each round, as after any fault.

    :param info: That of the other sites.
    """

    def __init__(self, build: EnvFactory, info: EnvInfo) -> None:
        spaces = info.observation_space, info.action_space
        super().__init__(Factory(functools.partial(_with_spaces, build, spaces), EnvInfo(*spaces), alike=False))

    @property
    def env(self) -> gym.Env:
        return SpacesOnly(*self.info[:2])

    def inspect[T](self, function: Callable[[gym.Env], T]) -> T:
        raise NotCompilableError("a site's factory failed when the model was built")

    def twin(self) -> FactorySource:
        return self


def _with_spaces(build: EnvFactory, spaces: tuple[gym.Space, gym.Space]) -> gym.Env:
    env = _built(build)
    if (env.observation_space, env.action_space) != spaces:
        raise ValueError(f"its spaces are {env.observation_space} and {env.action_space}, not the others' {spaces}")
    return env


def _built(build: EnvFactory) -> gym.Env:
    env = build()
    if not isinstance(env, gym.Env):
        raise ValueError(f"An env factory must return one Gymnasium env, not {type(env).__name__}")
    return env


def _compare(first: gym.Env, build: EnvFactory) -> tuple[EnvInfo, bool, bool]:
    """The env's info, whether the next is alike, and whether it is the very same. Only then is it left open."""
    info, before = EnvInfo.of(first), attributes(first)
    try:
        second = build()
    except Exception:  # it may allow only one at a time
        first.close()
        second = _built(build)
    if second.unwrapped is first.unwrapped:
        return info, True, True
    alike = attributes(second) == before
    close_quietly(first)
    close_quietly(second)
    return info, alike, False


def from_factory(build: EnvFactory, env_id: str | None = None) -> EnvSource:
    env = _built(build)
    if any(isinstance(layer, Monitor) and layer.results_writer for layer in layers(env)):
        return from_instance(env)  # a second call would overwrite the Monitor's file
    info, alike, same = _compare(env, build)
    return from_instance(env) if same else FactorySource(Factory(build, info, alike), env_id)
