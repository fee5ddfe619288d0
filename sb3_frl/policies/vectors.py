"""A policy's tensors as one flat vector."""

import copy
from collections.abc import Iterable

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy


class Flat:
    """Reads and writes tensors in place, so that they stay the truth between rounds."""

    def __init__(self, tensors: Iterable[th.Tensor]) -> None:
        self.tensors = list(tensors)
        self._ends = np.cumsum([0, *(tensor.numel() for tensor in self.tensors)]).tolist()
        self.size: int = self._ends[-1]

    def read(self) -> np.ndarray:
        if not self.tensors:
            return np.empty(0, np.float32)
        return np.concatenate([tensor.numpy(force=True) for tensor in self.tensors], axis=None, dtype=np.float32)

    def write(self, vector: np.ndarray) -> None:
        for tensor, start, stop in zip(self.tensors, self._ends, self._ends[1:], strict=False):
            values = vector[start:stop].reshape(tensor.shape)
            if tensor.is_cpu:
                tensor.detach().numpy()[...] = values
            else:
                tensor.detach().copy_(th.tensor(values))


def split(policy: ActorCriticPolicy) -> tuple[Flat, Flat]:
    """The parameters that actions depend on and that learn; and the frozen parameters and the buffers."""
    policy.set_training_mode(False)
    space = copy.deepcopy(policy.observation_space)
    space.seed(0)
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    with th.enable_grad():
        distribution = policy.get_distribution(policy.obs_to_tensor(space.sample())[0])
        log_prob = distribution.log_prob(distribution.mode().detach()).sum()
        gradients = th.autograd.grad(log_prob, trainable, allow_unused=True)
    frozen = [parameter for parameter in policy.parameters() if not parameter.requires_grad]
    learning = [parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None]
    return Flat(learning), Flat([*frozen, *policy.buffers()])
