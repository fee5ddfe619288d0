"""A model, a policy or an ensemble as a torch module, and as a file for torch.export or ONNX."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_frl import extras
from sb3_frl.ensemble import acting
from sb3_frl.methods.learners import copy_of
from sb3_frl.policies.masks import needs_masks, takes_masks, value_counts
from sb3_frl.sources.normalizers import FixedStatistics, statistics_of
from sb3_frl.storage.files import write_atomically


def _zeros(space: spaces.Space, count: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _zeros(part, count) for key, part in space.items()}
    dtype = np.float32 if np.issubdtype(space.dtype, np.floating) else space.dtype
    return th.from_numpy(np.zeros((count, *(space.shape or ())), dtype))


class PolicyModule(nn.Module):
    """``module(observation[, state][, action_masks])`` gives the actions, and if there is a state, the next one too."""

    def __init__(self, policy: BasePolicy, statistics: FixedStatistics | None, masked: bool) -> None:
        super().__init__()
        self.policy, self._statistics, self._masked = policy, statistics, masked
        #: The values of recurrent state for each observation. All are 0 when an episode starts.
        self.state_size = acting.state_size(policy)

    def example_inputs(self, count: int = 2) -> dict[str, Any]:
        """The arguments for a batch, by name and in order."""
        inputs = {"observation": _zeros(self.policy.observation_space, count)}
        if self.state_size:
            inputs["state"] = th.zeros(count, self.state_size)
        if self._masked:
            inputs["action_masks"] = th.ones(count, int(value_counts(self.policy.action_space).sum()), dtype=th.bool)
        return inputs

    @staticmethod
    def _normalized(observation: PyTorchObs, statistics: FixedStatistics) -> PyTorchObs:
        parts = dict(observation) if isinstance(observation, dict) else {"": observation}
        for key, (_, mean, variance) in statistics.parts.items():
            values = parts[key].double()
            shift, deviation = (
                values.new_tensor(each.tolist()) for each in (mean, np.sqrt(variance + statistics.epsilon))
            )
            parts[key] = ((values - shift) / deviation).float().clamp(-statistics.clip, statistics.clip)
        return parts if isinstance(observation, dict) else parts[""]

    def forward(self, observation: PyTorchObs, *others: th.Tensor) -> th.Tensor | tuple[th.Tensor, th.Tensor]:
        if len(others) != bool(self.state_size) + self._masked:
            raise ValueError(f"This module takes {', '.join(self.example_inputs())}, in that order")
        if self._statistics is not None:
            observation = self._normalized(observation, self._statistics)
        state, masks = others[0] if self.state_size else None, others[-1] if self._masked else None
        actions, state = acting.act(self.policy, observation, state, masks)
        return actions if state is None else (actions, state)


def as_module(model: BaseAlgorithm | BasePolicy, action_masks: bool | None = None) -> PolicyModule:
    """A copy on the CPU that maps a batch of raw observations to the deterministic actions that the env takes.

    :param model: A model of ours or of SB3's, a policy or an ensemble.
    :param action_masks: Whether masks are an input. By default they are if the policy was trained with them.
    """
    policy = model.policy if isinstance(model, BaseAlgorithm) else model
    if not isinstance(policy, BasePolicy):
        raise ValueError(f"Give one model, policy or ensemble, not a {type(model).__name__}")
    if action_masks and not takes_masks(policy):
        raise ValueError("This policy takes no action masks: leave out action_masks")
    if statistics := statistics_of(model):
        statistics.check(policy.observation_space)
    masked = needs_masks(policy) if action_masks is None else action_masks
    return PolicyModule(copy_of(policy)[0].cpu(), statistics, masked).eval().requires_grad_(False)


def _program(module: PolicyModule) -> th.export.ExportedProgram:
    inputs, shapes, batch = module.example_inputs(), th.export.ShapesCollection(), th.export.Dim("batch")
    for tensor in _by_name(inputs).values():
        shapes[tensor] = {0: batch}
    return th.export.export(module, tuple(inputs.values()), dynamic_shapes=shapes, strict=False)


def _by_name(inputs: dict[str, Any]) -> dict[str, th.Tensor]:
    """A Dict observation has a tensor for each key."""
    first = inputs["observation"]
    return first | {k: v for k, v in inputs.items() if k != "observation"} if isinstance(first, dict) else inputs


def _exported(module: PolicyModule) -> bytes:
    file = io.BytesIO()
    th.export.save(_program(module), file)
    return file.getvalue()


def _onnx(module: PolicyModule) -> bytes:
    extras.require("onnxscript", "Exporting to ONNX", "onnx")
    names, outputs = list(_by_name(module.example_inputs())), ["actions", *["next_state"] * bool(module.state_size)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's own, of its own code
        program = th.onnx.export(_program(module), input_names=names, output_names=outputs, dynamo=True, verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()


_FORMATS = {".pt2": _exported, ".onnx": _onnx}


def export(model: BaseAlgorithm | BasePolicy, path: str | os.PathLike, action_masks: bool | None = None) -> None:
    """Write `as_module` to a file that takes batches of any size, and needs neither this package nor SB3.

    :param path: Its suffix is the format: ``.pt2`` for ``torch.export``, or ``.onnx``.
    """
    path = Path(path)
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"{path} must end in .pt2 (torch.export, which replaces TorchScript) or .onnx")
    write_atomically(path, _FORMATS[path.suffix.lower()](as_module(model, action_masks)))
