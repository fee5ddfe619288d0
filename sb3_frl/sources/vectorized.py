"""Sources for a VecEnv. Each of its envs is a site, and no site's data may reach another."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_frl.policies.isolation import seeded
from sb3_frl.policies.masks import random_action
from sb3_frl.sources.base import EnvFactory, EnvInfo, EnvSource
from sb3_frl.sources.copying import attributes, snapshot
from sb3_frl.sources.factory import FactorySource, from_factory
from sb3_frl.sources.instance import InstanceSource, from_instance
from sb3_frl.sources.normalizers import FixedStatistics, has_statistics

#: Wrappers whose work can be done for each env alone, and more that we know to keep the envs apart.
_SPLITTABLE = (sb3.VecMonitor, sb3.VecTransposeImage, sb3.VecNormalize, sb3.VecFrameStack)
_HARMLESS = (*_SPLITTABLE, sb3.VecCheckNan, sb3.VecVideoRecorder, sb3.VecExtractDictObs)
_PROBE_STEPS = 20

Wrap = Callable[[gym.Env], gym.Env]


class FactoryVecEnv(sb3.DummyVecEnv):
    """Sites build their own envs like these, so they need not be fit for copying.

    :param factories: For each env, what builds another like it. By default `env_fns`.
    :param are_sites: Each env is one agent's. Otherwise all are alike, and serve any number of agents.
    """

    def __init__(
        self, env_fns: list[EnvFactory], factories: Sequence[EnvFactory] | None = None, are_sites: bool = False
    ) -> None:
        super().__init__(env_fns)
        self.factories, self.are_sites = factories or env_fns, are_sites


def _wrapped(env: gym.Env, wraps: Sequence[Wrap]) -> gym.Env:
    return functools.reduce(lambda inner, wrap: wrap(inner), wraps, env)


def build_wrapped(build: EnvFactory, *wraps: Wrap) -> gym.Env:
    return _wrapped(build(), wraps)


def _map(function: Callable[[np.ndarray], np.ndarray], observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: function(value) for key, value in observation.items()}
    return function(observation)


def _channels_first(keys: list[str], observation: Any) -> Any:
    transpose = sb3.VecTransposeImage.transpose_image
    return observation | {key: transpose(observation[key]) for key in keys} if keys else transpose(observation)


class _Stacked(gym.Wrapper):
    """What a ``VecFrameStack`` does to one of its envs."""

    def __init__(self, env: gym.Env, like: sb3.StackedObservations) -> None:
        super().__init__(env)
        parts = getattr(like, "sub_stacked_observations", None)
        order: Any = {key: "first" if part.channels_first else "last" for key, part in (parts or {"": like}).items()}
        self._stack = sb3.StackedObservations(1, like.n_stack, like.observation_space, order if parts else order[""])
        self.observation_space = self._stack.stacked_observation_space

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        stacked = self._stack.reset(_map(lambda x: np.asarray(x)[None], observation))
        return _map(lambda x: x[0].copy(), stacked), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        stacked, _ = self._stack.update(_map(lambda x: np.asarray(x)[None], observation), np.zeros(1, bool), [{}])
        return _map(lambda x: x[0].copy(), stacked), *rest


def _has(venv: VecEnv, name: str) -> bool:
    """Asking a subprocess for an attribute that it lacks, or cannot pickle, such as some specs, would end it."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        return venv.has_attr(name)
    return False


def _time_limit(venv: VecEnv, index: int) -> int | None:
    return venv.get_attr("_max_episode_steps", index)[0] if _has(venv, "_max_episode_steps") else None


class _InSubprocess(gym.Env):
    """One env of a ``SubprocVecEnv``."""

    def __init__(self, venv: VecEnv, index: int) -> None:
        self._venv, self._index = venv, index
        self.observation_space, self.action_space = venv.observation_space, venv.action_space
        if limit := _time_limit(venv, index):
            self._max_episode_steps = limit
        if _has(venv, "action_masks"):
            self.action_masks = lambda: venv.env_method("action_masks", indices=index)[0]

    def reset(self, **kwargs: Any) -> Any:
        return self._venv.env_method("reset", indices=self._index, **kwargs)[0]

    def step(self, action: Any) -> Any:
        return self._venv.env_method("step", action, indices=self._index)[0]


class VecEnvSource(EnvSource):
    """A VecEnv that can only be stepped as a whole.

    :param column: The one env of it that is this site, or None if all are.
    """

    def __init__(self, venv: VecEnv, column: int | None) -> None:
        self._venv, self.column = venv, column
        self.why_no_copies = f"it is a {type(venv).__name__}"
        limit, has_masks = _time_limit(venv, column or 0), _has(venv, "action_masks")
        self.info = EnvInfo(venv.observation_space, venv.action_space, limit, has_masks=has_masks)

    @property
    def env(self) -> VecEnv:
        return self._venv


def _layers(venv: VecEnv) -> list[VecEnv]:
    return [venv, *_layers(venv.venv)] if isinstance(venv, VecEnvWrapper) else [venv]


def _can_split(venv: VecEnv) -> bool:
    *outer, core = _layers(venv)
    return type(core) in (sb3.DummyVecEnv, sb3.SubprocVecEnv, FactoryVecEnv) and all(
        type(layer) in _SPLITTABLE and not vars(layer).get("info_keywords") for layer in outer
    )


def are_alike(venv: VecEnv) -> bool:
    """Whether we know that its envs are copies of one."""
    core = _layers(venv)[-1]
    if isinstance(core, FactoryVecEnv):
        return not core.are_sites
    if venv.num_envs == 1 or type(core) is not sb3.DummyVecEnv:
        return venv.num_envs == 1
    try:
        clones = [snapshot(env)() for env in core.envs]
        for clone in clones:
            with seeded(0):
                clone.reset(seed=0)
    except Exception:
        return False
    first = attributes(clones[0])
    return all(attributes(clone) == first for clone in clones[1:])


def _wraps(outer: Sequence[VecEnv]) -> list[Wrap]:
    """What these wrappers do to each env, from the inside out."""
    wraps: list[Wrap] = []
    for depth, layer in reversed(list(enumerate(outer))):
        if isinstance(layer, sb3.VecNormalize) and layer.norm_obs and has_statistics(layer):
            wraps.append(FixedStatistics.of(layer).wrap)
        elif isinstance(layer, sb3.VecFrameStack):
            wraps.append(functools.partial(_Stacked, like=layer.stacked_obs))
        elif isinstance(layer, sb3.VecTransposeImage) and depth and not layer.skip:  # outermost, policies do it
            transpose = functools.partial(_channels_first, getattr(layer, "image_space_keys", []))
            space = layer.observation_space
            wraps.append(functools.partial(gym.wrappers.TransformObservation, func=transpose, observation_space=space))
    return wraps


def _split(venv: VecEnv) -> list[EnvSource]:
    *outer, core = _layers(venv)
    monitors, wraps = [layer for layer in outer if isinstance(layer, sb3.VecMonitor)], _wraps(outer)
    if not isinstance(core, sb3.DummyVecEnv):
        remote = [_wrapped(_InSubprocess(core, index), wraps) for index in range(core.num_envs)]
        return [InstanceSource(env, "it is in a subprocess", monitors) for env in remote]
    envs = [_wrapped(env, wraps) for env in core.envs]
    if not isinstance(core, FactoryVecEnv):
        return [from_instance(env, monitors) for env in envs]
    made = {
        each: from_factory(functools.partial(build_wrapped, each, *wraps)) for each in dict.fromkeys(core.factories)
    }
    return [
        source.shown_as(env, monitors) if isinstance(source, FactorySource) else from_instance(env, monitors)
        for env, source in zip(envs, map(made.get, core.factories), strict=True)
    ]


def _first_env_steps(venv: VecEnv, others_seed: int) -> list[object]:
    """What the first env gives for fixed actions, while the others act by their own seed."""
    own, others = copy.deepcopy(venv.action_space), copy.deepcopy(venv.action_space)
    own.seed(0)
    others.seed(others_seed)
    masked = _has(venv, "action_masks")
    with seeded(0):
        venv.seed(0)
        steps: list[object] = [_map(lambda x: x[0].copy(), venv.reset())]
        for _ in range(_PROBE_STEPS):
            first, *rest = venv.env_method("action_masks") if masked else [None] * venv.num_envs
            actions = np.array([random_action(own, first), *(random_action(others, masks) for masks in rest)])
            observations, rewards, _, _ = venv.step(actions)
            steps.append((_map(lambda x: x[0].copy(), observations), float(rewards[0])))
    return steps


def _steppable(venv: VecEnv) -> VecEnv:
    """The VecEnv without a ``VecNormalize`` that would learn."""
    if type(venv) is sb3.VecNormalize:
        if not (venv.norm_obs and has_statistics(venv)):
            return _steppable(venv.venv)
        frozen = copy.deepcopy(venv)
        frozen.set_venv(venv.venv)
        frozen.training = frozen.norm_reward = False
        return frozen
    if type(venv) is sb3.VecTransposeImage:  # policies transpose images themselves
        return _steppable(venv.venv)
    if any(isinstance(layer, sb3.VecNormalize) and layer.training for layer in _layers(venv)):
        raise ValueError(
            f"The VecNormalize under {type(venv).__name__} would learn from all agents' data at once: leave it out, "
            "since the policy normalises observations itself, or make it the outermost wrapper"
        )
    return venv


def as_one_site(venv: VecEnv) -> EnvSource:
    return _split(venv)[0] if venv.num_envs == 1 and _can_split(venv) else VecEnvSource(_steppable(venv), None)


def as_sites(venv: VecEnv) -> list[EnvSource]:
    """One source for each of its envs."""
    if _can_split(venv):
        return _split(venv)
    venv = _steppable(venv)
    unknown = [type(layer).__name__ for layer in _layers(venv)[:-1] if type(layer) not in _HARMLESS]
    if (
        unknown
        and venv.num_envs > 1
        and not data_equivalence(_first_env_steps(venv, 1), _first_env_steps(venv, 2), exact=True)
    ):
        raise ValueError(
            f"Under {unknown[0]}, what one env gives depends on the others or on earlier episodes, so one site's data "
            "could reach every agent's update: pass a list with one VecEnv, or one env, for each agent"
        )
    return [VecEnvSource(venv, column) for column in range(venv.num_envs)]
