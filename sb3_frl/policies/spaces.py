"""The spaces that SB3's policies can take. SB3 itself fails on most others late, or without naming the cause."""

from typing import Any

import numpy as np
from gymnasium import spaces


def first_value(space: spaces.Space) -> np.ndarray | None:
    """Where a discrete space starts, if it does not count from 0."""
    start = getattr(space, "start", 0)
    return np.asarray(start) if np.any(start) else None


def _is_readable(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return len(space.shape or ()) <= 1 and first_value(space) is None
    return isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape != ()


def check_observations(space: spaces.Space, policy: Any) -> None:
    is_dict = isinstance(space, spaces.Dict)
    if not all(map(_is_readable, space.values() if isinstance(space, spaces.Dict) else [space])):
        fix = "gymnasium.wrappers.FlattenObservation" if space.is_np_flattenable else "a wrapper that gives a Box"
        raise ValueError(f"SB3's policies cannot read observations from {space}: wrap the env in {fix}")
    if is_dict and policy in ("MlpPolicy", "CnnPolicy"):
        raise ValueError(f'Dict observations need "MultiInputPolicy", not {policy!r}')
    if not is_dict and policy == "MultiInputPolicy":
        raise ValueError(f'"MultiInputPolicy" needs Dict observations, not {space}: use "MlpPolicy" or "CnnPolicy"')


def check_actions(space: spaces.Space) -> None:
    if isinstance(space, spaces.Box):
        if not space.is_bounded():
            raise ValueError(f"Box actions need finite bounds, unlike {space}: give the env's action space some")
    elif not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ValueError(f"Actions must be Discrete, MultiDiscrete, MultiBinary or Box, not {space}")
    elif len(space.shape or ()) > 1:
        raise ValueError(f"Discrete actions must form a vector, unlike {space}: flatten them in an ActionWrapper")
