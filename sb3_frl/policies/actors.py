"""FedPG's policies: SB3's actor-critic policies without the critic."""

import math
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, MlpExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_frl.policies.spaces import first_value


class _NoCritic(nn.Module):
    def forward(self, features: th.Tensor) -> th.Tensor:
        return features.new_zeros(len(features), 1)


class MlpPolicy(ActorCriticPolicy):
    """Takes the keywords of SB3's ``ActorCriticPolicy``, and two that the papers' networks need.

    :param output_tanh: Pass the logits, or the mean action, through tanh.
    :param uniform_init: Draw each tensor uniformly within 1 / sqrt(its last dimension), as Fan's code does.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        output_tanh: bool = False,
        uniform_init: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs["share_features_extractor"] = True
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self.output_tanh, self.uniform_init = output_tanh, uniform_init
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
        own = {"output_tanh": self.output_tanh, "uniform_init": self.uniform_init}
        return super()._get_constructor_parameters() | own

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        # A policy that an attack drove to overflow must still act, or the attack would crash the evaluation.
        features = self.extract_features(observation)
        assert isinstance(features, th.Tensor)
        outputs = th.nan_to_num(self.action_net(self.mlp_extractor.forward_actor(features)))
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
