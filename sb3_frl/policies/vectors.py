"""A policy's tensors as one flat vector."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_frl.policies.isolation import unvalidated
from sb3_frl.policies.normalization import PolicyScaling


class Flat:
    """Reads and writes tensors in place, so that they stay the truth between rounds."""

    def __init__(self, tensors: Iterable[th.Tensor]) -> None:
        self.tensors = list(tensors)
        self._ends = np.cumsum([0, *(tensor.numel() for tensor in self.tensors)]).tolist()
        self.size: int = self._ends[-1]
        self._addresses: list[int] = []
        self._arrays: list[np.ndarray] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_addresses": [], "_arrays": []}

    def views(self) -> list[np.ndarray] | None:
        """NumPy views of tensors on the CPU, made again if someone has given a tensor new storage."""
        addresses = [tensor.data_ptr() for tensor in self.tensors]
        if addresses != self._addresses:
            if not all(tensor.is_cpu for tensor in self.tensors):
                return None
            self._addresses, self._arrays = addresses, [tensor.detach().numpy() for tensor in self.tensors]
        return self._arrays

    def read(self) -> np.ndarray:
        if not self.tensors:
            return np.empty(0, np.float32)
        arrays = self.views() or [tensor.numpy(force=True) for tensor in self.tensors]
        return np.concatenate(arrays, axis=None, dtype=np.float32)

    def write(self, vector: np.ndarray) -> None:
        targets: list[Any] = self.views() or self.tensors
        for target, start, stop in zip(targets, self._ends, self._ends[1:], strict=False):
            values = vector[start:stop].reshape(target.shape)
            if isinstance(target, np.ndarray):
                target[...] = values
            else:
                target.detach().copy_(th.tensor(values))

    def gradient(self, loss: th.Tensor) -> np.ndarray:
        """The gradient of a scalar, flat. It is zero for a tensor that the scalar does not depend on."""
        inputs = [tensor for tensor in self.tensors if tensor.requires_grad]
        parts = iter(th.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True))
        return Flat(next(parts) if tensor.requires_grad else th.zeros_like(tensor) for tensor in self.tensors).read()


def split(policy: ActorCriticPolicy) -> tuple[Flat, Flat]:
    """The parameters that actions depend on and that learn; and the frozen ones and the buffers, bar the scaling."""
    policy.set_training_mode(False)
    space = copy.deepcopy(policy.observation_space)
    space.seed(0)
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    with th.enable_grad(), unvalidated():
        distribution = policy.get_distribution(policy.obs_to_tensor(space.sample())[0])
        log_prob = distribution.log_prob(distribution.mode().detach()).sum()
        gradients = th.autograd.grad(log_prob, trainable, allow_unused=True)
    frozen = [parameter for parameter in policy.parameters() if not parameter.requires_grad]
    learning = [parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None]
    scaling = PolicyScaling(policy)
    return Flat(learning), Flat([*frozen, *(buffer for buffer in policy.buffers() if not scaling.holds(buffer))])
