"""The settings that a server sends, and what a site checks before it builds anything from them."""

import copy
import functools
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from pydantic import PositiveInt
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_frl import limits, registry
from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.federated import Federated
from sb3_frl.algorithms.fedpg import FedPG
from sb3_frl.methods.base import RewardScaling
from sb3_frl.methods.local_training import LocalTraining
from sb3_frl.methods.sb3_algorithms import find_algorithm
from sb3_frl.network.protocol import Terms
from sb3_frl.policies.isolation import seeded
from sb3_frl.sources.base import SpacesOnly
from sb3_frl.storage import archive, codec
from sb3_frl.storage.arguments import parameters
from sb3_frl.storage.literals import interpret

#: All that a site is told, and all that it accepts. The rule, the seed and every path stay on the server.
_SHARED = {"policy", "observation_space", "action_space", "policy_kwargs", "normalize_observations", "n_groups", "vote"}
_SHARED |= {"learning_rate", "momentum", "gamma", "batch_size", "horizon", "estimator", "estimator_kwargs", "engine"}
_SHARED |= {"algorithm", "algorithm_kwargs", "local_steps", "envs_per_site"}
#: SB3's arguments that take a schedule.
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_SCHEDULE_POINTS = 1001


@registry.options
class Limits:
    """The most that a site lets a server ask of it."""

    #: Of all networks of the model.
    max_parameters: PositiveInt = 20_000_000
    #: In one round, and in one minibatch.
    max_steps: PositiveInt = 1_000_000
    #: For the observations that it holds at a time, such as those of a replay buffer.
    max_buffer_bytes: PositiveInt = 4_000_000_000

    def check(self, name: str, size: float) -> None:
        if not size <= (most := getattr(self, name)):
            raise ValueError(
                f"The server asks for {size:,} where this site's {name} is {most:,}: "
                f"if that is right, raise it with --{name.replace('_', '-')}, or Limits({name}=...)"
            )


def _is_built_in(value: object) -> bool:
    try:
        codec.encode(value)
    except codec.NotBuiltInError:
        return False
    return True


def offer(model: FederatedAlgorithm, rewards: RewardScaling) -> Terms:
    settings = {name: copy.copy(value) for name, value in model.saved_settings().items() if name in _SHARED}
    if isinstance(model.method, LocalTraining) and model.method.site_counts:  # a site is not told of the others
        settings["algorithm_kwargs"] = (settings["algorithm_kwargs"] or {}) | model.method.site_counts
    schedules = {}
    for prefix, holder in (("", settings), ("algorithm_kwargs.", settings.get("algorithm_kwargs") or {})):
        for name in _SCHEDULES:
            if callable(schedule := holder.get(name)) and not _is_built_in(schedule):
                schedules[prefix + name] = [float(schedule(at)) for at in np.linspace(0, 1, _SCHEDULE_POINTS).tolist()]
                holder[name] = schedules[prefix + name][-1]
    encoded = {name: codec.encode(value) for name, value in settings.items() if _is_built_in(value)}
    fields: dict[str, Any] = {"model": model.kind, "settings": encoded, "schedules": schedules, "rewards": rewards}
    fields["custom"] = sorted(settings.keys() - encoded.keys())
    return Terms(digest=hashlib.blake2b(json.dumps(fields).encode(), digest_size=16).hexdigest(), **fields)


def _interpolate(values: Sequence[float], progress_remaining: float) -> float:
    return float(np.interp(progress_remaining, np.linspace(0, 1, len(values)), values))


def with_schedules(arguments: Mapping[str, Any], terms: Terms) -> dict[str, Any]:
    """The arguments with the schedules that came as tables. Without them, each has its first value."""
    result = {name: copy.copy(value) for name, value in arguments.items()}
    for prefix, holder in (("", result), ("algorithm_kwargs.", result.get("algorithm_kwargs") or {})):
        for name in _SCHEDULES:
            if prefix + name in terms.schedules:
                holder[name] = functools.partial(_interpolate, terms.schedules[prefix + name])
    return result


def _observation_bytes(space: gym.Space) -> int:
    if isinstance(space, gym.spaces.Dict):
        return sum(map(_observation_bytes, space.values()))
    return math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize


def _work(terms: Terms, arguments: Mapping[str, Any], time_limit: int | None) -> tuple[float, float]:
    """The most steps of a round or a minibatch, and the most observations that are held at a time."""
    if terms.model == "FedPG":
        length = min(filter(None, (time_limit, arguments["horizon"])), default=limits.ENDLESS_EPISODE)
        steps = int(np.max(arguments["batch_size"])) * length
        return steps, steps
    algorithm = find_algorithm(arguments["algorithm"])
    given = {name: each.default for name, each in parameters(algorithm).items()} | (arguments["algorithm_kwargs"] or {})
    frequency = given.get("train_freq", 1)
    count, unit = (frequency, "step") if isinstance(frequency, int | float) else frequency
    rollout = max(int(given.get("n_steps", 1)), int(count) * (1 if unit == "step" else time_limit or 1))
    steps = max(rollout * int(arguments["envs_per_site"]), arguments["local_steps"] or 0, given.get("batch_size") or 0)
    return steps, max(steps, 2 * int(given["buffer_size"]) if issubclass(algorithm, OffPolicyAlgorithm) else 0)


def read(
    terms: Terms, own: SpacesOnly, time_limit: int | None, most: Limits, custom_objects: Mapping[str, Any]
) -> dict[str, Any]:
    """The model's arguments. Raises ValueError, which says what does not suit this site."""
    if foreign := (terms.settings.keys() - _SHARED) | codec.pickled(terms.settings):
        raise ValueError(f"The server sent {sorted(foreign)}, which a site does not take: do not trust it")
    if lacking := [name for name in terms.custom if name not in custom_objects]:
        raise ValueError(
            f"The server's {lacking[0]} holds code of its own, and code is never sent: get it from the operator, and "
            f"pass custom_objects={{{lacking[0]!r}: ...}} to sb3_frl.network.join"
        )
    decoded = codec.decode_entries(terms.settings, {}, allow_pickle=False) | dict(custom_objects)
    arguments = {name: interpret(name, value) for name, value in decoded.items()}
    for name in ("observation_space", "action_space"):
        if (wanted := arguments.pop(name, None)) != getattr(own, name):
            raise ValueError(
                f"This env's {name.replace('_', ' ')} is {getattr(own, name)}, but the server's is {wanted}. "
                "All sites train one policy: wrap the env so that the spaces are equal"
            )
    steps, held = _work(terms, arguments, time_limit)
    most.check("max_steps", steps)
    most.check("max_buffer_bytes", held * _observation_bytes(own.observation_space))
    return arguments


def build(terms: Terms, arguments: Mapping[str, Any], own: SpacesOnly, most: Limits, device: str) -> FederatedAlgorithm:
    """A model with one agent in each group, and no env."""
    cls, values = {"FedPG": FedPG, "Federated": Federated}[terms.model], dict(arguments)
    refusal = f"The server's networks are far larger than this site's max_parameters of {most.max_parameters:,}"
    with seeded(0), archive.parameters_within(4 * most.max_parameters, refusal):
        model = cls(values.pop("policy"), own, **values, n_agents=values["n_groups"], n_workers=1, device=device)
    most.check("max_parameters", sum(parameter.numel() for parameter in model.policy.parameters()))
    return model


def trained_tensors(model: FederatedAlgorithm) -> dict[str, th.Tensor]:
    """All that a site gets of the finished model. The saved file also has the other sites' records."""
    others = {
        f"{group}/{name}": tensor
        for group, learner in enumerate(model.learners)
        for name, tensor in learner.other_tensors.items()
    }
    return model.policy.state_dict() | others
