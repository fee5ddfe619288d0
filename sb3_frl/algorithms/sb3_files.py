"""Opening an SB3 model of any algorithm, and finding the ``VecNormalize`` that it was trained under."""

import contextlib
import io
import json
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from gymnasium.vector.utils import batch_space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import json_to_data, open_path
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_frl.algorithms.environment import fixed_statistics
from sb3_frl.methods.sb3_algorithms import ALGORITHMS, find_algorithm
from sb3_frl.policies.isolation import seeded
from sb3_frl.policies.spaces import batch_size
from sb3_frl.sources import normalizers
from sb3_frl.sources.base import EnvLike
from sb3_frl.sources.normalizers import FixedStatistics
from sb3_frl.storage import archive

#: A ``VecNormalize``, its file, None for the model's own, or False for none.
Normalizer = VecNormalize | str | os.PathLike | Literal[False] | None

#: SB3's files do not name their algorithm. It follows from the policy's module, or else from a hyperparameter.
_BY_POLICY = {
    "sb3_contrib.common.recurrent.policies": "RecurrentPPO",
    "sb3_contrib.common.maskable.policies": "MaskablePPO",
}
_BY_ENTRY = {"clip_range": "PPO", "cg_max_steps": "TRPO", "gae_lambda": "A2C", "n_quantiles": "QRDQN"}
_BY_ENTRY |= {"exploration_fraction": "DQN", "top_quantiles_to_drop_per_net": "TQC", "target_noise_clip": "TD3"}
_BY_ENTRY |= {"policy_delay": "CrossQ", "target_entropy": "SAC"}


def _saved_by(data: Mapping[str, Any]) -> str:
    name = next((name for entry, name in _BY_ENTRY.items() if entry in data), None)
    if name is None:
        raise ValueError(f"This file is of none of {', '.join(ALGORITHMS)}: load it yourself, and pass the model")
    if name == "TD3" and (data["policy_delay"], data["target_noise_clip"]) == (1, 0):
        return "DDPG"
    return _BY_POLICY.get(data["policy_class"].get("__module__"), name)


def load_any(path: archive.File, algorithm: object) -> BaseAlgorithm:
    if not isinstance(path, str | os.PathLike | io.BufferedIOBase):
        raise ValueError(f"from_sb3 takes an SB3 model or its file, not a {type(path).__name__}")
    file = open_path(Path(path) if isinstance(path, os.PathLike) else path, "r", suffix="zip")
    with contextlib.nullcontext() if file is path else file:
        content = file.read()
    try:
        data = json.loads(zipfile.ZipFile(io.BytesIO(content)).read("data"))
        if "format_version" in data:
            raise ValueError(f"{path} holds a {data['kind']} already: use {data['kind']}.load")
        cls = find_algorithm(algorithm or _saved_by(data))
    except zipfile.BadZipFile, KeyError, json.JSONDecodeError:
        raise ValueError(f"{path} is truncated or not an SB3 model: copy it again") from None
    # HER's buffer wants an env, and no buffer is needed here.
    unbuffered: dict[str, Any] = {"replay_buffer_class": None, "replay_buffer_kwargs": {}, "buffer_size": 1}
    with seeded(0):
        model = cls.load(io.BytesIO(content), device="cpu", custom_objects=unbuffered)
    vars(model).update(json_to_data(json.dumps({name: data[name] for name in unbuffered.keys() & data.keys()})))
    return model


def _had_a_normalizer(source: BaseAlgorithm) -> bool:
    """Only that makes an on-policy model keep raw observations. An off-policy one shows it only by impossible ones."""
    seen, raw = source._last_obs, source._last_original_obs
    if raw is None or isinstance(source, OnPolicyAlgorithm):
        return raw is not None
    space = batch_space(source.observation_space, batch_size(raw))
    return seen is not None and raw in space and seen not in space


def find_normalizer(source: BaseAlgorithm, given: Normalizer, env: EnvLike) -> VecNormalize | None:
    if isinstance(given, str | os.PathLike):
        with open(given, "rb") as file:
            given = pickle.load(file)
    if not (given is None or given is False or isinstance(given, VecNormalize)):
        raise ValueError(f"vec_normalize must be a VecNormalize, its file, or False, not a {type(given).__name__}")
    if given is not None:
        return given or None
    if (own := source.get_vec_normalize_env()) is not None:
        return own
    if isinstance(env, VecEnv) and fixed_statistics(env):
        return unwrap_vec_normalize(env)
    if _had_a_normalizer(source):
        raise ValueError(
            "This model was trained under a VecNormalize, which is not in its file: pass vec_normalize= with the "
            "file that VecNormalize.save wrote, or vec_normalize=False if the model takes raw observations"
        )
    return None


def statistics_in(normalizer: VecNormalize | None) -> FixedStatistics | None:
    """One that a model of ours has switched off has none."""
    if normalizer is None or not normalizer.norm_obs:
        return None
    parts = normalizer.obs_rms.values() if isinstance(normalizer.obs_rms, dict) else [normalizer.obs_rms]
    return None if all(isinstance(part, normalizers.Identity) for part in parts) else FixedStatistics.of(normalizer)
