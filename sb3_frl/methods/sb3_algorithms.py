"""The algorithms that a site can run, and what their arguments mean there."""

import importlib
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_frl import extras
from sb3_frl.registry import canonical, unknown
from sb3_frl.storage.arguments import parameters

#: Each name, and the package that has the class.
ALGORITHMS = dict.fromkeys(("PPO", "A2C", "SAC", "TD3", "DDPG", "DQN"), "stable_baselines3")
ALGORITHMS |= dict.fromkeys(("TQC", "CrossQ", "TRPO", "QRDQN", "RecurrentPPO", "MaskablePPO"), "sb3_contrib")
_SPELLINGS = {name.lower(): name for name in ALGORITHMS} | {"ppolstm": "RecurrentPPO"}
#: The arguments that the federation sets, and those that may also be given to `Federated` directly.
RESERVED = {"self", "policy", "env", "seed", "device", "verbose", "tensorboard_log", "_init_setup_model"}
DIRECT = ("learning_rate", "gamma", "policy_kwargs")
#: The arguments that count the steps of all sites.
SHARED_COUNTS = ("learning_starts", "target_update_interval")
_NOISES = {"normal": NormalActionNoise, "ornstein_uhlenbeck": OrnsteinUhlenbeckActionNoise}


def stock_name(text: str) -> str | None:
    """``QRDQN`` for ``qr-dqn``, and so on."""
    return _SPELLINGS.get(canonical(text).replace("_", ""))


def find_algorithm(choice: object) -> type[BaseAlgorithm]:
    found = choice
    if isinstance(choice, str) and (name := stock_name(choice)):
        found = getattr(extras.require(ALGORITHMS[name], name, "contrib"), name)
    if isinstance(found, type) and issubclass(found, OnPolicyAlgorithm | OffPolicyAlgorithm):
        return found
    if (name := str(getattr(choice, "__name__", choice))).upper() == "ARS" or isinstance(found, type):
        raise ValueError(
            f"{name} cannot run at a site, which needs an on-policy or an off-policy algorithm of SB3's kind: "
            f"choose from {', '.join(ALGORITHMS)}"
        )
    raise unknown("algorithm", choice, ALGORITHMS)


def saved_form(algorithm: type[BaseAlgorithm]) -> str | type[BaseAlgorithm]:
    """A library's own class as its name, which loads without unpickling."""
    name, package = algorithm.__name__, algorithm.__module__.partition(".")[0]
    is_stock = ALGORITHMS.get(name) == package and getattr(importlib.import_module(package), name) is algorithm
    return name if is_stock else algorithm


def algorithm_arguments(algorithm: type[BaseAlgorithm]) -> set[str]:
    """The names that `algorithm_kwargs` may hold. A class that takes any keyword passes it on to its base."""
    names = parameters(algorithm).keys() - RESERVED
    return names | {"noise_type", "noise_std"} if "action_noise" in names else names


def _noise(kind: object, deviation: object, space: gym.Space) -> ActionNoise:
    if canonical(str(kind)) not in _NOISES:
        raise unknown("noise_type", kind, ["normal", "ornstein-uhlenbeck"])
    if isinstance(deviation, bool) or not (isinstance(deviation, int | float) and 0 <= deviation < math.inf):
        raise ValueError(f"noise_type needs a noise_std of 0 or more, such as 0.1, not {deviation!r}")
    if not isinstance(space, gym.spaces.Box):
        raise ValueError(f"noise_type needs continuous actions, not {space}: leave it out")
    return _NOISES[canonical(str(kind))](np.zeros(space.shape), np.full(space.shape, float(deviation)))


def from_zoo_terms(given: Mapping[str, Any], action_space: gym.Space) -> dict[str, Any]:
    """The arguments as the constructor takes them: RL Zoo's files name their noise, and have lists for tuples."""
    arguments = dict(given)
    kind, deviation = arguments.pop("noise_type", None), arguments.pop("noise_std", None)
    if kind is not None and arguments.get("action_noise") is not None:
        raise ValueError("Both noise_type and action_noise are set: make one of them None")
    if kind is not None:
        arguments["action_noise"] = _noise(kind, deviation, action_space)
    elif deviation is not None and "noise_type" not in given:
        raise ValueError("noise_std needs a noise_type: normal or ornstein-uhlenbeck")
    if isinstance(arguments.get("train_freq"), list):
        arguments["train_freq"] = tuple(arguments["train_freq"])
    return arguments


def updates_targets_by_steps(learner: BaseAlgorithm) -> bool:
    """DQN and its kin count env steps in ``target_update_interval``. SAC and its kin count gradient steps."""
    return hasattr(learner, "target_update_interval") and hasattr(learner, "exploration_rate")


def site_counts(learner: Any, n_sites: float, participation: float, local_steps: int) -> dict[str, int]:
    """One site's part of the `SHARED_COUNTS` of a learner that was built with those of the whole federation.

    A site needs a minibatch of its own before it learns, or with HER a whole episode, whose length only the user knows.
    It hears of the others' steps once a round, so those cannot make its targets change more often than that.
    """
    counts = {}
    if isinstance(learner, OffPolicyAlgorithm) and not isinstance(learner.replay_buffer, HerReplayBuffer):
        starts = learner.learning_starts
        counts["learning_starts"] = max(math.ceil(starts / n_sites), min(starts, learner.batch_size))
    if updates_targets_by_steps(learner):
        interval, working = learner.target_update_interval, max(n_sites * participation, 1)
        counts["target_update_interval"] = max(math.ceil(interval / working), min(interval, local_steps))
    return {name: count for name, count in counts.items() if count != getattr(learner, name)}
