"""Recognising a policy as a plain multilayer perceptron, which the kernels can run."""

from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from sb3_frl.errors import NotCompilableError
from sb3_frl.kernels import mlp as kernels
from sb3_frl.kernels.buffers import scratch
from sb3_frl.kernels.simd import LANES
from sb3_frl.policies.actors import MlpPolicy
from sb3_frl.policies.normalization import NormalizingExtractor
from sb3_frl.policies.vectors import Flat

_ACTIVATIONS = {nn.ReLU: kernels.RELU, nn.Tanh: kernels.TANH}


@dataclass(frozen=True)
class Mlp:
    """The layout of a network whose parameters are one flat vector: any log deviations, then the layers."""

    #: As `sb3_frl.kernels.mlp` defines it.
    shape: np.ndarray
    n_units: int
    n_outputs: int
    n_parameters: int

    @property
    def one_hot(self) -> bool:
        """Whether the observation is Discrete. Its value is then the only input."""
        return bool(self.shape[kernels.ONE_HOT])

    def outputs(self, parameters: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Logits or mean actions for float32 (samples, inputs). A row's result does not depend on the other rows."""
        if self.one_hot and not ((inputs >= 0) & (inputs < self.shape[kernels.SIZES])).all():
            raise ValueError(f"An observation is not in Discrete({self.shape[kernels.SIZES]})")
        result = np.empty((len(inputs), self.n_outputs), np.float32)
        kernels.evaluate(parameters, self.shape, inputs, result, scratch("units", self.n_units * LANES))
        return result


def _actor(policy: BasePolicy) -> tuple[nn.Module, list[nn.Module]] | None:
    """The features extractor and the layers behind the deterministic action, for the policy classes that we know."""
    if type(policy) in (MlpPolicy, ActorCriticPolicy):
        assert isinstance(policy, ActorCriticPolicy)
        head = list(policy.action_net) if isinstance(policy.action_net, nn.Sequential) else [policy.action_net]
        return None if policy.use_sde else (policy.pi_features_extractor, [*policy.mlp_extractor.policy_net, *head])
    if type(policy) is DQNPolicy:
        return policy.q_net.features_extractor, list(policy.q_net.q_net)
    if type(policy) is SACPolicy:
        return policy.actor.features_extractor, [*policy.actor.latent_pi, policy.actor.mu, nn.Tanh()]
    if type(policy) is TD3Policy:
        return policy.actor.features_extractor, list(policy.actor.mu)
    return None


def as_mlp(policy: BasePolicy) -> tuple[Mlp, Flat]:
    """The policy's layout and its tensors. Any scaling of its observations is left to the caller."""
    actor = _actor(policy)
    if actor is None:
        raise NotCompilableError(f"the policy is a {type(policy).__name__}, not a plain MlpPolicy")
    extractor, layers = actor
    extractor = extractor.extractor if type(extractor) is NormalizingExtractor else extractor
    space = policy.observation_space
    one_hot, vector = isinstance(space, spaces.Discrete), isinstance(space, spaces.Box) and len(space.shape) <= 2
    if type(extractor) is not FlattenExtractor or not (one_hot or vector):
        raise NotCompilableError(
            f"the policy reads its observations with {type(extractor).__name__} from a {type(space).__name__}"
        )
    if any(module._forward_hooks or module._forward_pre_hooks for module in policy.modules()):
        raise NotCompilableError("the policy has hooks")
    linears, kinds = layers[::2], [type(layer) for layer in layers[1::2]]
    hidden, last = set(kinds[: len(linears) - 1]), kinds[len(linears) - 1 :]
    if any(type(layer) is not nn.Linear or layer.bias is None for layer in linears):
        raise NotCompilableError("the network has layers other than Linear")
    if len(hidden) > 1 or not {*hidden, *last} <= _ACTIVATIONS.keys():
        raise NotCompilableError("the activation is neither ReLU nor Tanh")
    log_std = [policy.log_std] if isinstance(getattr(policy, "log_std", None), th.Tensor) else []
    flat = Flat([*log_std, *(tensor for layer in linears for tensor in (layer.weight, layer.bias))])  # type: ignore[list-item]
    if any(not tensor.is_cpu or tensor.dtype != th.float32 for tensor in flat.tensors):
        raise NotCompilableError("the policy is not float32 on the CPU")
    sizes = [spaces.flatdim(space), *(len(bias) for bias in flat.tensors[len(log_std) + 1 :: 2])]
    activations = [_ACTIVATIONS[next(iter(kind))] if kind else kernels.IDENTITY for kind in (hidden, last)]
    offset = sizes[-1] if log_std else 0
    return Mlp(np.array([*activations, offset, one_hot, *sizes], np.int64), sum(sizes), sizes[-1], flat.size), flat
