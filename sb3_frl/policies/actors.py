"""FedPG's policies: SB3's actor-critic policies without the critic."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, MlpExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_frl.policies import masks
from sb3_frl.policies.isolation import unvalidated
from sb3_frl.policies.spaces import batch_size, first_value


class _NoCritic(nn.Module):
    def forward(self, features: th.Tensor) -> th.Tensor:
        return features.new_zeros(features.shape[0], 1)


class MlpPolicy(ActorCriticPolicy):
    """Takes the keywords of SB3's ``ActorCriticPolicy``, and three more.

    :param output_tanh: Pass the logits, or the mean action, through tanh.
    :param uniform_init: Draw each tensor uniformly within 1 / sqrt(its last dimension), as Fan's code does.
    :param masked: Whether it was trained with action masks. A model sets this when it gets an env that has some.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        output_tanh: bool = False,
        uniform_init: bool = False,
        masked: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs["share_features_extractor"] = True
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self.output_tanh, self.uniform_init, self.masked = output_tanh, uniform_init, masked
        self._first_action = first_value(action_space)
        self.value_net = _NoCritic()  # type: ignore[assignment]
        if uniform_init:
            for parameter in [*self.mlp_extractor.parameters(), *self.action_net.parameters()]:
                bound = 1 / math.sqrt(parameter.shape[-1])
                nn.init.uniform_(parameter, -bound, bound)
        if output_tanh:
            self.action_net = nn.Sequential(self.action_net, nn.Tanh())

    def initialize_for_unit_inputs(self) -> None:
        """Scale the first layer up until its sums have variance 1, if the features have.

        SB3's initialisation leaves a wide layer on a few features nearly linear, and learning then stalls more often.
        """
        layers = [layer for layer in self.mlp_extractor.policy_net if isinstance(layer, nn.Linear)]
        if layers and self.ortho_init and not self.uniform_init:
            weight = layers[0].weight.detach()
            weight /= weight.square().sum(dim=1).mean().sqrt().clamp(max=1)

    def _build_mlp_extractor(self) -> None:
        widths = self.net_arch.get("pi", []) if isinstance(self.net_arch, dict) else self.net_arch
        self.mlp_extractor = MlpExtractor(self.features_dim, {"pi": widths, "vf": []}, self.activation_fn, self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"output_tanh": self.output_tanh, "uniform_init": self.uniform_init, "masked": self.masked}
        return super()._get_constructor_parameters() | own

    def forward(self, obs: th.Tensor, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """``torch.export`` cannot follow the checks of torch's distributions."""
        with unvalidated() if th.compiler.is_compiling() else contextlib.nullcontext():
            return super().forward(obs, deterministic)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """:param action_masks: The actions to choose among, as sb3-contrib's ``MaskablePPO`` takes them."""
        if action_masks is None:
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        tensor, batched = self.obs_to_tensor(observation)
        allowed = th.as_tensor(masks.checked(action_masks, self.action_space, batch_size(tensor)), device=self.device)
        with th.no_grad():
            actions = self._predict(tensor, deterministic, allowed).numpy(force=True)
        shape = self.action_space.shape or ()
        return actions.reshape((-1, *shape) if batched else shape), state

    def _predict(
        self, observation: PyTorchObs, deterministic: bool = False, action_masks: th.Tensor | None = None
    ) -> th.Tensor:
        # A policy that an attack drove to overflow must still act, or the attack would crash the evaluation.
        features = self.extract_features(observation)
        assert isinstance(features, th.Tensor)
        outputs = th.nan_to_num(self.action_net(self.mlp_extractor.forward_actor(features)))
        if action_masks is not None:
            outputs = masks.restricted(outputs, action_masks, self.action_space)
        if isinstance(self.action_space, spaces.Box):
            return outputs if deterministic else outputs + th.randn_like(outputs) * self.log_std.exp()
        if deterministic and isinstance(self.action_space, spaces.Discrete):
            actions = outputs.argmax(dim=1)
        else:
            actions = self.action_dist.proba_distribution(outputs).get_actions(deterministic)
        if self._first_action is None:
            return actions
        return actions + th.as_tensor(self._first_action, device=actions.device).flatten()


class CnnPolicy(MlpPolicy):
    """For image observations."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("features_extractor_class", NatureCNN)
        super().__init__(*args, **kwargs)


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("features_extractor_class", CombinedExtractor)
        super().__init__(*args, **kwargs)


def note_masks(policies: Iterable[BasePolicy]) -> None:
    """Those that are FedPG's are trained with action masks."""
    for policy in policies:
        if isinstance(policy, MlpPolicy):
            policy.masked = True
