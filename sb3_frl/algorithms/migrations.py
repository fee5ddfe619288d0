"""Saved models of earlier formats, brought up to the present one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_frl.federation.placement import deal
from sb3_frl.methods.policy_gradient import POLICIES, has_default_layers
from sb3_frl.settings import DEFAULT_AGENTS
from sb3_frl.storage import codec


def upgrade_settings(data: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    if data["format_version"] > 1:
        return dict(settings)
    changed: dict[str, Any] = {"n_byzantine": None, "placement": "random"} if settings.get("attack") is None else {}
    n_agents = settings.get("n_agents") or DEFAULT_AGENTS
    arguments = settings.get("policy_kwargs") or {}
    if data["kind"] == "FedPG" and has_default_layers(POLICIES.get(settings["policy"], settings["policy"]), arguments):
        changed["policy_kwargs"] = {**arguments, "net_arch": [64, 64]}
    return {**settings, **changed, "n_agents": n_agents, "normalize_observations": False}


def _fixed_statistics(saved: list[list[np.ndarray]], space: spaces.Space, options: Any) -> dict[str, Any] | None:
    """Format 1 has a ``VecNormalize``'s statistics of the returns, and then of the observations, without their keys."""
    options = codec.decode(options) if isinstance(options, dict) else {}
    candidates = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    keys, parts = list(options.get("norm_obs_keys") or candidates), {}
    for count, mean, variance in saved[1:]:
        key = next((key for key in keys if candidates[key].shape == mean.shape), keys[0])
        parts[key] = float(count), mean, variance
        keys.remove(key)
    known = {"clip": options.get("clip_obs", 10.0), "epsilon": options.get("epsilon", 1e-8)}
    return {"parts": parts, **known} if parts else None


def upgrade_state(
    data: Mapping[str, Any], settings: Mapping[str, Any], variables: dict[str, Any], size: int
) -> dict[str, Any]:
    """:param size: That of an update. In format 1, those of Federated ended with any ``VecNormalize`` statistics."""
    if data["format_version"] > 1:
        return variables
    progress, n_agents = data["progress"], settings["n_agents"]
    statistics = _fixed_statistics(variables["statistics"], settings["observation_space"], data["env"].get("normalize"))
    aggregator = settings.get("aggregator")
    n_before = len(aggregator) - 1 if isinstance(aggregator, list | tuple) else 0

    groups = []
    for index, agents in enumerate(deal(n_agents, len(progress["_group_steps"]))):
        steps_done, centre = (
            progress["_group_steps"][index] * n_agents / len(agents),
            variables["rule_states"].get(index),
        )
        budget = {"rounds_done": progress["_scheduled_rounds"], "steps_done": steps_done, **progress["budget"]}
        groups.append(
            {
                "round": progress["round"],
                "budget": budget,
                "rule_states": [] if centre is None else [*({} for _ in range(n_before)), {"centre": centre[:size]}],
                "records": {},
                "trust": {},
                "fallback": {},
                "statistics": {},
                "has_moved": progress["_learning_began"][index],
            }
        )
    messages = variables["momentum"][:, :size] if variables["momentum"].size else np.zeros(0)
    per_group = len(variables["extra"]) == len(groups)
    return {
        "num_timesteps": progress["num_timesteps"],
        "default_timesteps": progress["default_timesteps"],
        "log_folder": progress["_run_folder"],
        "server": {
            "seed": progress["entropy"],
            "round": progress["round"],
            "counts": progress["counts"],
            "adversary": {"seed": progress["_first_entropy"], "state": {}},
            "groups": groups,
        },
        "momentum": {"agents": list(range(len(messages))), "messages": messages},
        "learners": [{"log_ent_coef": variables["extra"][index]} if per_group else {} for index in range(len(groups))],
        "fixed_statistics": statistics,
    }
