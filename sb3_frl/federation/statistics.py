"""A round's numbers, under the tags that the logger gets."""

import math
from typing import Any

import numpy as np

from sb3_frl import geometry
from sb3_frl.federation.messages import Reply
from sb3_frl.federation.round import GroupReport, RoundReport

REJECTIONS = ("late", "unexpected", "duplicate", "malformed")


def reported(replies: list[Reply]) -> tuple[np.ndarray, np.ndarray]:
    """The returns and lengths of the episodes that these replies tell of."""
    if not replies:
        return np.empty(0), np.empty(0, np.int64)
    returns, lengths = np.concatenate([r.returns for r in replies]), np.concatenate([r.lengths for r in replies])
    return returns[lengths > 0], lengths[lengths > 0].astype(np.int64)


def honest_episodes(groups: list[GroupReport]) -> tuple[np.ndarray, np.ndarray]:
    return reported(
        [r for group in groups for r, bad in zip(group.replies, group.bad.tolist(), strict=True) if not bad]
    )


def _rollout_tags(groups: list[GroupReport]) -> dict[str, float]:
    returns, lengths = honest_episodes(groups)
    return {"rollout/ep_rew_mean": returns.mean(), "rollout/ep_len_mean": lengths.mean()} if len(returns) else {}


def _group_tags(group: GroupReport) -> dict[str, float]:
    aggregate, bad, norms = group.aggregate, group.bad, geometry.norms(group.rows)
    sound = np.ones(len(bad), bool) if aggregate.sound is None else aggregate.sound
    kept = sound if aggregate.kept is None else aggregate.kept
    tags: dict[str, Any] = {
        "update/aggregate_norm": geometry.norm(aggregate.update),
        "filter/kept": np.count_nonzero(kept),
        "filter/screened": np.count_nonzero(~sound),
        "server/steps": group.step.taken,
        "server/skipped_steps": group.step.skipped,
        "server/no_aggregate": not kept.any(),
        **{f"attack/{name}": value for name, value in group.attack_notes.items()},
    }
    if (honest := sound & ~bad).any():
        tags["update/honest_norm"] = norms[honest].mean()
        tags["update/angle_to_honest"] = geometry.angle(aggregate.update, geometry.mean(group.rows, honest))
    if (sound & bad).any():
        tags["update/byzantine_norm"] = norms[sound & bad].mean()
    if aggregate.kept is not None or aggregate.sound is not None:
        caught = np.count_nonzero(bad & ~kept)
        if not kept.all():
            tags["filter/precision"] = caught / np.count_nonzero(~kept)
        if bad.any():
            tags["filter/recall"] = caught / np.count_nonzero(bad)
    return {tag: float(value) for tag, value in tags.items() if not math.isnan(value)}


def tags(report: RoundReport) -> dict[str, float]:
    """Tags for the whole round (means over groups) and, with several groups, under ``group_<k>/`` for each."""
    each = [_group_tags(group) for group in report.groups]
    result = {"replies/accepted": float(len(report.inbox.replies)), "replies/missing": float(len(report.inbox.missing))}
    result |= {f"replies/{reason}": report.inbox.rejected[reason] for reason in REJECTIONS}
    for tag in {tag for group in each for tag in group}:
        values = [group[tag] for group in each if tag in group]
        result[tag] = sum(values) / len(values)
    result |= _rollout_tags(report.groups)
    if len(each) > 1:
        for index, group in enumerate(report.groups):
            result |= {f"group_{index}/{tag}": value for tag, value in (each[index] | _rollout_tags([group])).items()}
    return {tag: float(value) for tag, value in result.items()}
