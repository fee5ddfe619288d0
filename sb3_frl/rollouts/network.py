"""The policy as the general engine uses it: outputs to sample from, and log-probabilities to differentiate."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_frl.errors import NotCompilableError
from sb3_frl.federation.messages import Broadcast
from sb3_frl.kernels.heads import FREE_DEVIATIONS, FREE_GAP
from sb3_frl.policies.masks import MASKED_GAP, restricted
from sb3_frl.policies.mlp import Mlp, as_mlp
from sb3_frl.policies.normalization import Observations, PolicyScaling, scaled
from sb3_frl.policies.vectors import Flat, split
from sb3_frl.rollouts.pools import select

#: Observation values in one backward pass, which bounds the memory that images need.
_CHUNK_VALUES = 1 << 21
_CHUNK_STEPS = 4096


class Tape(NamedTuple):
    """One entry for each step."""

    observations: Observations
    actions: np.ndarray
    #: The actions that were allowed, if the env says.
    masks: np.ndarray | None
    times: np.ndarray
    episodes: np.ndarray


def _logits(law: Any) -> th.Tensor:
    return th.cat([part.logits for part in (law if isinstance(law, list) else [law])], dim=1)


def _saturation(law: Any, space: Any) -> th.Tensor:
    """For each step, as the estimator `Restrained` defines it. An action that is masked out does not count."""
    if isinstance(law, list):
        return th.stack([_saturation(part, space) for part in law]).sum(dim=0)
    if isinstance(law, th.distributions.Normal):
        low, high = (law.loc.new_tensor(bound.ravel()) for bound in (space.low, space.high))
        outside = th.maximum(low - law.loc, law.loc - high) / law.scale.detach()
        return (outside - FREE_DEVIATIONS).relu().square().sum(dim=1) / 2
    is_binary = isinstance(law, th.distributions.Bernoulli)
    gaps = law.logits.abs() if is_binary else law.logits.amax(dim=1, keepdim=True) - law.logits
    allowed = gaps < MASKED_GAP
    squares = (gaps * allowed - FREE_GAP).relu().square().sum(dim=1)
    return squares / (4 if is_binary else 2 * allowed.sum(dim=1))


def trainable_mlp(policy: ActorCriticPolicy, learning: Flat) -> Mlp:
    """The policy's layout. Raises `NotCompilableError` unless the kernels can run it from the broadcast's vector."""
    mlp, flat = as_mlp(policy)
    if list(map(id, flat.tensors)) != list(map(id, learning.tensors)):
        raise NotCompilableError("some of the policy's parameters are frozen")
    return mlp


class Network:
    """Owns a copy of the policy, always in evaluation mode, so that it is a fixed function within a round."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy = policy
        self._learning, self._constants = split(policy)
        self._policy_scaling, self._mlp = PolicyScaling(policy), None
        self._scaling = self._policy_scaling.read()[0]
        with contextlib.suppress(NotCompilableError):
            self._mlp = trainable_mlp(policy, self._learning)
        self._discrete = isinstance(policy.action_space, spaces.Discrete)
        self._gaussian = isinstance(policy.action_space, spaces.Box)
        n_values = spaces.flatdim(policy.observation_space)
        self._chunk = max(1, min(_CHUNK_STEPS, _CHUNK_VALUES // n_values))
        self.load(self._learning.read())

    def example_observation(self) -> Any:
        return self._policy.observation_space.sample()

    @property
    def rows_are_independent(self) -> bool:
        """Whether a row's outputs are the same bits in any batch. Torch does not promise that."""
        return self._mlp is not None

    def receive(self, broadcast: Broadcast) -> None:
        self._constants.write(broadcast.constants)
        self._policy_scaling.write(broadcast.scaling)
        self._scaling = broadcast.scaling
        self.load(broadcast.parameters)

    def load(self, parameters: np.ndarray) -> None:
        self._parameters = parameters
        self._learning.write(parameters)
        self._deviation = np.exp(parameters[: self._mlp.n_outputs]) if self._mlp and self._gaussian else None

    def outputs(self, observations: Observations) -> tuple[np.ndarray, np.ndarray | None]:
        """The logits; or the mean actions and their deviations."""
        if self._mlp is not None:
            assert isinstance(observations, np.ndarray)
            inputs = observations.astype(np.float32, copy=False).reshape(len(observations), -1)
            inputs = scaled(inputs, self._scaling) if len(self._scaling) else inputs
            return self._mlp.outputs(self._parameters, inputs), self._deviation
        with th.no_grad():
            law: Any = self._policy.get_distribution(self._policy.obs_to_tensor(observations)[0]).distribution
        if isinstance(law, th.distributions.Normal):
            return law.loc.numpy(force=True), law.scale.numpy(force=True)
        return _logits(law).numpy(force=True), None

    def _laws(self, tape: Tape, steps: np.ndarray) -> Iterator[tuple[Any, th.Tensor]]:
        """For each chunk of the steps: torch's distribution, or a list of them, and log pi of the actions taken."""
        for start in range(0, len(steps), self._chunk):
            chunk = steps[start : start + self._chunk]
            law = self._policy.get_distribution(self._policy.obs_to_tensor(select(tape.observations, chunk))[0])
            if tape.masks is not None:
                masks = th.as_tensor(tape.masks[chunk], device=self._policy.device)
                law = law.proba_distribution(restricted(_logits(law.distribution), masks, self._policy.action_space))
            taken = th.as_tensor(tape.actions[chunk], device=self._policy.device)
            yield law.distribution, law.log_prob(taken.flatten() if self._discrete else taken)

    def log_probs(self, tape: Tape, steps: np.ndarray) -> np.ndarray:
        with th.no_grad():
            return th.cat([log_probs for _, log_probs in self._laws(tape, steps)]).numpy(force=True)

    def gradient(self, tape: Tape, steps: np.ndarray, weights: np.ndarray, penalty: float) -> np.ndarray:
        """That of the sum over the chosen steps of weight x log pi - penalty x |weight| x saturation."""
        total = th.zeros(self._learning.size, device=self._policy.device)
        chunks = th.as_tensor(weights, device=total.device).split(self._chunk)
        with th.enable_grad():
            for (law, terms), chunk in zip(self._laws(tape, steps), chunks, strict=False):
                if penalty:
                    terms = terms - penalty * chunk.sign() * _saturation(law, self._policy.action_space)
                parts = th.autograd.grad(terms, self._learning.tensors, chunk, materialize_grads=True)
                total += th.cat([part.flatten() for part in parts])
        return total.numpy(force=True)
