"""The server's side of a round, whatever carries the messages.

broadcast -> submit, which validates -> finish_round: the simulated adversary rewrites its rows -> screen and
aggregate for each group -> server step -> records and report
"""

import dataclasses
import functools
import logging
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sb3_frl import rng
from sb3_frl.aggregators.base import Round
from sb3_frl.aggregators.pipeline import Aggregate
from sb3_frl.errors import TooFewAgentsError
from sb3_frl.federation.adversary import Adversary, Target
from sb3_frl.federation.group import Group, Workload
from sb3_frl.federation.inbox import Inbox
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.federation.report import GroupReport, RoundReport
from sb3_frl.federation.steps import Plain, ServerAgent, StepReport

_LOG = logging.getLogger("sb3_frl")
_INTEGERS = (int, np.integer)


@dataclasses.dataclass
class _OpenRound:
    #: By group.
    inboxes: dict[int, Inbox]
    faults: list[Fault] = dataclasses.field(default_factory=list)
    rejected: Counter[str] = dataclasses.field(default_factory=Counter)


class _Player:
    """Lets a rule play candidate parameters in the server's env, and counts the steps."""

    def __init__(self, agent: ServerAgent, broadcast: Broadcast, purpose: str) -> None:
        self._agent, self._broadcast, self._purpose = agent, broadcast, purpose
        self.n_steps = 0

    def __call__(self, parameters: np.ndarray, n_episodes: int) -> float:
        with np.errstate(over="ignore"):
            candidate, wanted = np.array(parameters, np.float32), self._broadcast.parameters.shape
        if candidate.shape != wanted or n_episodes < 1:
            raise ValueError(f"play takes parameters of shape {wanted}, and at least 1 episode")
        if not np.isfinite(candidate).all():
            return -np.inf
        score, n_steps = self._agent.play(
            self._broadcast._replace(parameters=candidate, batch_size=n_episodes), self._purpose
        )
        self.n_steps += n_steps
        return score


class Server:
    """Knows nothing of SB3, of envs, or of where agents run."""

    def __init__(
        self, *, seed: int, groups: Sequence[Group], workload: Workload, step: Plain, adversary: Adversary
    ) -> None:
        self.seed, self.groups, self.step, self.adversary = seed, groups, step, adversary
        self._workload = workload
        self._group_of = {agent: group.index for group in groups for agent in group.agents.tolist()}
        self._open: _OpenRound | None = None
        #: Rounds in which any group took part.
        self.round = 0
        #: The last faults, each with its round.
        self.faults: deque[tuple[int, Fault]] = deque(maxlen=1000)
        #: Totals of rejected replies, ``missing`` replies, ``screened`` rows and ``skipped_steps``.
        self.counts: Counter[str] = Counter()

    @property
    def needs_env(self) -> bool:
        """Whether the server is known to play episodes of its own."""
        return self.step.needs_env or self.groups[0].pipeline.rule.needs_server_update

    @property
    def is_done(self) -> bool:
        """A group that is mostly down makes no progress, and is not waited for."""
        going = [group for group in self.groups if not group.budget.is_spent]
        return len(going) < len(self.groups) and all(
            2 * group.records.down.sum() > len(group.agents) for group in going
        )

    @property
    def progress_remaining(self) -> float:
        return max(group.budget.remaining() for group in self.groups)

    def discard_round(self) -> None:
        self._open = None

    def _current(self) -> _OpenRound:
        if self._open is None:
            broadcasts = [group.broadcast(self.seed) for group in self.groups if not group.budget.is_spent]
            self._open = _OpenRound(
                {
                    sent.group: Inbox(sent, self.groups[sent.group].places, self._workload.max_episodes)
                    for sent in broadcasts
                }
            )
        return self._open

    def broadcast(self) -> list[Broadcast]:
        """Open a round for the groups that have budget left, unless one is open. Nothing changes until it ends."""
        return [inbox.broadcast for inbox in self._current().inboxes.values()]

    def submit(self, reply: Reply) -> str:
        """Returns "accepted", or why not: "late", "unexpected", "duplicate" or "malformed"."""
        current = self._current()
        if not (
            isinstance(reply, Reply)
            and isinstance(reply.agent, _INTEGERS)
            and isinstance(reply.round, _INTEGERS)
            and isinstance(reply.n_steps, _INTEGERS)
        ):
            verdict = "malformed"
        elif (inbox := current.inboxes.get(self._group_of.get(reply.agent, -1))) is None:
            verdict = "unexpected"
        elif (verdict := inbox.submit(reply)) == "accepted":
            return verdict
        self.note_rejected({verdict: 1})
        return verdict

    def note_rejected(self, verdicts: Mapping[str, int]) -> None:
        self._current().rejected.update(verdicts)
        self.counts.update(verdicts)

    def note_back(self, agents: Collection[int]) -> None:
        """These agents are not invited to this round, but are known to be there."""
        for group in self.groups if agents else []:
            group.records.down[np.isin(group.agents, list(agents))] = False

    def seat(self, agent: int) -> None:
        """Give an id to a newcomer, of whom nothing is known. Only a single group can take ids beyond its last."""
        group = self.groups[self._group_of.get(agent, 0)]
        group.seat(agent)
        self._group_of |= dict.fromkeys(group.agents.tolist(), group.index)

    def note_fault(self, fault: Fault, consequence: str = "It is left out of this round and restarted") -> None:
        """Take note that an agent will not reply, and raise at once if too many will not."""
        self._record(fault, consequence)
        self._require_majority([fault.agent for fault in self._current().faults])

    def _record(self, fault: Fault, consequence: str) -> None:
        _LOG.warning("Round %d: agent %d %s. %s", self.round, fault.agent, fault.cause, consequence)
        self._current().faults.append(fault)
        self.faults.append((self.round, fault))

    def _require_majority(self, missing: Sequence[int]) -> None:
        """An agent is down if it misses this round, or is not invited to it and missed its last."""
        if not missing:
            return
        current, n = self._current(), len(self._group_of)
        invited = {agent for inbox in current.inboxes.values() for agent in inbox.broadcast.agents}
        earlier = {agent for group in self.groups for agent in group.agents[group.records.down].tolist()}
        if 2 * len(down := {*missing, *(earlier - invited)}) < n:
            return
        for group in self.groups:  # those who are not invited may be back by the next try
            group.records.down[:] = False
        message = (
            f"Round {self.round}: at most {n - len(down)} of {n} agents can reply, and more than half must. "
            f"The model is unchanged: restore agents {sorted(down)}, and go on."
        )
        if current.faults:
            first = current.faults[0]
            message += f" Agent {first.agent} {first.cause}\n{first.traceback}"
        raise TooFewAgentsError(message.strip())

    def finish_round(self, agent: ServerAgent) -> RoundReport:
        """Turn the replies into each group's next parameters. If this raises, the round stays open.

        :param agent: Plays the server's own episodes, if a rule or the step asks for any.
        """
        current = self._current()
        missing = sorted(agent for inbox in current.inboxes.values() for agent in inbox.missing)
        self._require_majority(missing)
        inboxes = list(current.inboxes.values())
        players = [_Player(agent, inbox.broadcast, "validation") for inbox in inboxes]
        targets = [self._gather(inbox, agent, player) for inbox, player in zip(inboxes, players, strict=True)]
        notes = self.adversary.rewrite(targets, self.seed)
        for inbox in inboxes:
            self.adversary.misreport(inbox)
        aggregates = [self._aggregate(target, inbox) for target, inbox in zip(targets, inboxes, strict=True)]

        # Nothing has changed so far, so a user's rule or attack that raises leaves every group as it was.
        reports = []
        for inbox, player, target, aggregate, note in zip(inboxes, players, targets, aggregates, notes, strict=True):
            step, group = StepReport(), self.groups[inbox.broadcast.group]
            if len(inbox.places):
                step = self.step(group.learner, aggregate, inbox.broadcast, agent, target.round.key)
                step.went_back = self.step.falls_back and group.fallback.review(inbox, group.learner)
            step.n_steps += player.n_steps
            reports.append(self._take_note(inbox, target, aggregate, step, note))
        self.counts["missing"] += len(missing)
        report = RoundReport(
            round=self.round, groups=reports, missing=missing, faults=current.faults, rejected=current.rejected
        )
        self.round, self._open = self.round + 1, None
        return report

    def _gather(self, inbox: Inbox, agent: ServerAgent, player: _Player) -> Target:
        """One group's rows. If the attackers could be too many among the replies, absent agents get stand-ins."""
        broadcast, group = inbox.broadcast, self.groups[inbox.broadcast.group]
        places, rows, forgeable = inbox.places, inbox.of_replies(inbox.rows), self._attacking(group)
        agents, ages = group.agents, np.zeros(len(places), np.int64)
        if len(places) and group.pipeline.is_safe_with(len(places), len(agents)):
            agents, forgeable = agents[places], forgeable[places]
        else:
            rows = group.records.with_stand_ins(rows, places, self._workload.participation)
            ages = group.records.age.copy()
            ages[places] = 0
            forgeable &= ages == 0
        own_update = None
        if group.pipeline.rule.needs_server_update:
            own_update, player.n_steps = agent.update(broadcast)
        round_ = Round(
            number=group.round,
            group=group.index,
            agents=agents,
            ages=ages,
            parameters=broadcast.parameters,
            key=rng.key(self.seed, "server", group.index, group.round),
            batch_size=broadcast.batch_size,
            server_update=own_update,
            play=player,
            n_agents=len(self._group_of),
            members=group.agents,
            momentum=self._workload.momentum(group.round),
            are_gradients=self._workload.are_gradients,
        )
        return Target(
            round_,
            rows,
            forgeable,
            group.pipeline,
            group.rule_states,
            _Player(agent, broadcast, "probe"),
            functools.partial(group.learner.replica, broadcast),
        )

    def _attacking(self, group: Group) -> np.ndarray:
        """Which of the group's agents attack in its present round."""
        attackers = self.adversary.attackers(group.round)
        return np.array([agent in attackers for agent in group.agents.tolist()])

    @staticmethod
    def _aggregate(target: Target, inbox: Inbox) -> Aggregate:
        if not len(inbox.places):  # nobody has replied, so there is nothing new to act on
            return Aggregate(np.zeros(target.rows.shape[1]), None, None, target.states)
        return target.pipeline(target.rows, target.round, target.states, explain=True)

    def _take_note(
        self, inbox: Inbox, target: Target, aggregate: Aggregate, step: StepReport, notes: Mapping[str, float]
    ) -> GroupReport:
        """Advance the group's records, statistics and budget."""
        group, agents, ages = self.groups[inbox.broadcast.group], target.round.agents, target.round.ages
        assert agents is not None and ages is not None
        records, places, sound = group.records, inbox.places, aggregate.sound
        fresh = slice(None) if len(places) == len(agents) else places
        records.note_absent(inbox.absent)
        for place in records.note_rows(target.rows[fresh], places, None if sound is None else sound[fresh]):
            fault = Fault(int(group.agents[place]), "sent an update that is NaN, infinite or huge")
            self._record(fault, "Its updates are dropped for as long as they are")
        returns, lengths, claimed = map(inbox.of_replies, (inbox.returns, inbox.lengths, inbox.n_steps))
        attacking = self._attacking(group)
        mean_return, mean_length, typical = records.note_episodes(returns, lengths, places, ~attacking)
        n_steps = step.n_steps + records.count_steps(claimed, places)
        group.note_moments(inbox.of_replies(inbox.moments), places)

        screened = np.zeros(len(agents), bool) if sound is None else ~sound
        for place in group.trust.note(aggregate.shares, screened, fresh, places):
            message = "Round %d: agent %d is suspect: the server has left out most of its recent updates"
            _LOG.warning(message, self.round, group.agents[place])
        self.counts["skipped_steps"] += step.skipped
        if sound is not None:
            self.counts["screened"] += int(np.count_nonzero(screened))
        group.rule_states, group.has_moved = aggregate.states, group.has_moved or bool(aggregate.update.any())
        group.round += 1
        group.budget.rounds_done += 1
        group.budget.steps_done += n_steps * group.scale
        return GroupReport(
            group=group.index,
            round=inbox.broadcast.round,
            agents=agents,
            rows=target.rows,
            ages=ages,
            attackers=attacking if len(agents) == len(attacking) else attacking[places],
            screened=screened,
            weights=aggregate.weights,
            update=aggregate.update,
            step=step,
            replied=group.agents[places],
            claimed_steps=claimed,
            returns=returns,
            lengths=lengths,
            typical=typical,
            n_steps=n_steps,
            mean_return=mean_return,
            mean_length=mean_length,
            attack_notes=notes,
        )

    def state_dict(self) -> dict[str, Any]:
        """All that the next round depends on, besides the learners: numbers and arrays in dicts and lists."""
        return {
            "seed": self.seed,
            "round": self.round,
            "counts": dict(self.counts),
            "adversary": self.adversary.state_dict(),
            "groups": [group.state_dict() for group in self.groups],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed, self.round, self.counts = int(state["seed"]), int(state["round"]), Counter(state["counts"])
        self.adversary.load_state_dict(state["adversary"])
        self._open = None
        for group, saved in zip(self.groups, state["groups"], strict=True):
            group.load_state_dict(saved)
