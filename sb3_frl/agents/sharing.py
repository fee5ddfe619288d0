"""What the sites of `Federated` share: the part of an SB3 learner that is in a broadcast and in an update."""

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_frl.policies.vectors import Flat


def observation_statistics(normalizer: VecNormalize | None) -> list[RunningMeanStd]:
    if normalizer is None or not normalizer.norm_obs:
        return []
    return list(normalizer.obs_rms.values()) if isinstance(normalizer.obs_rms, dict) else [normalizer.obs_rms]


class SharedState:
    """Actors, critics, float buffers, SAC's entropy coefficient, and observation statistics that are still updated.

    Target networks are left out: each site's trail the shared networks. So are optimisers and replay buffers.
    """

    def __init__(self, learner: BaseAlgorithm, normalizer: VecNormalize | None = None) -> None:
        self._policy = policy = learner.policy
        self._targets = [name for name, _ in policy.named_children() if name.endswith("_target")]
        tensors: dict[int, tuple[str, th.Tensor]] = {}
        for name, tensor in policy.state_dict(keep_vars=True).items():
            if name.partition(".")[0] not in self._targets and tensor.is_floating_point():
                tensors.setdefault(id(tensor), (name, tensor))
        entropy = getattr(learner, "log_ent_coef", None)
        self._flat = Flat([*(tensor for _, tensor in tensors.values()), *([] if entropy is None else [entropy])])
        self._variances = [tensor for name, tensor in tensors.values() if name.endswith("running_var")]
        self._statistics = observation_statistics(normalizer) if normalizer and normalizer.training else []

    def read(self) -> np.ndarray:
        moments = [moment for statistics in self._statistics for moment in (statistics.mean, statistics.var)]
        return np.concatenate([self._flat.read(), *moments], axis=None, dtype=np.float32)

    def write(self, vector: np.ndarray) -> None:
        """Attackers can push a variance below zero, so variances are clipped."""
        self._flat.write(vector)
        for variance in self._variances:
            variance.clamp_(min=0)
        start = self._flat.size
        for statistics in self._statistics:
            stop = start + 2 * statistics.mean.size
            mean, variance = vector[start:stop].astype(np.float64).reshape(2, *statistics.mean.shape)
            statistics.mean, statistics.var, start = mean, np.maximum(variance, 0), stop

    def reset_targets(self) -> None:
        for name in self._targets:
            online = getattr(self._policy, name.removesuffix("_target"))
            getattr(self._policy, name).load_state_dict(online.state_dict())
