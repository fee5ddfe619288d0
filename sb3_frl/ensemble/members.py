"""Asking one member for its deterministic actions."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_frl.errors import NotCompilableError
from sb3_frl.policies.isolation import complains_of_nan
from sb3_frl.policies.masks import takes_masks
from sb3_frl.policies.mlp import as_mlp
from sb3_frl.policies.normalization import PolicyScaling, scaled
from sb3_frl.policies.spaces import batch_size


class Memory:
    """The hidden state of each member, which is None unless it is recurrent, and where episodes start."""

    def __init__(self, state: Sequence[Any] | None, episode_start: np.ndarray | None) -> None:
        self.states, self.episode_start = dict(enumerate(state or ())), episode_start

    def state(self) -> tuple[Any, ...] | None:
        """What ``predict`` returns, and takes back at the next step."""
        kept = [member for member, state in self.states.items() if state is not None]
        return tuple(map(self.states.get, range(max(kept) + 1))) if kept else None


class Voter:
    """Plain MLPs run in the kernels, from the policy's current weights; all others through ``predict``."""

    def __init__(self, policy: BasePolicy) -> None:
        self._policy, self._space = policy, policy.action_space
        self._scaling, self.mlp = PolicyScaling(policy), None
        self.takes_masks = takes_masks(policy)
        if isinstance(self._space, spaces.Box | spaces.Discrete) and isinstance(policy.observation_space, spaces.Box):
            with contextlib.suppress(NotCompilableError):
                self.mlp = as_mlp(policy)

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        """For an MLP: (N, outputs) logits, Q-values or unclipped actions."""
        assert self.mlp is not None
        if len(scaling := self._scaling.read()[0]):
            inputs = scaled(inputs, scaling)
        outputs = self.mlp[0].outputs(self.mlp[1].read(), inputs)
        return (
            self._policy.unscale_action(outputs.reshape(-1, *self._space.shape or ())).reshape(outputs.shape)
            if self._policy.squash_output
            else outputs
        )

    def actions(self, observations: Any, memory: Memory, member: int, masks: np.ndarray | None) -> np.ndarray:
        """(N, C) actions as ``predict`` returns them, and NaN where the member has no finite output."""
        n_states = batch_size(observations)
        nothing = np.full((n_states, int(np.prod(self._space.shape or ()))), np.nan)
        if not hasattr(self._policy, "members") and not all(th.isfinite(p).all() for p in self._policy.parameters()):
            return nothing
        masked: dict[str, Any] = {"action_masks": masks} if self.takes_masks and masks is not None else {}
        try:
            actions, memory.states[member] = self._policy.predict(
                observations, memory.states.get(member), memory.episode_start, deterministic=True, **masked
            )
            return actions.reshape(nothing.shape)
        except ValueError as error:
            if not complains_of_nan(error):
                raise
        # The states on which it does not overflow still get its vote.
        if n_states > 1 and memory.states.get(member) is None:
            for state in range(n_states):
                one = slice(state, state + 1)
                single = (
                    {k: v[one] for k, v in observations.items()}
                    if isinstance(observations, dict)
                    else observations[one]
                )
                nothing[state] = self.actions(single, Memory(None, None), member, None if masks is None else masks[one])
        return nothing
