"""Sources for an env that the user built: copies of it where those are faithful, or else the env itself."""

import contextlib
from collections.abc import Sequence

import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor

from sb3_frl.errors import NotCopyableError
from sb3_frl.sources.base import EnvFactory, EnvInfo, EnvSource
from sb3_frl.sources.copying import Attributes, attributes, changed, snapshot, without_bookkeeping
from sb3_frl.sources.inspection import layers
from sb3_frl.sources.probing import Behaviour, probe, random_episode


class InstanceSource(EnvSource):
    """The env is stepped itself, one episode at a time."""

    def __init__(
        self, env: gym.Env, why_no_copies: str, monitors: Sequence[VecMonitor] = (), exclusive: bool = False
    ) -> None:
        self._env, self.why_no_copies, self.monitors, self._exclusive = env, why_no_copies, monitors, exclusive
        self.info = EnvInfo.of(env)

    @property
    def env(self) -> gym.Env:
        return self._env

    @property
    def behaviour(self) -> Behaviour:
        return Behaviour(repeats=False, exclusive=self._exclusive, uses_global_generators=True)


def _after_reset(make: EnvFactory) -> Attributes:
    env = make()
    env.reset(seed=0)
    # Making a copy of such an env has shown its innermost layer to be as constructed. MuJoCo's holds timers.
    return {
        name: value for name, value in attributes(env).items() if name[0] or not isinstance(env.unwrapped, EzPickle)
    }


class Watch:
    """Tells whether the user has changed an env, and not just played it.

    :param make: Makes the copies that the agents get.
    """

    def __init__(self, env: gym.Env, make: EnvFactory) -> None:
        self.env, self._make = env, make
        self._first = self._last = attributes(env)
        self._original: EnvFactory | None = None
        with contextlib.suppress(NotCopyableError):
            self._original = snapshot(env)

    def has_changed(self) -> bool:
        now = attributes(self.env)
        if now == self._last or self._only_played(now):
            self._last = now
            return False
        return True

    def _only_played(self, now: Attributes) -> bool:
        if self._original is not None:
            with contextlib.suppress(NotCopyableError):
                return _after_reset(snapshot(self.env)) == _after_reset(self._original)
        with contextlib.closing(self._make()) as spare:
            before = attributes(spare)
            by_playing = {name for _ in random_episode(spare, 0) for name in changed(before, attributes(spare))}
        return changed(self._first, now) <= by_playing


def monitors_of(env: gym.Env, vec_monitors: Sequence[VecMonitor]) -> list[Monitor | VecMonitor]:
    return [*[layer for layer in layers(env) if isinstance(layer, Monitor)][:1], *vec_monitors]


class SnapshotSource(EnvSource):
    """Copies come from the env's pickled bytes."""

    def __init__(self, env: gym.Env, vec_monitors: Sequence[VecMonitor] = ()) -> None:
        self.info, self._make, self._behaviour = EnvInfo.of(env), snapshot(env), Behaviour()
        if not self.info.shareable:
            try:
                self._behaviour = probe(self._make(), self._make)
            except Exception as error:
                raise NotCopyableError(f"a copy fails ({type(error).__name__}: {error})") from None
        self._watch, self._vec_monitors = Watch(env, self._make), vec_monitors
        self.monitors = monitors_of(env, vec_monitors)

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("info", "_make", "_behaviour")}

    @property
    def env(self) -> gym.Env:
        return self._watch.env

    @property
    def can_move(self) -> bool:
        return True

    @property
    def behaviour(self) -> Behaviour:
        return self._behaviour

    def make(self) -> gym.Env:
        return without_bookkeeping(self._make())

    def refreshed(self) -> EnvSource:
        return from_instance(self.env, self._vec_monitors) if self._watch.has_changed() else self


def from_instance(env: gym.Env, vec_monitors: Sequence[VecMonitor] = ()) -> EnvSource:
    try:
        source = SnapshotSource(env, vec_monitors)
    except NotCopyableError as error:
        return InstanceSource(env, str(error), vec_monitors)
    if source.behaviour.exclusive:
        return InstanceSource(env, "two copies in one process disturb each other", vec_monitors, exclusive=True)
    if not source.behaviour.repeats:
        return InstanceSource(env, "it carries state from one episode to the next", vec_monitors)
    return source
