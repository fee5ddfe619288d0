"""What an SB3 learner has gathered since it was built, as tensors and numbers: no pickle, and none of its settings."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer

from sb3_frl.storage import trees
from sb3_frl.storage.arguments import parameters


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(item) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, bool | int | float | np.bool_ | np.number)


def _data(owner: object, but: Collection[str] = ()) -> dict[str, Any]:
    """The attributes that hold numbers, and that are no arguments of the constructor."""
    settings = {*parameters(type(owner)), *but}
    return {name: value for name, value in vars(owner).items() if name not in settings and _is_data(value)}


def _set_data(owner: object, saved: Mapping[str, Any]) -> None:
    settable = _data(owner).keys() | {name for name, value in vars(owner).items() if value is None}
    vars(owner).update({name: value for name, value in saved.items() if name in settable})


def _filled(value: Any, buffer: BaseBuffer) -> Any:
    """Without the rows that were never written. One past the last may hold a next observation."""
    if isinstance(value, dict):
        return {key: _filled(item, buffer) for key, item in value.items()}
    has_rows = isinstance(value, np.ndarray) and value.shape[:2] == (buffer.buffer_size, buffer.n_envs)
    return value[: buffer.size() + 1] if has_rows else value


def _fill(own: Any, saved: Any) -> Any:
    if isinstance(own, dict):
        return {key: _fill(item, saved[key]) for key, item in own.items()}
    if not isinstance(own, np.ndarray):
        return saved
    if own.shape[1:] != saved.shape[1:]:
        raise ValueError(f"a buffer has rows of the shape {saved.shape[1:]}, not {own.shape[1:]}")
    own[: len(saved)] = saved
    return own


def _read_buffer(buffer: Any) -> dict[str, Any]:
    infos = buffer.infos[: buffer.size()].tolist() if getattr(buffer, "copy_info_dict", False) else []
    # SB3 puts a Monitor's report and the last observation in a step's info. HER needs the env's own entries.
    infos = [[{key: value for key, value in info.items() if _is_data(value)} for info in row] for row in infos]
    return {"size": buffer.buffer_size, "data": _filled(_data(buffer), buffer), "infos": infos}


def _write_buffer(buffer: Any, saved: Mapping[str, Any]) -> None:
    if saved["size"] != buffer.buffer_size:
        raise ValueError(f"a buffer has {saved['size']:,} rows, not {buffer.buffer_size:,}")
    vars(buffer).update(_fill(_data(buffer), saved["data"]))
    if saved["infos"]:
        buffer.infos[: len(saved["infos"])] = saved["infos"]


def _memory(learner: BaseAlgorithm) -> list[th.Tensor]:
    """RecurrentPPO's hidden and cell states, for the actor and the critic."""
    return [tensor for pair in getattr(learner, "_last_lstm_states", None) or () for tensor in pair]


def read(learner: BaseAlgorithm) -> dict[str, Any]:
    normalizer, buffer = learner.get_vec_normalize_env(), getattr(learner, "replay_buffer", None)
    arrays = {
        "counters": _data(learner, but=["start_time", "n_envs"]),
        "buffer": buffer and _read_buffer(buffer),
        "rewards": normalizer and [_data(normalizer), _data(normalizer.ret_rms)],
    }
    return {"networks": learner.get_parameters(), "memory": _memory(learner), "arrays": trees.to_tensors(arrays)}


def write(learner: Any, state: Mapping[str, Any]) -> None:
    """The learner is new, and has the settings of the one that was read."""
    learner.set_parameters(state["networks"])
    arrays = trees.to_arrays(state["arrays"])
    _set_data(learner, arrays["counters"])
    if (buffer := getattr(learner, "replay_buffer", None)) is not None:
        _write_buffer(buffer, arrays["buffer"])
    if (normalizer := learner.get_vec_normalize_env()) is not None and arrays["rewards"]:
        _set_data(normalizer, arrays["rewards"][0])
        _set_data(normalizer.ret_rms, arrays["rewards"][1])
    if _memory(learner):
        memory = [tensor.to(learner.device) for tensor in state["memory"]]
        learner._last_lstm_states = type(learner._last_lstm_states)(tuple(memory[:2]), tuple(memory[2:]))
