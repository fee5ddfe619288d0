"""One round: broadcast, replies, the adversary, screening, aggregation per group, the server's step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sb3_frl import rng
from sb3_frl.aggregators.base import Context
from sb3_frl.aggregators.pipeline import Aggregate, Pipeline
from sb3_frl.federation.adversary import Adversary
from sb3_frl.federation.inbox import Inbox
from sb3_frl.federation.messages import Broadcast, Reply
from sb3_frl.federation.steps import Learner, Plain, ServerAgent, StepReport


class TooFewAgentsError(RuntimeError):
    """So many agents of a group failed that its rule guarantees nothing. The model is as it was before the round."""


class GroupReport(NamedTuple):
    replies: list[Reply]
    #: (n, d): what the server saw, one row for each reply.
    rows: np.ndarray
    #: Which rows came from attackers.
    bad: np.ndarray
    aggregate: Aggregate
    step: StepReport
    attack_notes: dict[str, float]

    @property
    def n_steps(self) -> int:
        return self.step.n_steps + sum(reply.n_steps for reply in self.replies)


class RoundReport(NamedTuple):
    inbox: Inbox
    groups: list[GroupReport]


@dataclass
class Federation:
    """The server's side of training. Groups share nothing that changes."""

    seed: int
    groups: list[list[int]]
    learners: Sequence[Learner]
    pipeline: Pipeline
    adversary: Adversary
    server_step: Plain
    #: The least and the most episodes for each agent and round.
    batch_size: tuple[int, int] = (1, 1)
    participation: float = 1.0
    round: int = 0
    #: Each group's rule's state.
    states: dict[int, np.ndarray | None] = field(default_factory=dict)

    @property
    def needs_server_env(self) -> bool:
        return self.server_step.needs_env or self.pipeline.rule.needs_server_update

    def n_invited(self, group: int) -> int:
        return max(1, int(self.participation * len(self.groups[group]) + 0.5))

    def broadcast(self, progress: Sequence[tuple[float, float]]) -> Inbox:
        """Open a round. Nothing changes until it is concluded."""
        broadcasts = []
        for group, (agents, learner) in enumerate(zip(self.groups, self.learners, strict=True)):
            size, most = self.batch_size
            if most > size:
                size = int(rng.generator(self.seed, "batch", group, self.round).integers(size, most + 1))
            if self.participation < 1:
                generator = rng.generator(self.seed, "participation", group, self.round)
                agents = sorted(generator.choice(agents, self.n_invited(group), replace=False).tolist())
            state = learner.parameters(), learner.constants()
            broadcasts.append(Broadcast(self.round, group, tuple(agents), *state, size, progress[group]))
        return Inbox(broadcasts)

    def require_quorum(self, inbox: Inbox, group: int, remaining: int) -> None:
        """More than half of the invited agents must remain, and enough for a `max_byzantine` that the user named."""
        invited = len(inbox.broadcasts[group].agents)
        if 2 * remaining > invited and self.pipeline.bears(remaining):
            return
        faults = [fault for fault in inbox.faults if inbox.group_of(fault.agent) == group]
        message = (
            f"Round {self.round}: at most {remaining} of {invited} agents of group {group} can reply, too few for the "
            "aggregator's guarantee. The model is unchanged: restore the agents, or lower max_byzantine, and go on."
        )
        if faults:
            message += f" Agents {[fault.agent for fault in faults]} failed; agent {faults[0].agent} {faults[0].cause}"
            message += f"\n{faults[0].traceback}"
        raise TooFewAgentsError(message.strip())

    def conclude(self, inbox: Inbox, server: ServerAgent | None) -> RoundReport:
        """Turn the replies into each group's next parameters."""
        attackers, pending = self.adversary.attackers(self.round), []
        for broadcast in inbox.broadcasts:
            group = broadcast.group
            replies = inbox.of_group(group)
            self.require_quorum(inbox, group, len(replies))
            rows = np.array([reply.update for reply in replies], dtype=np.float64)
            bad = np.array([reply.agent in attackers for reply in replies])

            own, own_steps = (
                server.update(broadcast) if server and self.pipeline.rule.needs_server_update else (None, 0)
            )
            key = rng.key(self.seed, "server", group, self.round)
            context = Context(0, key, self.states.get(group), broadcast.batch_size, own)
            notes = self.adversary.rewrite(rows, bad, broadcast, self.pipeline, context, self.seed)
            pending.append((broadcast, key, own_steps, replies, rows, bad, self.pipeline(rows, context), notes))

        # Nothing has changed so far, so a user's rule or attack that raises leaves every group as it was.
        reports = []
        for broadcast, key, own_steps, replies, rows, bad, aggregate, notes in pending:
            update = aggregate.update if aggregate.kept is None or aggregate.kept.any() else None
            step = self.server_step(self.learners[broadcast.group], update, broadcast, server, key)
            step.n_steps += own_steps
            self.states[broadcast.group] = aggregate.state
            reports.append(GroupReport(replies, rows, bad, aggregate, step, notes))
        self.round += 1
        return RoundReport(inbox, reports)
