"""A policy's or an ensemble's deterministic actions in torch alone, as an exporter needs them.

Axes: N states, C action components, S values of recurrent state.
"""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_frl.ensemble import torch_votes
from sb3_frl.policies import MlpPolicy
from sb3_frl.policies.isolation import unvalidated
from sb3_frl.policies.masks import restricted, takes_masks, value_counts
from sb3_frl.policies.stock import is_stock

_ACTING = ("_predict", "get_distribution", "_get_action_dist_from_latent", "extract_features")


class Acted(NamedTuple):
    #: (N, C): as ``predict`` gives them, but that discrete ones count from 0.
    actions: th.Tensor
    #: (N,): where the network's outputs are finite.
    finite: th.Tensor
    #: The parts of the next (N, S) state.
    state: list[th.Tensor]


def _is_ensemble(policy: object) -> bool:
    return hasattr(policy, "members")


def state_size(policy: Any) -> int:
    if _is_ensemble(policy):
        return sum(map(state_size, policy.members))
    lstm = getattr(policy, "lstm_actor", None)
    return 2 * lstm.num_layers * lstm.hidden_size if lstm else 0


def _lstm_step(lstm: nn.LSTM, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, list[th.Tensor]]:
    """The state is each layer's hidden values and cells. Exporters fix the batch size of ``nn.LSTM`` itself."""
    before, after = state.split(lstm.hidden_size, dim=1), []
    weights: Any = lstm.all_weights
    for (from_inputs, from_hidden, *biases), hidden, cell in zip(weights, before[::2], before[1::2], strict=True):
        into, forget, new, out = (inputs @ from_inputs.T + hidden @ from_hidden.T + sum(biases)).chunk(4, dim=1)
        cell = forget.sigmoid() * cell + into.sigmoid() * new.tanh()
        inputs = out.sigmoid() * cell.tanh()
        after += [inputs, cell]
    return inputs, after


def _outputs(policy: Any, observation: PyTorchObs, state: th.Tensor | None) -> tuple[th.Tensor, list[th.Tensor]] | None:
    """Logits, Q-values or mean actions, and the next state, if we know how the policy comes by its actions."""
    if not is_stock(policy, *_ACTING):
        return None
    if hasattr(policy, "mlp_extractor"):
        features, after = (
            BaseModel.extract_features(policy, observation, policy.pi_features_extractor),
            list[th.Tensor](),
        )
        if state is not None:
            features, after = _lstm_step(policy.lstm_actor, features, state)
        outputs = policy.action_net(policy.mlp_extractor.forward_actor(features))
        return outputs.tanh() if policy.squash_output else outputs, after
    if hasattr(policy, "q_net"):
        return policy.q_net(observation), []
    if hasattr(policy, "quantile_net"):
        return policy.quantile_net(observation).mean(dim=1), []
    if hasattr(getattr(policy, "actor", None), "get_action_dist_params") and is_stock(policy.actor, "forward"):
        return policy.actor.get_action_dist_params(observation)[0].tanh(), []
    return None


def _constant(values: Any, like: th.Tensor) -> th.Tensor:
    return like.new_tensor(np.ravel(values).tolist())


def _within_bounds(actions: th.Tensor, space: spaces.Box, squashed: bool = False) -> th.Tensor:
    low, high = _constant(space.low, actions), _constant(space.high, actions)
    return low + 0.5 * (actions + 1) * (high - low) if squashed else th.minimum(th.maximum(actions, low), high)


def _start(policy: Any, like: th.Tensor) -> th.Tensor:
    """SB3's own policies count from 0 whatever the space's start is; ours add it."""
    adds = isinstance(policy, MlpPolicy) or _is_ensemble(policy)
    return _constant(getattr(policy.action_space, "start", 0) if adds else 0, like)


def _single(policy: Any, observation: PyTorchObs, state: th.Tensor | None, masks: th.Tensor | None) -> Acted:
    space, masks = policy.action_space, masks if takes_masks(policy) else None
    policy.set_training_mode(False)
    known = _outputs(policy, observation, state)
    if not is_stock(policy, "predict") or (known is None and state is not None):
        raise ValueError(f"{type(policy).__name__} acts through code of its own, which cannot be exported")
    if known is None:
        with unvalidated():
            outputs = policy._predict(
                observation, deterministic=True, **{} if masks is None else {"action_masks": masks}
            )
        known = outputs.unsqueeze(-1).flatten(1), []
        if not isinstance(space, spaces.Box):
            return Acted(known[0].long() - _start(policy, known[0].long()), known[0].isfinite().all(dim=1), [])
    outputs, finite = known[0].nan_to_num(), known[0].isfinite().all(dim=1)
    if isinstance(space, spaces.Box):
        return Acted(_within_bounds(outputs, space, policy.squash_output), finite, known[1])
    logits = outputs if masks is None else restricted(outputs, masks, space)
    if isinstance(space, spaces.MultiBinary):
        return Acted((logits > 0).long(), finite, known[1])
    parts = logits.split(value_counts(space).tolist(), dim=1)
    return Acted(th.stack([part.argmax(dim=1) for part in parts], dim=1), finite, known[1])


def _vote(ensemble: Any, observation: PyTorchObs, state: th.Tensor | None, masks: th.Tensor | None) -> Acted:
    ballots, first, space = [], 0, ensemble.action_space
    for member in ensemble.members:
        size = state_size(member)
        ballots.append(_act(member, observation, state[:, first : first + size] if size else None, masks))  # type: ignore[index]
        first += size
    actions, voting = th.stack([each.actions for each in ballots]), th.stack([each.finite for each in ballots])
    if isinstance(space, spaces.Box):
        centre = torch_votes.centre(actions, voting, len(ballots), space.low.size, ensemble.vote, ensemble.trim)
        chosen = _within_bounds(centre, space)
    else:
        counts = value_counts(space)
        if masks is not None:
            columns = actions + _constant(counts.cumsum() - counts, actions)
            voting = voting & th.stack([masks.gather(1, each) for each in columns.unbind()]).all(dim=2)
        chosen = torch_votes.majority(actions, voting, counts.tolist(), masks)
    return Acted(chosen, th.ones_like(voting[0]), [part for each in ballots for part in each.state])


def _act(policy: Any, observation: PyTorchObs, state: th.Tensor | None, masks: th.Tensor | None) -> Acted:
    return (_vote if _is_ensemble(policy) else _single)(policy, observation, state, masks)


def act(
    policy: Any, observation: PyTorchObs, state: th.Tensor | None = None, masks: th.Tensor | None = None
) -> tuple[th.Tensor, th.Tensor | None]:
    """What ``predict`` gives for a batch with ``deterministic=True``, and the next state if there is one."""
    space = policy.action_space
    if state is None and state_size(policy):
        raise ValueError("A recurrent policy needs its state as an input: use sb3_frl.export or sb3_frl.as_module")
    if masks is not None:  # a component with no allowed value is free
        parts = masks.bool().split(value_counts(space).tolist(), dim=1)
        masks = th.cat([part | ~part.any(dim=1, keepdim=True) for part in parts], dim=1)
    actions, _, after = _act(policy, observation, state, masks)
    actions = actions if isinstance(space, spaces.Box) else actions + _start(policy, actions)
    return actions.reshape(-1, *space.shape), th.cat(after, dim=1) if after else None
