"""One group on the server. It shares nothing that changes with any other, or the certificate would be void."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sb3_frl import rng
from sb3_frl.aggregators.base import State
from sb3_frl.aggregators.pipeline import Pipeline
from sb3_frl.federation.budget import Budget
from sb3_frl.federation.fallback import Fallback
from sb3_frl.federation.messages import Broadcast
from sb3_frl.federation.normalization import ObservationStatistics
from sb3_frl.federation.records import Records
from sb3_frl.federation.steps import Learner
from sb3_frl.federation.trust import Trust


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """What a round asks of the agents."""

    #: The share of each group that is invited.
    participation: float = 1.0
    #: The least and the most episodes to play.
    batch_size: tuple[int, int] = (1, 1)
    #: The most episodes that a reply may tell of.
    max_episodes: int = 1
    #: An agent's steps in one round, or 0 if they are not known beforehand.
    expected_steps: int = 0
    #: Each round's beta.
    momentum: Callable[[int], float] = lambda round_: 0.0
    #: As `Round.are_gradients`.
    are_gradients: bool = False


class Group:
    """:param n_agents: Those of all groups. A group's budget counts its own steps, scaled up to that many agents."""

    def __init__(
        self, index: int, agents: Sequence[int], n_agents: int, learner: Learner, pipeline: Pipeline, workload: Workload
    ) -> None:
        pipeline.check(len(agents))
        self.index, self.agents, self.learner, self.pipeline = index, np.array(agents), learner, pipeline
        #: Each agent's place in `agents`, and in the records.
        self.places = {agent: place for place, agent in enumerate(agents)}
        self.scale = n_agents / len(agents)
        self._workload = workload
        #: Rounds trained in all. Random draws are keyed by it, so it never starts again from 0.
        self.round = 0
        self.budget = Budget()
        self.rule_states: Sequence[State] = []
        self.records = Records(len(agents), workload.expected_steps)
        self.trust = Trust(len(agents))
        self.fallback = Fallback(self.agents)
        self.statistics = ObservationStatistics(len(agents), learner)
        #: Whether any aggregate has been other than zero.
        self.has_moved = False

    def seat(self, agent: int) -> None:
        """Forget whoever had this id, or add the ids up to it. The rule and the fallback start afresh."""
        agents = self.agents if agent in self.agents else np.arange(agent + 1)
        self.pipeline.check(n := len(agents))
        stay = np.flatnonzero(self.agents != agent)
        records, trust = Records(n, self._workload.expected_steps), Trust(n)
        records.rows = np.zeros((n, self.records.rows.shape[1]))
        statistics = ObservationStatistics(n, self.learner)
        statistics.scaling = self.statistics.scaling
        for new, old in ((records, self.records), (trust, self.trust), (statistics, self.statistics)):
            for name in old.state_dict().keys() - {"scaling"}:
                getattr(new, name)[stay] = getattr(old, name)[stay]
        self.agents, self.records, self.trust, self.statistics = agents, records, trust, statistics
        self.places, self.rule_states = {agent: place for place, agent in enumerate(agents.tolist())}, []
        self.fallback = Fallback(agents)

    def broadcast(self, seed: int) -> Broadcast:
        workload, agents = self._workload, self.agents
        size, most = workload.batch_size
        if most > size:
            size = int(rng.generator(seed, "batch", self.index, self.round).integers(size, most + 1))
        if workload.participation < 1:
            count = max(1, int(workload.participation * len(agents) + 0.5))
            generator = rng.generator(seed, "participation", self.index, self.round)
            agents = np.sort(generator.choice(agents, count, replace=False))
        expected = workload.expected_steps * len(agents) * self.scale
        return Broadcast(
            self.round,
            self.index,
            tuple(agents.tolist()),
            self.learner.parameters(),
            self.learner.constants(),
            size,
            (self.budget.remaining(), self.budget.remaining(1, expected)),
            self.statistics.to_broadcast(self.round == 0, self.records.replies),
        )

    def note_moments(self, moments: np.ndarray, places: np.ndarray) -> None:
        """Agents that have been silent for as long as three invitations take are not waited for."""
        wait = self.round * self._workload.participation < 3
        self.statistics.update(moments, places, self.records.replies, wait)

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self.round,
            "budget": dataclasses.asdict(self.budget),
            "rule_states": list(self.rule_states),
            "records": self.records.state_dict(),
            "trust": self.trust.state_dict(),
            "fallback": self.fallback.state_dict(),
            "statistics": self.statistics.state_dict(),
            "has_moved": self.has_moved,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.round, self.budget, self.has_moved = int(state["round"]), Budget(**state["budget"]), state["has_moved"]
        self.rule_states = state["rule_states"]
        self.records.load_state_dict(state["records"])
        self.trust.load_state_dict(state["trust"])
        self.fallback.load_state_dict(state["fallback"])
        self.statistics.load_state_dict(state["statistics"])
