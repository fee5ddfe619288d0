"""Gymnasium wrappers that make a site poisoned, noisy, faulty or physically different. They also work on their own.

Each records its arguments, so ``gym.make(env.spec)`` rebuilds it, and follows the seed given to ``reset``.
"""

import copy
import inspect
import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.utils import RecordConstructorArgs

from sb3_frl import registry, rng

__all__ = [
    "ConstantAction",
    "FlipReward",
    "OffsetSensor",
    "Physics",
    "RandomAction",
    "RewardNoise",
    "ScaledSensor",
    "ShuffleReward",
    "StuckSensor",
]

#: One feature of the flattened observation or several; and a number for all of them, or one for each.
Indices = int | Sequence[int]
Readings = float | Sequence[float]


def zero_action(space: gym.Space) -> Any:
    """The first discrete action, or the allowed vector nearest zero."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.start
    zeros = np.zeros(space.shape or (), space.dtype)
    return np.clip(zeros, space.low, space.high) if isinstance(space, spaces.Box) else zeros


class _Seeded(gym.Wrapper, RecordConstructorArgs):
    """A wrapper with a random stream of its own, which leaves the env's stream as it would be without it."""

    def __init__(self, env: gym.Env, **arguments: Any) -> None:
        RecordConstructorArgs.__init__(self, **arguments)
        gym.Wrapper.__init__(self, env)
        self._rng = np.random.default_rng()
        self._depth: int = env._depth + 1 if isinstance(env, _Seeded) else 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = rng.generator(seed, type(self).__name__, self._depth)
        return self.env.reset(seed=seed, options=options)


class ActionPoison(_Seeded):
    """Executes another action than the agent's, with some probability."""

    def __init__(self, env: gym.Env, probability: float, **arguments: Any) -> None:
        if not 0 <= probability <= 1:
            raise ValueError(f"probability={probability} must be between 0 and 1")
        super().__init__(env, probability=probability, **arguments)
        self.probability = probability

    def replacement(self) -> Any:
        raise NotImplementedError

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        return self.env.step(self.replacement() if self._rng.random() < self.probability else action)


class RandomAction(ActionPoison):
    """Replace the action by a uniformly random one."""

    def __init__(self, env: gym.Env, probability: float = 1.0) -> None:
        super().__init__(env, probability)
        self._space = copy.deepcopy(env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed=seed, options=options)
        self._space.seed(int(self._rng.integers(2**31)))
        return result

    def replacement(self) -> Any:
        return self._space.sample()


class ConstantAction(ActionPoison):
    """Replace the action by a fixed one: by default the first, or the zero vector."""

    def __init__(self, env: gym.Env, action: Any = None, probability: float = 1.0) -> None:
        super().__init__(env, probability, action=action)
        space = env.action_space
        self.constant = zero_action(space) if action is None else np.asarray(action, space.dtype)[()]
        if not space.contains(self.constant):
            raise ValueError(f"action={action!r} is not in the env's action space, {space}")

    def replacement(self) -> Any:
        return self.constant


class RewardChange(_Seeded):
    """Changes the rewards."""

    def change(self, rewards: Any, generator: np.random.Generator) -> Any:
        """The changed reward; or the changed (time, episodes) array, which is how the compiled engine asks."""
        raise NotImplementedError

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, float(self.change(float(reward), self._rng)), terminated, truncated, info


class FlipReward(RewardChange):
    """Negate the reward."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)

    def change(self, rewards: Any, generator: np.random.Generator) -> Any:
        return -rewards


class RewardNoise(RewardChange):
    """Add Gaussian noise to the reward. The default is the heterogeneous setting of Fang et al. (2025)."""

    def __init__(self, env: gym.Env, variance: float = 0.1) -> None:
        if not 0 <= variance < math.inf:
            raise ValueError(f"variance={variance} must be finite and at least 0")
        super().__init__(env, variance=variance)
        self.variance = variance

    def change(self, rewards: Any, generator: np.random.Generator) -> Any:
        return rewards + math.sqrt(self.variance) * generator.standard_normal(np.shape(rewards), np.float32)


class ShuffleReward(RewardChange):
    """Pay a reward drawn from those of the episode so far: a shuffle, as far as one is possible step by step."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._seen: list[float] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._seen = []
        return super().reset(seed=seed, options=options)

    def change(self, rewards: Any, generator: np.random.Generator) -> Any:
        if np.ndim(rewards):
            times = generator.integers(np.arange(1, len(rewards) + 1)[:, None], size=rewards.shape)
            return np.take_along_axis(rewards, times, axis=0)
        self._seen.append(rewards)
        return self._seen[generator.integers(len(self._seen))]


class SensorFault(gym.ObservationWrapper):
    """Some features of a Box of floats read observation x scale + offset.

    The observation space stays as it is, since all sites must have the same. A faulty reading may lie outside it.
    """

    def __init__(self, env: gym.Env, index: Indices, *, scale: Readings = 1.0, offset: Readings = 0.0) -> None:
        super().__init__(env)
        space, name = env.observation_space, type(self).__name__
        if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            raise ValueError(f"{name} needs observations that are a Box of floats, not {space}")
        features, size = np.ravel(index), space.low.size
        if features.dtype.kind not in "iu" or not ((features >= 0) & (features < size)).all():
            raise ValueError(f"{name}'s index={index!r} must be a number from 0 to {size - 1}, or a list of such")
        self.scales, self.offsets = np.ones(space.shape, space.dtype), np.zeros(space.shape, space.dtype)
        for array, given in ((self.scales, scale), (self.offsets, offset)):
            try:
                array.reshape(-1)[features] = given
                finite = bool(np.isfinite(array).all())
            except ValueError, TypeError:
                finite = False
            if not finite:
                raise ValueError(f"{name} takes one finite number, or one for each index, not {given!r}")

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation * self.scales + self.offsets


class StuckSensor(SensorFault, RecordConstructorArgs):
    """The features at `index` always read `value`."""

    def __init__(self, env: gym.Env, index: Indices, value: Readings = 0.0) -> None:
        RecordConstructorArgs.__init__(self, index=index, value=value)
        super().__init__(env, index, scale=0.0, offset=value)


class OffsetSensor(SensorFault, RecordConstructorArgs):
    """The features at `index` read too high by `offset`."""

    def __init__(self, env: gym.Env, index: Indices, offset: Readings) -> None:
        RecordConstructorArgs.__init__(self, index=index, offset=offset)
        super().__init__(env, index, offset=offset)


class ScaledSensor(SensorFault, RecordConstructorArgs):
    """The features at `index` read `scale` times their value: in another unit, or with -1 wired the wrong way round."""

    def __init__(self, env: gym.Env, index: Indices, scale: Readings) -> None:
        RecordConstructorArgs.__init__(self, index=index, scale=scale)
        super().__init__(env, index, scale=scale)


class Physics(gym.Wrapper, RecordConstructorArgs):
    """Give a site its own physical constants: ``Physics(gym.make("CartPole-v1"), length=0.8)``.

    A keyword sets the numeric attribute of that name on the unwrapped env, and what CartPole derives from it follows.
    MuJoCo envs take ``gravity`` (downward, in m/s^2), ``mass_scale``, ``damping_scale`` and ``friction_scale``.
    """

    def __init__(self, env: gym.Env, **constants: Any) -> None:
        RecordConstructorArgs.__init__(self, **constants)
        gym.Wrapper.__init__(self, env)
        for name, value in constants.items():
            if (
                isinstance(value, bool)
                or np.ndim(value)
                or not isinstance(value, SupportsFloat)
                or not math.isfinite(value)
            ):
                raise ValueError(
                    f"Physics: {name}={value!r} must be one finite number. For sites that differ, give each its own env"
                )
        self.constants = {name: float(value) for name, value in constants.items()}
        self._apply()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Box2D and MuJoCo envs come out of a pickle as they were constructed."""
        self.__dict__.update(state)
        self._apply()

    def _apply(self) -> None:
        base: Any = self.unwrapped
        if hasattr(getattr(base, "model", None), "opt"):
            self._apply_to_mujoco(base.model)
            return
        attributes = dict(inspect.getmembers_static(base))
        numeric = [name for name, value in attributes.items() if isinstance(value, int | float) and name[0] != "_"]
        registry.check_keys(f"constant of {type(base).__name__}", self.constants, numeric)
        vars(base).update(self.constants)
        if isinstance(base, CartPoleEnv):
            base.total_mass, base.polemass_length = base.masspole + base.masscart, base.masspole * base.length

    def _apply_to_mujoco(self, model: Any) -> None:
        import mujoco

        scaled = {
            "mass_scale": [model.body_mass, model.body_inertia],
            "damping_scale": [model.dof_damping],
            "friction_scale": [model.geom_friction],
        }
        registry.check_keys("MuJoCo constant", self.constants, ["gravity", *scaled])
        for name, value in self.constants.items():
            if name == "gravity":
                model.opt.gravity[2] = -value
            for array in scaled.get(name, []):
                array *= value
        if "mass_scale" in self.constants:
            mujoco.mj_setConst(model, mujoco.MjData(model))
