"""A ``VecNormalize`` around the user's envs. It is never stepped: one site's data would move all sites' statistics.

One without statistics hands its job to the policy. One that has some is a fixed part of each site's env.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize


class _Unclipped(np.ndarray):
    """Arithmetic with it gives arrays of its own class, which ``np.clip`` then leaves as they are."""

    def clip(self, *_: Any, **__: Any) -> np.ndarray:  # type: ignore[override]
        return self.view(np.ndarray)


class Identity(RunningMeanStd):
    """Statistics that leave observations as they are, also in a ``VecNormalize`` that they are copied or saved to."""

    def __init__(self, shape: tuple[int, ...], epsilon: float) -> None:
        super().__init__(shape=shape)
        self.mean, self.var = self.mean.view(_Unclipped), self.var - epsilon

    def update_from_moments(self, *_: Any) -> None:
        pass


def observation_normalizer(env: object) -> VecNormalize | None:
    normalizer = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
    return normalizer if normalizer is not None and normalizer.norm_obs else None


def _parts(normalizer: VecNormalize) -> dict[str, RunningMeanStd]:
    """By the key of a Dict observation, or by "" for any other."""
    return normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"": normalizer.obs_rms}


def _replace(normalizer: VecNormalize, new: Callable[[str, RunningMeanStd], RunningMeanStd]) -> None:
    parts = {key: new(key, part) for key, part in _parts(normalizer).items()}
    normalizer.obs_rms = parts if isinstance(normalizer.obs_rms, dict) else parts[""]


def has_statistics(normalizer: VecNormalize) -> bool:
    """Whether it has seen more than one reset, or was given statistics. Other models may depend on those."""
    return any(
        not isinstance(part, Identity)
        and (part.count > normalizer.num_envs + 1 or (part.count < 1 and (part.mean.any() or (part.var != 1).any())))
        for part in _parts(normalizer).values()
    )


def switch_off(normalizer: VecNormalize) -> None:
    _replace(normalizer, lambda _, part: Identity(part.mean.shape, normalizer.epsilon))


@dataclasses.dataclass(frozen=True)
class FixedStatistics:
    """clip((observation - mean) / sqrt(variance + epsilon), -clip, clip), as a frozen ``VecNormalize`` has it."""

    #: By key: the count, the mean and the variance.
    parts: Mapping[str, tuple[float, np.ndarray, np.ndarray]]
    clip: float = 10.0
    epsilon: float = 1e-8

    @classmethod
    def of(cls, normalizer: VecNormalize) -> Self:
        parts = {key: (float(s.count), s.mean.copy(), s.var.copy()) for key, s in _parts(normalizer).items()}
        return cls(parts, float(normalizer.clip_obs), float(normalizer.epsilon))

    def copy_to(self, normalizer: VecNormalize) -> None:
        def new(key: str, _: RunningMeanStd) -> RunningMeanStd:
            part, (count, mean, variance) = RunningMeanStd(), self.parts[key]
            part.count, part.mean, part.var = count, mean.copy(), variance.copy()
            return part

        _replace(normalizer, new)

    def is_close_to(self, other: Self) -> bool:
        """Whether means and deviations agree within a tenth of a deviation, as after a few more episodes."""

        def agree(key: str) -> bool:
            (_, mean, variance), (_, other_mean, other_variance) = self.parts[key], other.parts[key]
            deviation, other_deviation = np.sqrt(variance + self.epsilon), np.sqrt(other_variance + other.epsilon)
            return mean.shape == other_mean.shape and bool(
                (np.abs([mean - other_mean, deviation - other_deviation]) <= deviation / 10).all()
            )

        return self.parts.keys() == other.parts.keys() and all(map(agree, self.parts))

    def _normalized(self, key: str, values: np.ndarray) -> np.ndarray:
        _, mean, variance = self.parts[key]
        return np.clip((values - mean) / np.sqrt(variance + self.epsilon), -self.clip, self.clip).astype(np.float32)

    def __call__(self, observation: Any) -> Any:
        if isinstance(observation, dict):
            return observation | {key: self._normalized(key, observation[key]) for key in self.parts}
        return self._normalized("", observation)

    def check(self, space: Any) -> None:
        if any((space[key] if key else space).shape != part[1].shape for key, part in self.parts.items()):
            raise ValueError("This model needs the VecEnv wrappers that it was trained with: pass an env with them")

    def wrap(self, env: gym.Env) -> gym.Env:
        self.check(env.observation_space)
        return gym.wrappers.TransformObservation(env, self, None)


def statistics_of(model: object) -> FixedStatistics | None:
    """Those of the ``VecNormalize`` whose output a model or an ensemble takes."""
    if hasattr(model, "fixed_statistics") or not isinstance(model, BaseAlgorithm):
        return getattr(model, "fixed_statistics", None)
    normalizer = observation_normalizer(model.get_vec_normalize_env())
    if normalizer is None or all(isinstance(part, Identity) for part in _parts(normalizer).values()):
        return None
    return FixedStatistics.of(normalizer)
