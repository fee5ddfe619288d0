"""What the sites of `Federated` share: the part of an SB3 learner that is in a broadcast and in an update."""

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import polyak_update

from sb3_frl.federation.messages import Broadcast
from sb3_frl.policies.normalization import PolicyScaling
from sb3_frl.policies.vectors import Flat


class SharedState:
    """Actors, critics, float buffers and SAC's entropy coefficient.

    Target networks are left out: each site's trail the shared networks. So are optimisers and replay buffers, and the
    observation scaling, which only the server sets.
    """

    def __init__(self, learner: BaseAlgorithm) -> None:
        self._policy = policy = learner.policy
        self._scaling = PolicyScaling(policy)
        self._targets = [name for name, _ in policy.named_children() if name.endswith("_target")]
        tensors: dict[int, tuple[str, th.Tensor]] = {}
        for name, tensor in policy.state_dict(keep_vars=True).items():
            in_target = name.partition(".")[0] in self._targets
            if not in_target and tensor.is_floating_point() and not self._scaling.holds(tensor):
                tensors.setdefault(id(tensor), (name, tensor))
        entropy = getattr(learner, "log_ent_coef", None)
        self.outside_policy: dict[str, th.Tensor] = {} if entropy is None else {"log_ent_coef": entropy}
        self.flat = Flat([*(tensor for _, tensor in tensors.values()), *self.outside_policy.values()])
        self._variances = [tensor for name, tensor in tensors.values() if name.endswith(("running_var", "ra_var"))]

    def write(self, vector: np.ndarray) -> None:
        """Attackers can push a variance below zero, so variances are clipped."""
        self.flat.write(vector)
        for variance in self._variances:
            variance.clamp_(min=0)

    def receive(self, broadcast: Broadcast) -> None:
        self.write(broadcast.parameters)
        self._scaling.write(broadcast.scaling)

    def _pairs(self) -> list[tuple[th.nn.Module, th.nn.Module]]:
        return [(getattr(self._policy, n.removesuffix("_target")), getattr(self._policy, n)) for n in self._targets]

    def reset_targets(self) -> None:
        for online, target in self._pairs():
            target.load_state_dict(online.state_dict())

    def update_targets(self, tau: float) -> None:
        """As DQN does it: weights move by the share `tau`, and statistics are copied."""
        for online, target in self._pairs():
            polyak_update(online.parameters(), target.parameters(), tau)
            for source, copy in zip(online.buffers(), target.buffers(), strict=True):
                copy.copy_(source)
