"""A model's sites, reached over the network: one round's broadcasts become tasks, and their results replies."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from sb3_frl.algorithms import remote
from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.federation.messages import Broadcast, Reply
from sb3_frl.network import protocol, terms
from sb3_frl.network.hub import Hub, OpenRound
from sb3_frl.network.protocol import Task
from sb3_frl.network.roster import RosterFile

#: How often a waiting round looks for newcomers, and lets a Ctrl-C through.
_TICK_SECONDS = 0.2


class NetworkTransport:
    """Runs on the training thread.

    :param meanwhile: Called in each round once the tasks are out. The model is then as the last round left it.
    """

    def __init__(
        self,
        model: FederatedAlgorithm,
        roster: RosterFile,
        loop: asyncio.AbstractEventLoop,
        meanwhile: Callable[[], None],
    ) -> None:
        self._model, self._roster, self._rewards, self._loop = model, roster, remote.reward_scaling(model), loop
        self._meanwhile, self._settings, self._terms = meanwhile, model.settings, terms.offer(model, self._rewards)
        learner = model.learners[0]
        layout = protocol.result_layout(learner.flat.size, learner.scaling()[0].shape[-1])
        self.hub = Hub(roster, protocol.pack(self._terms), layout, model.method.workload.max_episodes)
        self._without_room: set[int] = set()

    def _call[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _current_terms(self) -> str:
        if self._settings is not self._model.settings:
            self._settings, self._terms = self._model.settings, terms.offer(self._model, self._rewards)
            self.hub.terms = protocol.pack(self._terms)
        return self._terms.digest

    def _tasks(self, sent: Broadcast) -> dict[int, tuple[Task, bytes]]:
        method, server = self._model.method, self._model.server
        group = server.groups[sent.group]
        payload = protocol.pack_arrays({name: getattr(sent, name) for name in ("parameters", "constants", "scaling")})
        common: dict[str, Any] = {name: getattr(sent, name) for name in ("round", "group", "batch_size", "progress")}
        common |= {"terms": self._current_terms(), "momentum": method.site_momentum(sent.round)}
        last_used = dict(zip(group.agents.tolist(), (sent.round - group.records.age).tolist(), strict=True))
        shared, tasks = hashlib.sha256(payload + repr(common).encode()).hexdigest(), {}
        for agent in sent.agents:
            used, key = max(last_used[agent], -1), method.site_key(server.seed, agent, sent.round)
            ticket = hashlib.sha256(f"{shared} {agent} {used} {key}".encode()).hexdigest()[:32]
            tasks[agent] = Task(ticket=ticket, last_used=used, key=key, **common), payload
        return tasks

    def exchange(self, broadcasts: Sequence[Broadcast]) -> list[Reply]:
        """Waits for as long as half of the sites or more are away."""
        server = self._model.server
        tasks = {agent: task for sent in broadcasts for agent, task in self._tasks(sent).items()}
        down = {agent for group in server.groups for agent in group.agents[group.records.down].tolist()}
        self._call(self.hub.open(OpenRound(tasks, tasks.keys() - down, self._model.settings.deadline)))
        self._meanwhile()
        collected = None
        while collected is None:
            self._seat_newcomers()
            collected = self._call(self.hub.collect(self._model.n_agents, _TICK_SECONDS))
        server.note_back(collected.idle)
        for fault in collected.faults:
            if fault.agent not in down:
                server.note_fault(fault, "Rounds go on without it until it is back")
        server.note_rejected(collected.rejected)
        return collected.replies

    def _seat_newcomers(self) -> None:
        """Only once they ask for a task: an invitation alone must not raise the number that a round needs."""
        known = self._roster.current()
        for agent, seat in enumerate(known.seats):
            if seat.is_newcomer and agent not in self._without_room and self.hub.contact(known, agent).is_ready:
                try:
                    remote.seat(self._model, agent)
                except ValueError as error:
                    self._without_room.add(agent)
                    logging.getLogger("sb3_frl").warning("Agent %d cannot take part. %s", agent, error)
                    continue
                with self._roster.editing() as roster:
                    roster.seats[agent].is_newcomer = False

    def hand_out_model(self) -> None:
        tensors = {name: each.numpy(force=True) for name, each in terms.trained_tensors(self._model).items()}
        message = protocol.Finished(terms=self._current_terms(), rounds=self._model.num_rounds)
        self._call(self.hub.finish(protocol.pack(message, protocol.pack_arrays(tensors))))
