"""What happened in a round, and the same as tags for the logger. Axes: n rows, m replies, d parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sb3_frl import geometry
from sb3_frl.federation.messages import Fault
from sb3_frl.federation.steps import StepReport

REJECTIONS = ("late", "unexpected", "duplicate", "malformed")


@dataclass(frozen=True, kw_only=True)
class GroupReport:
    group: int
    round: int
    #: (n,): the id behind each row.
    agents: np.ndarray
    #: (n, d): what the server screened and aggregated.
    rows: np.ndarray
    #: (n,): 0 for a row that was sent in this round. Above 0, the row stands in for an absent agent.
    ages: np.ndarray
    #: (n,): the rows of simulated attackers.
    attackers: np.ndarray
    #: (n,): the rows that were dropped as NaN, infinite or huge.
    screened: np.ndarray
    #: (n,): how much each row counted, or None if the rule does not say.
    weights: np.ndarray | None
    #: (d,): the aggregate.
    update: np.ndarray
    step: StepReport
    #: (m,): the agents that replied, and the env steps that they claim.
    replied: np.ndarray
    claimed_steps: np.ndarray
    #: (m, episodes): what they reported. An entry of length 0 is padding.
    returns: np.ndarray
    lengths: np.ndarray
    #: (m,): the replies of honest agents whose mean return and length are plausible beside the others'.
    typical: np.ndarray
    #: The steps that count for budgets, the server's included.
    n_steps: int
    #: The medians over the honest agents of their latest mean return and episode length. NaN while unknown.
    mean_return: float
    mean_length: float
    attack_notes: Mapping[str, float]
    #: By agent: the `Reply.metrics` of this round. By tag: their medians over the honest agents.
    metrics: Mapping[int, Mapping[str, np.ndarray]] = field(default_factory=dict)
    medians: Mapping[str, float] = field(default_factory=dict)

    @property
    def kept(self) -> np.ndarray:
        """(n,): the rows that the rule used."""
        return ~self.screened if self.weights is None else self.weights != 0

    def played(self, only_typical: bool) -> np.ndarray:
        """(m, episodes): the entries that are no padding."""
        return (self.lengths > 0) & self.typical[:, None] if only_typical else self.lengths > 0

    def tags(self) -> dict[str, float]:
        bad, sound, kept, norms = self.attackers, ~self.screened, self.kept, geometry.norms(self.rows)
        tags = {
            **self.medians,
            "rollout/ep_rew_mean": self.mean_return,
            "rollout/ep_len_mean": self.mean_length,
            "update/aggregate_norm": geometry.norm(self.update),
            "filter/kept": np.count_nonzero(kept),
            "filter/screened": np.count_nonzero(~sound),
            "server/steps": self.step.taken,
            "server/skipped_steps": self.step.skipped,
            "server/went_back": self.step.went_back,
            "server/no_aggregate": not kept.any(),
            **{f"attack/{name}": value for name, value in self.attack_notes.items()},
        }
        if (honest := sound & ~bad & (self.ages == 0)).any():
            tags["update/honest_norm"] = norms[honest].mean()
            tags["update/angle_to_honest"] = geometry.angle(self.update, geometry.mean(self.rows, honest))
        if (forged := sound & bad & (self.ages == 0)).any():
            tags["update/byzantine_norm"] = norms[forged].mean()
        if self.weights is not None or not sound.all():
            caught = np.count_nonzero(bad & ~kept)
            if not kept.all():
                tags["filter/precision"] = caught / np.count_nonzero(~kept)
            if bad.any():
                tags["filter/recall"] = caught / np.count_nonzero(bad)
        return {tag: float(value) for tag, value in tags.items() if not math.isnan(value)}  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class RoundReport:
    round: int
    #: One for each group that took part. A group whose budget is spent does not.
    groups: Sequence[GroupReport]
    #: The invited agents that did not reply.
    missing: Sequence[int]
    #: Why, where that is known; and the agents whose updates began to be screened out.
    faults: Sequence[Fault]
    #: The number of replies that were refused, by reason.
    rejected: Mapping[str, int]

    def episodes(self, only_typical: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The returns and lengths of the episodes that agents told of."""
        chosen = [group.played(only_typical) for group in self.groups]
        pairs = [(group.returns[mask], group.lengths[mask]) for group, mask in zip(self.groups, chosen, strict=True)]
        returns, lengths = map(np.concatenate, zip(*pairs, strict=True))
        return returns, lengths.astype(np.int64)

    def episode_values(self, only_typical: bool = False) -> list[dict[str, float]]:
        """For each of `episodes`: ``is_success`` and the ``info_keywords``, as far as its agent told of them."""
        values = []
        for group in self.groups:
            for row, episode in np.argwhere(group.played(only_typical)).tolist():
                metrics = group.metrics.get(int(group.replied[row]), {})
                own = {key: float(each[episode]) for key, each in metrics.items() if each.ndim and episode < len(each)}
                values.append({key: value for key, value in own.items() if not math.isnan(value)})
        return values

    @property
    def has_metrics(self) -> bool:
        return any(group.metrics for group in self.groups)

    def tags(self, by_group: bool = False) -> dict[str, float]:
        """The tags of the whole round, which are means over the groups, and if asked each one's under ``group_k/``."""
        each = {group.group: group.tags() for group in self.groups}
        counts = {"accepted": sum(len(group.replied) for group in self.groups), "missing": len(self.missing)}
        counts |= {reason: self.rejected.get(reason, 0) for reason in REJECTIONS}
        result = {f"replies/{name}": float(count) for name, count in counts.items()}
        for tag in {tag for tags in each.values() for tag in tags}:
            values = [tags[tag] for tags in each.values() if tag in tags]
            result[tag] = sum(values) / len(values)
        if by_group:
            result |= {f"group_{index}/{tag}": value for index, tags in each.items() for tag, value in tags.items()}
        return result
