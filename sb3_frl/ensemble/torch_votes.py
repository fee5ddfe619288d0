"""The votes of `votes` in torch, with no branch or loop that depends on the data, so that they can be exported.

Axes: K members, N states, C action components.
"""

from collections.abc import Sequence

import torch as th

from sb3_frl.ensemble.votes import ContinuousVote

#: The geometric median's iterations. An even number of actions can have a long, flat valley, and gets twice as many.
_STEPS = 16
#: The multiples of its last two steps that an iteration tries to add.
_REACHES = (0.0, *(2 ** (power / 2) for power in range(-8, 25)))
#: The least divisor. ONNX's optimiser would drop it from a sum.
_TINY = 1e-30


def majority(votes: th.Tensor, voting: th.Tensor, sizes: Sequence[int], masks: th.Tensor | None) -> th.Tensor:
    """(N, C): each component's most frequent allowed action, and the lowest of a tie."""
    winners, first = [], 0
    for component, size in enumerate(sizes):
        chosen = votes[:, :, component, None] == th.arange(size, device=votes.device)
        counts = (chosen & voting[:, :, None]).float().sum(dim=0)
        winners.append((counts if masks is None else counts + masks[:, first : first + size].float()).argmax(dim=1))
        first += size
    return th.stack(winners, dim=1)


def _trimmed_mean(actions: th.Tensor, voting: th.Tensor, trim: int) -> th.Tensor:
    """Of those that vote, (K, N, 1). If they are too few for `trim`, their median."""
    count = voting.long().sum(dim=0)
    cut = ((count - 1) // 2).clamp(0, trim)
    ranks = th.arange(actions.shape[0], device=actions.device)[:, None, None]
    ordered = th.where(voting, actions, th.inf).sort(dim=0).values
    return th.where((ranks >= cut) & (ranks < count - cut), ordered, 0.0).sum(dim=0) / (count - 2 * cut).clamp(min=1)


def _norm(vectors: th.Tensor) -> th.Tensor:
    return (vectors * vectors).sum(dim=-1, keepdim=True).sqrt()


def _weiszfeld(actions: th.Tensor, weights: th.Tensor, point: th.Tensor) -> th.Tensor:
    """One step, in which the distance to the nearest action is kept exact, so that it can land on that."""
    distances = _norm(actions - point).clamp(min=_TINY)
    nearest = th.where(weights > 0, distances, th.inf).argmin(dim=0, keepdim=True)
    anchor = actions.gather(0, nearest.expand(-1, -1, actions.shape[2]))[0]
    offsets = actions - anchor
    apart = _norm(offsets).sign()
    shares = weights * apart / distances
    pull, copies = (shares * offsets).sum(dim=0), (weights * (1 - apart)).sum(dim=0)
    strength = _norm(pull)
    return anchor + pull * (strength - copies).clamp(min=0) / (strength * shares.sum(dim=0)).clamp(min=_TINY)


def _geometric_median(actions: th.Tensor, voting: th.Tensor, start: th.Tensor, n_members: int) -> th.Tensor:
    """Weiszfeld's steps, each with a search along the way from the point before the last: parallel tangents."""
    weights, reaches = voting.to(actions.dtype), actions.new_tensor(_REACHES)
    # Where a segment ties, rounding must not choose.
    penalties = actions.new_tensor([1 + 1e-13 * bool(reach) for reach in _REACHES])
    powers = actions.new_tensor([[1.0] * len(_REACHES), [-2 * r for r in _REACHES], [r * r for r in _REACHES]])
    before = point = start
    for _ in range(_STEPS if n_members % 2 else 2 * _STEPS):
        moved = _weiszfeld(actions, weights, point)
        offsets, way = weights * (actions - moved), weights * (moved - before)
        # |offset - reach x way|^2 is a polynomial in the reach.
        terms = th.stack([offsets * offsets, offsets * way, way * way], dim=2).sum(dim=3)
        costs = (terms @ powers).abs().sqrt().sum(dim=0) * penalties
        before, point = point, moved + reaches[costs.argmin(dim=1, keepdim=True)] * (moved - before)
    return _weiszfeld(actions, weights, point)


def centre(
    actions: th.Tensor, voting: th.Tensor, n_members: int, n_components: int, vote: ContinuousVote, trim: int | None
) -> th.Tensor:
    """(N, C): the centre of the (K, N, C) actions of the members that vote, or zero where none does."""
    voting = voting[:, :, None]
    values = th.where(voting, actions, 0.0).double()
    if vote != "geometric_median":
        return _trimmed_mean(values, voting, 0 if vote == "mean" else 1 if trim is None else trim).to(actions.dtype)
    median = _trimmed_mean(values, voting, n_members)
    if n_members > 2 and n_components > 1:
        median = _geometric_median(values, voting, median, n_members)
    return median.to(actions.dtype)
