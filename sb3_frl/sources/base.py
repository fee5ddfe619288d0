"""What an env source is: it knows whether and how its env can be copied, moved to another process, or shared."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from sb3_frl.errors import NotCopyableError
from sb3_frl.sources.inspection import is_memoryless, time_limit
from sb3_frl.sources.probing import Behaviour

_SERIALS = itertools.count()
EnvFactory = Callable[[], gym.Env]
#: What one site may be given as, and what all may be.
SiteEnv = str | EnvFactory | gym.Env | VecEnv
EnvLike = SiteEnv | Sequence[SiteEnv]


class EnvInfo(NamedTuple):
    """What is known of an env without playing it. It can be found out on another machine."""

    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int | None = None
    #: All copies are alike, and nothing in one outlives a seeded reset: agents can share them.
    shareable: bool = False
    #: It has a method ``action_masks``.
    has_masks: bool = False

    @classmethod
    def of(cls, env: gym.Env) -> Self:
        has_masks = env.has_wrapper_attr("action_masks")
        return cls(env.observation_space, env.action_space, time_limit(env), is_memoryless(env), has_masks)


class EnvSource(ABC):
    """Where one or more agents get their env. By default there is just one, which cannot leave this process."""

    info: EnvInfo
    #: Why there can be no copies. Empty if there can.
    why_no_copies: str = ""
    #: The user's ``Monitor`` or ``VecMonitor`` wrappers, which have to be told of the episodes.
    monitors: Sequence[Monitor | VecMonitor] = ()
    #: The id, if the env is a registered one and nothing more.
    env_id: str | None = None

    @property
    @abstractmethod
    def env(self) -> gym.Env | VecEnv:
        """The instance that the user can reach, and change, in this process."""

    @property
    def origin(self) -> object:
        """Sources with the same origin give the same env."""
        return self

    @functools.cached_property
    def serial(self) -> int:
        """A number that no other source of this process has."""
        return next(_SERIALS)

    @property
    def can_copy(self) -> bool:
        return not self.why_no_copies

    @property
    def can_move(self) -> bool:
        """Whether copies can be made in another process."""
        return False

    @property
    def behaviour(self) -> Behaviour:
        return Behaviour()

    def make(self) -> gym.Env:
        """A private copy, which the caller closes."""
        raise NotCopyableError(self.why_no_copies)

    def inspect[T](self, function: Callable[[gym.Env], T]) -> T:
        """Call a function on a copy."""
        env = self.make()
        try:
            return function(env)
        finally:
            env.close()

    def run_at_site[T](self, function: Callable[[], T]) -> T:
        """Call a function where the env can be made."""
        return function()

    def refreshed(self) -> EnvSource:
        """This source, or a new one if the user has changed `env`, and not just played it."""
        return self


class SpacesOnly(gym.Env):
    """Stands in where SB3 wants an env and the real ones are elsewhere."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, **_: Any) -> Any:
        raise RuntimeError("This env lives at an agent's site and cannot be stepped here: make one of your own")
