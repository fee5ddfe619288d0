"""The settings with which a federation goes on from an SB3 model."""

import copy
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import policies as sb3_policies
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFreq

from sb3_frl.methods.sb3_algorithms import DIRECT, algorithm_arguments
from sb3_frl.policies.embedding import is_embedded
from sb3_frl.policies.masks import takes_masks
from sb3_frl.policies.portable import NormalizingExtractor, TanhPolicy
from sb3_frl.policies.stock import is_stock
from sb3_frl.settings import DEFAULT_AGENTS
from sb3_frl.sources import count_sites
from sb3_frl.sources.base import EnvLike
from sb3_frl.storage import codec
from sb3_frl.storage.arguments import parameters

#: FedPG's rates for a trained policy, with a guarded server step and without. Adam's first steps move every weight by
#: about the rate, whatever the gradient.
GUARDED_TUNING_RATE, TUNING_RATE = 1e-3, 3e-4
#: FedPG's returns are not bootstrapped, and do badly with the short sight that suits a critic.
LEAST_GAMMA = 0.99
#: The steps that an off-policy site collects before it learns. Trained critics forget all that a small buffer lacks.
WARM_UP_STEPS = 2000


def _plain(value: Any) -> Any:
    """A hyperparameter as a user would have given it."""
    if isinstance(value, TrainFreq):
        return value.frequency if value.unit.value == "step" else (value.frequency, value.unit.value)
    value = value.base_noise if isinstance(value, VectorizedActionNoise) else value
    try:
        return codec.decode(codec.encode(value))
    except codec.NotBuiltInError:
        return copy.deepcopy(value)


def policy_arguments(source: BaseAlgorithm, unwrap: bool) -> tuple[Any, dict[str, Any], bool]:
    """The policy, its arguments, and whether those leave out the normalisation of a model from ``to_sb3``."""
    options, aliases = _plain(source.policy_kwargs), source.policy_aliases
    if unwrapped := unwrap and is_embedded(options.get("features_extractor_class"), NormalizingExtractor):
        inner = options["features_extractor_kwargs"]
        options |= {f"features_{name}": inner[name] for name in ("extractor_class", "extractor_kwargs")}
    name = next((name for name, cls in aliases.items() if cls is source.policy_class), source.policy_class)
    return name, options, unwrapped


def for_federated(source: BaseAlgorithm, policy: Any, options: dict[str, Any], n_sites: int) -> dict[str, Any]:
    defaults, own = parameters(type(source)), vars(source)
    arguments = {name: _plain(own[name]) for name in sorted(algorithm_arguments(type(source)) & own.keys())}
    if "use_rms_prop" in defaults:  # A2C keeps only its effect
        arguments["use_rms_prop"] = False
    for kind in ("rollout_buffer", "replay_buffer"):  # SB3 fills in its own choice
        cls = arguments.get(f"{kind}_class")
        if cls and is_stock(cls, "add") and cls is not HerReplayBuffer:
            del arguments[f"{kind}_class"]
            if cls is NStepReplayBuffer:
                arguments[f"{kind}_kwargs"] = {
                    k: v for k, v in own[f"{kind}_kwargs"].items() if k not in ("n_steps", "gamma")
                }
    if "learning_starts" in arguments and source.num_timesteps:
        sharing = 1 if arguments.get("replay_buffer_class") is HerReplayBuffer else n_sites
        arguments["learning_starts"] = max(arguments["learning_starts"], WARM_UP_STEPS * sharing)
    if "exploration_initial_eps" in arguments and source.num_timesteps:
        arguments["exploration_initial_eps"] = max(own["exploration_rate"], arguments["exploration_final_eps"])
    direct = {name: arguments.pop(name, None) for name in DIRECT} | {"policy_kwargs": options or None}
    changed = {
        k: v for k, v in arguments.items() if not (_same(v, defaults[k].default) or (v == {} and k.endswith("_kwargs")))
    }
    return {
        "policy": policy,
        "algorithm": type(source),
        "algorithm_kwargs": changed,
        "envs_per_site": source.n_envs,
        **direct,
    }


def group_size(env: EnvLike, changes: Mapping[str, Any]) -> int:
    """The constructor refuses what is no count."""
    n_agents, n_groups = changes.get("n_agents") or count_sites(env) or DEFAULT_AGENTS, changes.get("n_groups") or 1
    return math.ceil(n_agents / n_groups) if all(isinstance(each, Real) for each in (n_agents, n_groups)) else 1


def _same(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def for_fedpg(source: BaseAlgorithm, policy: Any, options: dict[str, Any]) -> dict[str, Any]:
    own = source.policy
    is_actor = isinstance(own, sb3_policies.ActorCriticPolicy) or (takes_masks(own) and isinstance(policy, str))
    if not is_actor or hasattr(own, "lstm_actor") or source.use_sde:
        what = f"{type(source).__name__}{' with use_sde' if is_actor and source.use_sde else ''}"
        raise ValueError(f"FedPG cannot train the policy of {what}: use Federated.from_sb3")
    options = {name: value for name, value in options.items() if not name.startswith("optimizer_")}
    if is_embedded(policy, TanhPolicy):
        policy, options["output_tanh"] = (
            "MultiInputPolicy" if own.observation_space.shape is None else "MlpPolicy",
            True,
        )
    if isinstance(policy, str):  # FedPG's default is another
        options["net_arch"] = _plain(own.net_arch)
    arguments = {"policy": policy, "policy_kwargs": options or None, "gamma": max(vars(source)["gamma"], LEAST_GAMMA)}
    # A trained policy is sure of its actions, and the default estimator would make it less so.
    return arguments | {"estimator": "damped"} if source.num_timesteps else arguments
