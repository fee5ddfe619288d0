"""A model's rounds: with its own agents, or driven by hand over a transport of the user's."""

import logging
import warnings

import numpy as np

from sb3_frl.agents.crews import make_crew
from sb3_frl.agents.team import Job
from sb3_frl.algorithms import interrupts
from sb3_frl.algorithms.base import FederationCore
from sb3_frl.federation import statistics
from sb3_frl.federation.inbox import Inbox
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.federation.round import RoundReport
from sb3_frl.kernels import threads
from sb3_frl.policies.isolation import one_thread
from sb3_frl.rollouts import monitors
from sb3_frl.rollouts.sites import Site

_LOG = logging.getLogger("sb3_frl")
#: Rounds with a zero aggregate, from the start, after which the user is told that nothing is being learned.
_STALLED_ROUNDS = 20


class Rounds(FederationCore):
    def _progress(self) -> list[tuple[float, float]]:
        """Each group's schedule follows its own steps, scaled up to all agents, so that groups stay independent."""
        rounds, progress = self._scheduled_rounds, []
        for group, steps in enumerate(self._group_steps):
            scale = self.n_agents / len(self.groups[group])
            after = steps + self._expected_steps() * self._federation.n_invited(group)
            progress.append(
                (self._budget.remaining(rounds, steps * scale), self._budget.remaining(rounds + 1, after * scale))
            )
        return progress

    def _conduct(self) -> dict[int, str]:
        adversary = self._federation.adversary
        conduct = adversary.attack and adversary.attack.conduct
        return dict.fromkeys(adversary.attackers(self.num_rounds), conduct) if conduct else {}

    def _run_round(self) -> RoundReport:
        if self._crew is None:
            where = {name: getattr(self.settings, name) for name in ("n_workers", "deadline", "cluster", "resources")}
            team = self._make_team(self._sites, self._entropy)
            self._crew = self._opened(make_crew(team, self._sites, threaded=self.engine_name == "compiled", **where))
        assert self._crew is not None
        inbox, conduct = self._federation.broadcast(self._progress()), self._conduct()
        remaining = [len(broadcast.agents) for broadcast in inbox.broadcasts]

        def deliver(result: Reply | Fault) -> None:
            if isinstance(result, Reply):
                return inbox.accept(result)
            _LOG.warning(
                "Round %d: agent %d %s. It is left out of this round and restarted", self.num_rounds, *result[:2]
            )
            inbox.faults.append(result)
            self.faults.append((self.num_rounds, result))
            group = inbox.group_of(result.agent)
            remaining[group] -= 1
            self._federation.require_quorum(inbox, group, remaining[group])

        self._crew.run([Job(broadcast, broadcast.agents, conduct) for broadcast in inbox.broadcasts], deliver)
        with interrupts.postponed():
            for reply in list(inbox.replies.values()):
                inbox.accept(self._momentum(reply))
            report = self._conclude(inbox)
        self._tell_monitors(inbox)
        return report

    def _conclude(self, inbox: Inbox) -> RoundReport:
        if self._server is None and self._federation.needs_server_env:
            self._require_env()
            assert self._own_site is not None
            self._server = self._opened(self._make_server([self._own_site] * len(self.groups)))
        with threads.allowed(self.settings.n_workers or threads.n_cores()):
            self._report = report = self._federation.conclude(inbox, self._server)
        self._inbox = None
        self._scheduled_rounds += 1
        self._n_updates += 1
        self.counts["missing"] += len(inbox.missing)
        for index, group in enumerate(report.groups):
            n_steps = group.n_steps
            self._group_steps[index] += n_steps
            self.num_timesteps += n_steps
            self.counts["skipped_steps"] += group.step.skipped
            if group.aggregate.sound is not None:
                self.counts["screened"] += int(np.count_nonzero(~group.aggregate.sound))
            self._learning_began[index] = self._learning_began[index] or bool(group.aggregate.update.any())
        self._warn(report)
        return report

    def _warn(self, report: RoundReport) -> None:
        """Python shows each of these once."""
        if any(group.step.skipped for group in report.groups):
            warnings.warn("The server skipped a step that would have made the parameters non-finite", stacklevel=2)
        action = "used its own gradient" if self._federation.server_step.needs_env else "took no step"
        if any(group.aggregate.sound is not None and not group.aggregate.sound.any() for group in report.groups):
            warnings.warn(
                f"Every update of a group was NaN, infinite or huge, so the server {action}. Check the env's "
                "observations and rewards, for example with SB3's VecCheckNan",
                stacklevel=2,
            )
        elif any(group.aggregate.kept is not None and not group.aggregate.kept.any() for group in report.groups):
            warnings.warn(f"The aggregator kept no update, so the server {action}. Is sigma too small?", stacklevel=2)
        elif self.num_rounds == _STALLED_ROUNDS and not all(self._learning_began):
            warnings.warn(
                f"The aggregate has been zero in all {_STALLED_ROUNDS} rounds, so nothing is being learned. With "
                "sparse rewards most agents see no difference between episodes and send zero: raise batch_size, "
                "shape the reward, or lower max_byzantine",
                stacklevel=2,
            )

    def _tell_monitors(self, inbox: Inbox) -> None:
        watched: dict[Site, list[Reply]] = {}
        for agent, reply in inbox.replies.items():
            if self._sites[agent].monitors:
                watched.setdefault(self._sites[agent], []).append(reply)
        for site, replies in watched.items():
            returns, lengths = statistics.reported(sorted(replies, key=lambda reply: reply.agent))
            for monitor in site.monitors:
                monitors.record(monitor, returns, lengths)

    # The same round, driven by hand.

    def broadcast(self) -> list[Broadcast]:
        """Open the next round, unless it is open, and return what to send to each group's agents."""
        if self._inbox is None:
            self._inbox = self._federation.broadcast(self._progress())
        return [sent._replace(parameters=sent.parameters.copy()) for sent in self._inbox.broadcasts]

    def reply(self, broadcast: Broadcast, agent: int) -> Reply:
        """Do an agent's work in this process, with its momentum. A site calls this on its own copy of the model."""
        self._require_env()
        if not 0 <= agent < self.n_agents:
            raise ValueError(f"agent={agent} must be an id from 0 to {self.n_agents - 1}")
        parameters, constants = (np.array(vector, np.float32) for vector in (broadcast.parameters, broadcast.constants))
        expected = self._federation.learners[0].parameters().shape
        if parameters.shape != expected:
            raise ValueError(f"The broadcast has {parameters.shape} parameters, but this model has {expected}")
        if broadcast.batch_size not in range(1, self._federation.batch_size[1] + 1):
            raise ValueError(
                f"The broadcast asks for {broadcast.batch_size} episodes: build this model with that batch_size"
            )
        self._own_team = self._own_team or self._opened(self._make_team(self._sites, self._entropy))
        assert self._own_team is not None
        with one_thread():
            job = Job(broadcast._replace(parameters=parameters, constants=constants), (agent,), self._conduct())
            (result,) = self._own_team.work(job)
        if isinstance(result, Fault):
            raise RuntimeError(f"Agent {agent} {result.cause}\n{result.traceback}")
        return self._momentum(result)

    def submit(self, reply: Reply) -> str:
        """Hand in a reply. Returns "accepted", or why not: "late", "unexpected", "duplicate" or "malformed"."""
        self._inbox = self._inbox or self._federation.broadcast(self._progress())
        verdict = self._inbox.submit(reply)
        if verdict != "accepted":
            self.counts[verdict] += 1
        return verdict

    def finish_round(self) -> dict[str, float]:
        """Aggregate what was handed in, step, and return the round's log tags.

        If too few have replied, this raises `TooFewAgentsError` and the round stays open.
        """
        with one_thread(), interrupts.postponed():
            return statistics.tags(self._conclude(self._inbox or self._federation.broadcast(self._progress())))
