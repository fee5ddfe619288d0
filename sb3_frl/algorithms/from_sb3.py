"""A trained SB3 model as the start of a federation."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import check_for_correct_spaces

from sb3_frl import registry
from sb3_frl.algorithms import sb3_files, sb3_settings
from sb3_frl.algorithms.environment import fixed_statistics
from sb3_frl.algorithms.statistics import as_scaling
from sb3_frl.policies import MlpPolicy
from sb3_frl.policies.normalization import with_fixed_scaling
from sb3_frl.policies.stock import meaning_of_weights, require_meaning
from sb3_frl.sources import normalizers
from sb3_frl.sources.base import EnvLike, SpacesOnly
from sb3_frl.storage import archive

if TYPE_CHECKING:
    from sb3_frl.algorithms.base import FederatedAlgorithm


def _without_critic(weights: Mapping[str, th.Tensor]) -> dict[str, th.Tensor]:
    """In FedPG's policies, the critic's extractor is another name for the actor's."""
    return {
        name: weights[name.replace("vf_features_extractor.", "pi_features_extractor.", 1)]
        for name in weights
        if not name.startswith(("value_net.", "mlp_extractor.value_net."))
    }


def _copy_weights(source: BaseAlgorithm, model: FederatedAlgorithm, scaling: np.ndarray | None, wraps: bool) -> None:
    """:param wraps: Whether the model's extractors have a normalising one around them that the source's lack."""
    weights = with_fixed_scaling(source.policy, scaling) if wraps else source.policy.state_dict()
    for learner in model.learners:
        policy = learner.policy
        require_meaning(policy, meaning_of_weights(source.policy))
        try:
            policy.load_state_dict(_without_critic(weights) if isinstance(policy, MlpPolicy) else weights)
        except RuntimeError:
            raise ValueError("The model's networks do not fit: from_sb3 cannot change their layers") from None
        for name, tensor in learner.other_tensors.items():
            if (trained := getattr(source, name, None)) is not None:
                tensor.detach().copy_(trained.detach())


def start_from[Model: FederatedAlgorithm](
    cls: type[Model],
    given: BaseAlgorithm | archive.File,
    env: EnvLike,
    vec_normalize: sb3_files.Normalizer,
    changes: dict[str, Any],
) -> Model:
    if hasattr(given, "server"):
        raise ValueError(f"This is a {type(given).__name__} already: pass its to_sb3(), or save and load it")
    federates = "algorithm" in registry.keywords(cls.settings_class)
    source = given if isinstance(given, BaseAlgorithm) else sb3_files.load_any(given, changes.get("algorithm"))
    normalizer = sb3_files.find_normalizer(source, vec_normalize, env)
    statistics, of_env = sb3_files.statistics_in(normalizer), fixed_statistics(env)
    if of_env and not (statistics and statistics.is_close_to(of_env)):
        raise ValueError("The env's VecNormalize has other statistics than the model was trained with: leave it out")
    scaling = as_scaling(statistics, source.observation_space) if statistics and not of_env else None

    policy, options, unwrapped = sb3_settings.policy_arguments(source, unwrap=scaling is None)
    if federates:
        arguments = sb3_settings.for_federated(source, policy, options, sb3_settings.group_size(env, changes))
    else:
        arguments = sb3_settings.for_fedpg(source, policy, options)
    needed = unwrapped or scaling is not None
    arguments["normalize_observations"] = needed or bool(normalizers.observation_normalizer(env) and not of_env)
    arguments = cls.changed_settings(arguments, changes)
    if needed and not arguments["normalize_observations"]:
        raise ValueError("The policy needs the model's observation statistics: leave out normalize_observations")
    model = cls(arguments.pop("policy"), env, **arguments)
    check_for_correct_spaces(
        SpacesOnly(model.observation_space, model.action_space), source.observation_space, source.action_space
    )
    _copy_weights(source, model, scaling, model.normalizes and not unwrapped)
    if not federates and source.num_timesteps and "learning_rate" not in changes:
        guarded = model.server.step.falls_back
        model.learning_rate = sb3_settings.GUARDED_TUNING_RATE if guarded else sb3_settings.TUNING_RATE
    if federates and normalizer is not None and normalizer.norm_reward:
        returns = normalizer.ret_rms
        rewards = {name: float(getattr(normalizer, name)) for name in ("gamma", "clip_reward", "epsilon")}
        model.reward_scaling = rewards | {"variance": float(returns.var), "count": float(returns.count)}
        model.set_env(env)
    return model
