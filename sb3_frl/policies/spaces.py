"""The spaces that SB3's policies can take. SB3 fails on most others late, or without naming the cause."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_frl import limits


def first_value(space: spaces.Space) -> np.ndarray | None:
    """Where a discrete space starts, if it does not count from 0."""
    start = getattr(space, "start", 0)
    return np.asarray(start) if np.any(start) else None


def batch_size(observations: Any) -> int:
    """Of an array or a tensor, or a dict of those."""
    return (next(iter(observations.values())) if isinstance(observations, dict) else observations).shape[0]


def _is_readable(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return len(space.shape or ()) <= 1 and first_value(space) is None
    return isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape != ()


def _can_be_flattened(space: spaces.Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a space class of the env's own, such as MiniGrid's mission
        return False


def check_observations(space: spaces.Space, policy: object) -> None:
    is_dict = isinstance(space, spaces.Dict)
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    if unreadable := [name for name, part in parts.items() if not _is_readable(part)]:
        if _can_be_flattened(space):
            fix = "gymnasium.wrappers.FlattenObservation"
        elif kept := [name for name in parts if name not in unreadable]:
            fix = f"gymnasium.wrappers.FilterObservation(env, {kept}), or in another wrapper that drops {unreadable}"
        else:
            fix = "a wrapper that gives a Box"
        what = ", ".join(f"{name!r}, a {type(parts[name]).__name__}" for name in unreadable) if is_dict else space
        raise ValueError(f"SB3's policies cannot read observations from {what}: wrap the env in {fix}")
    limits.SPACE_VALUES.check(spaces.flatdim(space))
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
    limits.SPACE_VALUES.check(spaces.flatdim(space))
