"""Action masks in sb3-contrib's layout: for each component of the action in turn, a boolean for each of its values."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike

#: Leaves a forbidden action no probability, and log-probabilities and their gradients finite.
_FORBIDDEN = -1e30
#: A logit that is at least this far below the largest is that of a forbidden action.
MASKED_GAP = -_FORBIDDEN / 2


def value_counts(space: spaces.Space) -> np.ndarray:
    """(C,) int64: the number of values of each component of a discrete action."""
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2, np.int64).ravel()
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
    raise ValueError(f"Action masks need discrete actions, not {space}: leave them out")


@functools.cache
def _has_parameter(predict: Callable[..., Any]) -> bool:
    return "action_masks" in inspect.signature(predict).parameters


def takes_masks(player: Any) -> bool:
    """Whether the ``predict`` of a model or a policy chooses among the actions that ``action_masks`` allow."""
    if isinstance(getattr(player, "action_space", None), spaces.Box):
        return False
    if hasattr(player, "takes_masks"):
        return player.takes_masks
    return hasattr(type(player), "predict") and _has_parameter(type(player).predict)


def needs_masks(policy: Any) -> bool:
    """Whether it was trained with masks, or a member of it was."""
    if hasattr(policy, "members"):
        return any(map(needs_masks, policy.members))
    return takes_masks(policy) and getattr(policy, "masked", True)


def mask_method(env: gym.Env) -> Callable[[], ArrayLike] | None:
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


def checked(masks: ArrayLike, space: spaces.Space, n_states: int) -> np.ndarray:
    """(N, values) booleans. As in sb3-contrib, a component with no allowed value is left free."""
    counts, array = value_counts(space), np.asarray(masks)
    if array.dtype.kind not in "biuf" or array.size != n_states * counts.sum():
        raise ValueError(
            f"The action masks of {space} are {counts.sum()} booleans for each observation, "
            f"but {n_states} observation(s) have {array.dtype} of shape {array.shape}"
        )
    allowed = array.astype(bool).reshape(n_states, -1)
    return allowed | ~np.logical_or.reduceat(allowed, counts.cumsum() - counts, axis=1).repeat(counts, axis=1)


def random_action(space: spaces.Space, masks: ArrayLike | None) -> Any:
    """A draw from the space's own generator, among the actions that one state's masks allow."""
    if masks is None or isinstance(space, spaces.Box):
        return space.sample()
    parts = np.split(checked(masks, space, 1)[0], value_counts(space).cumsum()[:-1])
    indices = np.array([space.np_random.choice(np.flatnonzero(part)) for part in parts], space.dtype)
    return indices.reshape(space.shape or ()) + np.asarray(getattr(space, "start", 0), space.dtype)


def allows(masks: np.ndarray, indices: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(..., N): whether the (N, values) masks allow the (..., N, C) actions, which count from 0."""
    columns = indices.clip(0, counts - 1) + counts.cumsum() - counts
    return masks[np.arange(len(masks))[:, None], columns].all(axis=-1)


def restricted(logits: th.Tensor, masks: th.Tensor, space: spaces.Space) -> th.Tensor:
    """The logits of the distribution over the allowed actions. MultiBinary actions have one for each component."""
    if not isinstance(space, spaces.MultiBinary):
        return th.where(masks, logits.clamp(min=_FORBIDDEN / 2), _FORBIDDEN)
    off, on = masks[:, 0::2], masks[:, 1::2]
    return th.where(off ^ on, th.where(on, -_FORBIDDEN, _FORBIDDEN), logits)
