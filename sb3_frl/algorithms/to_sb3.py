"""A model's policy as a stock SB3 model, which takes raw observations and loads without this package."""

import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_frl.algorithms.statistics import as_scaling
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.methods.local_training import LocalTraining
from sb3_frl.methods.sb3_algorithms import find_algorithm
from sb3_frl.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_frl.policies.embedding import Embedded
from sb3_frl.policies.isolation import seeded
from sb3_frl.policies.masks import needs_masks
from sb3_frl.policies.normalization import with_fixed_scaling
from sb3_frl.policies.portable import NormalizingExtractor, TanhPolicy
from sb3_frl.policies.spaces import first_value
from sb3_frl.policies.stock import is_stock
from sb3_frl.sources.base import SpacesOnly

if TYPE_CHECKING:
    from sb3_frl.algorithms.base import FederatedAlgorithm

_ALIASES = {MlpPolicy: "MlpPolicy", CnnPolicy: "CnnPolicy", MultiInputPolicy: "MultiInputPolicy"}
#: The options of FedPG's policies that SB3's lack, or that suit only the server's optimiser.
_NOT_PASSED = ("output_tanh", "uniform_init", "masked", "optimizer_class", "optimizer_kwargs")


def _for_fedpg(model: FederatedAlgorithm, policy: Any) -> tuple[type[BaseAlgorithm], Any, dict[str, Any]]:
    """The algorithm, its policy and its arguments. The critic is new."""
    algorithm = find_algorithm("MaskablePPO" if needs_masks(policy) else "PPO")
    options = {name: value for name, value in (model.settings.policy_kwargs or {}).items() if name not in _NOT_PASSED}
    stock: Any = _ALIASES.get(type(policy), type(policy))
    if isinstance(policy, MlpPolicy):
        if type(policy) not in _ALIASES or (policy.output_tanh and policy.masked):
            raise ValueError(f"SB3 has no policy that acts as this {type(policy).__name__} does: use sb3_frl.export")
        stock, options["share_features_extractor"] = Embedded(TanhPolicy) if policy.output_tanh else stock, True
    return algorithm, stock, {"gamma": model.gamma, "policy_kwargs": options}


def _for_federated(method: LocalTraining) -> tuple[type[BaseAlgorithm], Any, dict[str, Any]]:
    recipe, given = method.recipe(), method.settings.algorithm_kwargs or {}
    arguments = {name: value for name, value in recipe.arguments.items() if name not in (*method.site_counts, "device")}
    return (
        recipe.algorithm,
        recipe.policy,
        arguments | {name: given[name] for name in method.site_counts if name in given},
    )


def _extractor(policy: BasePolicy, wrapped: bool) -> dict[str, Any]:
    """The policy's features extractor as arguments. If `wrapped`, it is inside a further normalising one."""
    cls: Any = policy.features_extractor_class
    cls, options = Embedded(cls) if cls is NormalizingExtractor else cls, policy.features_extractor_kwargs
    if wrapped:
        cls, options = Embedded(NormalizingExtractor), {"extractor_class": cls, "extractor_kwargs": options}
    return {"features_extractor_class": cls, "features_extractor_kwargs": options}


def _other_tensors(model: FederatedAlgorithm, policy: BasePolicy) -> Mapping[str, th.Tensor]:
    """A personal policy takes the first group's."""
    return next((each for each in model.learners if each.policy is policy), model.learners[0]).other_tensors


def stock_model(model: FederatedAlgorithm, policy: Any) -> BaseAlgorithm:
    if isinstance(policy, EnsembleVotingPolicy):
        raise ValueError(
            "SB3 has no ensembles: pass one member, as in to_sb3(model.policies[0]), or use sb3_frl.export"
        )
    if type(policy) is not type(model.policies[0]):
        raise ValueError(f"to_sb3 takes one of model.policies or of model.personalize(), not a {type(policy).__name__}")
    if first_value(model.action_space) is not None:
        raise ValueError(
            "SB3's algorithms ignore a discrete space's start, so would act differently: use sb3_frl.export"
        )
    statistics = model.fixed_statistics
    scaling = None if statistics is None else as_scaling(statistics, model.observation_space)
    method = model.method
    algorithm, stock, arguments = (
        _for_federated(method) if isinstance(method, LocalTraining) else _for_fedpg(model, policy)
    )
    arguments = copy.deepcopy(arguments)
    options = arguments.pop("policy_kwargs", None) or {}
    if scaling is not None or model.normalizes or isinstance(stock, Embedded):
        options |= _extractor(policy, scaling is not None)
    if is_stock(type(policy), "__init__"):  # its default depends on the class and on the extractor
        options["net_arch"] = copy.deepcopy(policy.net_arch)
    arguments["policy_kwargs"] = options
    stand_in = functools.partial(SpacesOnly, model.observation_space, model.action_space)
    with seeded(0):
        result = algorithm(
            stock, DummyVecEnv([stand_in] * getattr(model, "envs_per_site", 1)), device=policy.device, **arguments
        )
    weights = policy.state_dict() if scaling is None else with_fixed_scaling(policy, scaling)
    critic = {name: tensor for name, tensor in result.policy.state_dict().items() if "value_net." in name}
    result.policy.load_state_dict(critic | weights)
    for name, tensor in _other_tensors(model, policy).items():
        getattr(result, name).detach().copy_(tensor.detach())
    result.env, result.num_timesteps = None, int(model.num_timesteps)
    return result
