"""A group's parameters on the server. The torch policy is the truth: every step reads it and writes it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from sb3_frl.federation.messages import Broadcast
from sb3_frl.methods.adam import FastAdam
from sb3_frl.methods.sharing import SharedState
from sb3_frl.policies.normalization import PolicyScaling
from sb3_frl.policies.vectors import Flat, split

#: Optimisers square the gradient in float32.
_MAX_VALUE = 1e18

#: The server's rate in the round of this broadcast.
Rate = Callable[[Broadcast], float]


class TorchReplica(NamedTuple):
    policy: BasePolicy
    flat: Flat

    @property
    def scaling(self) -> np.ndarray:
        return PolicyScaling(self.policy).read()[0]

    def gradient(self, loss: th.Tensor) -> np.ndarray:
        return self.flat.gradient(loss).astype(np.float64)


def copy_of(policy: BasePolicy, *others: object) -> tuple:
    """Copies of the policy and of what refers to it, without optimisers or the last distributions' tensors."""
    modules = list(policy.modules())
    left_out = [vars(module).get("optimizer") for module in modules]
    for name in ("distribution", "weights_dist"):
        left_out += [getattr(vars(module).get("action_dist"), name, None) for module in modules]
    memo: dict[int, object] = {id(part): None for part in left_out}
    for distribution in filter(None, (vars(module).get("action_dist") for module in modules)):
        tensors = [value for value in vars(distribution).values() if isinstance(value, th.Tensor)]
        memo |= {id(tensor): tensor.detach() for tensor in tensors}
    return copy.deepcopy((policy, *others), memo)


class PolicyLearner(ABC):
    """The server's `Learner`, for a torch policy. `flat` are the tensors that an update changes."""

    def __init__(self, policy: BasePolicy, flat: Flat) -> None:
        self.policy, self.flat, self._scaling = policy, flat, PolicyScaling(policy)

    def parameters(self) -> np.ndarray:
        return self.flat.read()

    def set_parameters(self, parameters: np.ndarray) -> None:
        self.flat.write(parameters)

    def constants(self) -> np.ndarray:
        return np.empty(0, np.float32)

    def scaling(self) -> tuple[np.ndarray, float]:
        return self._scaling.read()

    def set_scaling(self, scaling: np.ndarray, n_rounds: float) -> None:
        self._scaling.write(scaling, n_rounds)

    def receive(self, broadcast: Broadcast) -> None:
        """Become the policy that was broadcast."""
        self.flat.write(broadcast.parameters)
        self._scaling.write(broadcast.scaling)

    @abstractmethod
    def ascend(self, direction: np.ndarray, broadcast: Broadcast, share: float = 1.0) -> bool: ...

    def replica(self, broadcast: Broadcast) -> TorchReplica:
        replica = TorchReplica(*copy_of(self.policy, self.flat))
        replica.flat.write(broadcast.parameters)
        PolicyScaling(replica.policy).write(broadcast.scaling)
        return replica

    @property
    def other_tensors(self) -> Mapping[str, th.Tensor]:
        """What learns but is not in the policy."""
        return {}


class GradientLearner(PolicyLearner):
    """Replaces the policy's optimiser by one of the same class on a single flat tensor, which steps much faster."""

    def __init__(self, policy: ActorCriticPolicy, rate: Rate) -> None:
        learning, self._constants = split(policy)
        super().__init__(policy, learning)
        self._rate, self._adam = rate, FastAdam()
        self._vector = th.zeros(learning.size, requires_grad=True)
        self._vector.grad = th.zeros(learning.size)
        self._values, self._gradient = self._vector.detach().numpy(), self._vector.grad.numpy()
        first = rate(Broadcast(0, 0, (), self._values))
        policy.optimizer = policy.optimizer_class([self._vector], lr=first, **policy.optimizer_kwargs)  # type: ignore[call-arg]

    def constants(self) -> np.ndarray:
        return self._constants.read()

    def receive(self, broadcast: Broadcast) -> None:
        super().receive(broadcast)
        self._constants.write(broadcast.constants)

    def ascend(self, direction: np.ndarray, broadcast: Broadcast, share: float = 1.0) -> bool:
        if not np.abs(direction).max() < _MAX_VALUE:
            return False
        optimizer = self.policy.optimizer
        optimizer.param_groups[0]["lr"] = share * self._rate(broadcast)
        self._values[:] = self.flat.read()
        if self._adam.suits(optimizer):
            finite = self._adam.ascend(optimizer, self._values, direction)
        else:
            finite = self._step_in_torch(optimizer, direction)
        if finite:
            self.flat.write(self._values)
        return finite

    def _step_in_torch(self, optimizer: th.optim.Optimizer, direction: np.ndarray) -> bool:
        state = optimizer.state[self._vector]
        before = {name: value.clone() if isinstance(value, th.Tensor) else value for name, value in state.items()}
        np.negative(direction, out=self._gradient)
        optimizer.step()
        if not (finite := bool(np.isfinite(self._values).all())):
            optimizer.state[self._vector] = before
        return finite


class AveragingLearner(PolicyLearner):
    """Adds the aggregate of the sites' changes to the networks of an SB3 learner, which it never steps."""

    def __init__(self, algorithm: BaseAlgorithm, rate: Rate) -> None:
        self._shared, self._rate = SharedState(algorithm), rate
        super().__init__(algorithm.policy, self._shared.flat)

    def receive(self, broadcast: Broadcast) -> None:
        super().receive(broadcast)
        self._shared.reset_targets()

    def ascend(self, direction: np.ndarray, broadcast: Broadcast, share: float = 1.0) -> bool:
        values = self.flat.read() + share * self._rate(broadcast) * direction
        if not np.abs(values).max() < _MAX_VALUE:
            return False
        self._shared.write(values.astype(np.float32))
        self._shared.reset_targets()
        return True

    @property
    def other_tensors(self) -> Mapping[str, th.Tensor]:
        return self._shared.outside_policy
