"""A group's parameters on the server. The torch policy is the truth: every step reads it and writes it."""

from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_frl.agents.sharing import SharedState
from sb3_frl.algorithms.adam import FastAdam
from sb3_frl.policies.vectors import split

#: Optimisers square the gradient in float32.
_MAX_VALUE = 1e18


class GradientLearner:
    """Replaces the policy's optimiser by one of the same class on a single flat tensor, which steps much faster."""

    def __init__(self, policy: ActorCriticPolicy, rate: Callable[[float], float]) -> None:
        self.learning, self._constants = split(policy)
        self._policy, self._rate, self._adam = policy, rate, FastAdam()
        self._flat = th.zeros(self.learning.size, requires_grad=True)
        self._flat.grad = th.zeros(self.learning.size)
        self._values, self._gradient = self._flat.detach().numpy(), self._flat.grad.numpy()
        policy.optimizer = policy.optimizer_class([self._flat], lr=rate(1.0), **policy.optimizer_kwargs)  # type: ignore[call-arg]

    def parameters(self) -> np.ndarray:
        return self.learning.read()

    def constants(self) -> np.ndarray:
        return self._constants.read()

    def ascend(self, direction: np.ndarray, progress_remaining: float) -> bool:
        if not np.abs(direction).max() < _MAX_VALUE:
            return False
        optimizer = self._policy.optimizer
        optimizer.param_groups[0]["lr"] = self._rate(progress_remaining)
        self._values[:] = self.learning.read()
        if self._adam.suits(optimizer):
            finite = self._adam.ascend(optimizer, self._values, direction)
        else:
            finite = self._step_in_torch(optimizer, direction)
        if finite:
            self.learning.write(self._values)
        return finite

    def _step_in_torch(self, optimizer: th.optim.Optimizer, direction: np.ndarray) -> bool:
        state = optimizer.state[self._flat]
        before = {name: value.clone() if isinstance(value, th.Tensor) else value for name, value in state.items()}
        np.negative(direction, out=self._gradient)
        optimizer.step()
        if not (finite := bool(np.isfinite(self._values).all())):
            optimizer.state[self._flat] = before
        return finite


class AveragingLearner:
    """Adds the aggregate of the sites' changes."""

    def __init__(self, shared: SharedState, rate: Callable[[float], float]) -> None:
        self.shared, self._rate = shared, rate

    def parameters(self) -> np.ndarray:
        return self.shared.read()

    def constants(self) -> np.ndarray:
        return np.empty(0, np.float32)

    def ascend(self, direction: np.ndarray, progress_remaining: float) -> bool:
        values = self.shared.read() + self._rate(progress_remaining) * direction
        if not np.abs(values).max() < _MAX_VALUE:
            return False
        self.shared.write(values.astype(np.float32))
        self.shared.reset_targets()
        return True
