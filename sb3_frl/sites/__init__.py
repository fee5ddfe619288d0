"""The agents' side of a round: their envs, their program and their momentum. Broadcast in, reply out."""

import copy
import hashlib
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor

from sb3_frl.attacks.poison import Poison
from sb3_frl.errors import AgentError
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.methods.base import Job, Method, NeedsOwnProcessError, Program, RewardScaling
from sb3_frl.policies.isolation import one_thread
from sb3_frl.sites.momentum import Momentum
from sb3_frl.sources import monitors
from sb3_frl.sources.base import EnvSource
from sb3_frl.transports import make_transport, obstacle_to_workers
from sb3_frl.transports.base import Transport


class _Answer(NamedTuple):
    """What an agent last replied by hand."""

    #: Tells one broadcast from another. Empty once the agent would reply differently.
    digest: bytes
    reply: Reply
    #: Its momentum before and after.
    before: np.ndarray | None
    after: np.ndarray | None


class Sites:
    """All agents of a simulation, or the one agent of a real site. It needs no server and no model.

    :param sources: By agent id.
    """

    def __init__(
        self,
        method: Method,
        sources: Mapping[int, EnvSource],
        seed: int,
        momentum: Momentum | None = None,
        rewards: RewardScaling = None,
    ) -> None:
        self._method, self._rewards = method, rewards
        self.momentum = momentum or Momentum(method.site_momentum)
        self.sources, self._seed = dict(sources), seed
        self.program = self._make_program(self.sources, seed)
        #: Started by the first round, in the process with the id `_owner`.
        self.transport: Transport | None = None
        self._owner, self._isolate = os.getpid(), False
        self._answers: dict[int, _Answer] = {}

    def _make_program(self, sources: Mapping[int, EnvSource], seed: int) -> Program:
        settings = self._method.settings
        if obstacle := obstacle_to_workers(sources, settings):
            for name in ("cluster", "deadline"):
                if getattr(settings, name) is not None:
                    raise ValueError(f"{name}= needs agents in other processes, but {obstacle}. Pass a factory instead")
        program = self._method.make_program(sources, seed, self._rewards)
        if obstacle and settings.verbose and not program.runs_on_threads:
            print(f"Using one core: {obstacle}")
        return program

    def update(self, sources: Mapping[int, EnvSource] | None = None, seed: int | None = None) -> None:
        """Go on with other envs, another seed or changed settings. Learners and their buffers are kept."""
        sources, seed = dict(sources or self.sources), self._seed if seed is None else seed
        program = self._make_program(sources, seed)
        if self._placement(program, sources) != self._placement(self.program, self.sources):
            self.close()
        elif self.transport is not None:
            self.transport.replace(program)
        if self.transport is None:
            program.take_over(self.program)
        self.sources, self._seed, self.program = sources, seed, program
        self._answers = {agent: answer._replace(digest=b"") for agent, answer in self._answers.items()}

    def _placement(self, program: Program, sources: Mapping[int, EnvSource]) -> tuple[bool, ...]:
        """All that the choice of a transport depends on, besides the settings."""
        return program.runs_on_threads, program.is_stateless, all(source.can_move for source in sources.values())

    def follow_changes(self) -> bool:
        """Copies of an env would miss a change that the user made to it. Returns whether there was any."""
        fresh = {source: source.refreshed() for source in set(self.sources.values())}
        if changed := any(new is not old for old, new in fresh.items()):
            self.update({agent: fresh[source] for agent, source in self.sources.items()})
        return changed

    def _through_transport[T](self, use: Callable[[Transport], T]) -> T:
        """Start the transport if need be, and again with a process for each agent if their envs turn out to need it."""
        if self.transport is None or self._owner != os.getpid():  # a forked child cannot use its parent's
            self.transport = make_transport(self.program, self.sources, self._method.settings, self._isolate)
            self._owner = os.getpid()
        try:
            return use(self.transport)
        except NeedsOwnProcessError:
            self.close()
            self._isolate = True
            return self._through_transport(use)

    def exchange(self, jobs: Sequence[Job], note_fault: Callable[[Fault], None]) -> list[Reply]:
        """Have the agents work, wherever they run. Call `confirm` once the server has used the replies."""

        def collect(transport: Transport) -> list[Reply]:
            replies: list[Reply] = []
            transport.exchange(jobs, lambda got: replies.append(got) if isinstance(got, Reply) else note_fault(got))
            return replies

        return self.momentum.blend(self._through_transport(collect))

    def call[T](self, functions: Mapping[int, Callable[[Program], T]]) -> dict[int, T]:
        """Call each agent's function on its program, wherever that agent last worked."""
        if self.transport is None and self._answers:  # by hand, in this process
            return {agent: function(self.program) for agent, function in functions.items()}
        return self._through_transport(lambda transport: transport.call(functions))

    def confirm(self, replies: Sequence[Reply]) -> None:
        """The replies count: advance the momentum, and tell the user's monitors of the episodes."""
        self.momentum.confirm()
        watched: dict[Monitor | VecMonitor, list[Reply]] = {}
        for reply in sorted(replies, key=lambda reply: reply.agent):
            for monitor in self.sources[reply.agent].monitors:
                watched.setdefault(monitor, []).append(reply)
        for monitor, own in watched.items():
            returns, lengths = np.concatenate([(reply.returns, reply.lengths) for reply in own], axis=1)
            monitors.record(monitor, returns[lengths > 0], lengths[lengths > 0].astype(np.int64))

    def _work(self, job: Job) -> Reply:
        """In this process, unless the agent's learner is in another."""
        (agent,) = job.agents
        try:
            with one_thread():
                if self.transport is None or self.program.is_stateless:
                    (result,) = self.program.work(job)
                else:
                    (result,) = self.call({agent: operator.methodcaller("work", job)})[agent]
        except NeedsOwnProcessError:
            raise ValueError("Two of these envs in one process disturb each other: give each agent its own") from None
        if isinstance(result, Fault):
            raise AgentError(f"Agent {agent} {result.cause}\n{result.traceback}", result.cause)
        return result

    def reply(self, broadcast: Broadcast, agent: int, poisons: Mapping[int, Poison], key: int | None = None) -> Reply:
        """Do one agent's work for a broadcast that came from elsewhere. `key` is as in a `Job`.

        The same broadcast again gets the same reply. Another one for the same round starts from the same momentum.
        """
        if agent not in self.sources:
            raise ValueError(f"agent={agent} must be an id from {min(self.sources)} to {max(self.sources)}")
        if broadcast.batch_size not in range(1, self._method.workload.batch_size[1] + 1):
            raise ValueError(
                f"The broadcast asks for {broadcast.batch_size} episodes: build this model with that batch_size"
            )
        vectors = {name: np.array(getattr(broadcast, name), np.float32) for name in self._method.shapes}
        for name, shape in self._method.shapes.items():
            if vectors[name].shape != shape and (name != "scaling" or len(vectors[name])):
                raise ValueError(f"The broadcast's {name} have shape {vectors[name].shape}, but this model's {shape}")
        asked = repr((broadcast.round, broadcast.group, broadcast.batch_size, tuple(broadcast.progress), key)).encode()
        digest = hashlib.sha256(b"".join([asked, *(vector.tobytes() for vector in vectors.values())])).digest()
        before, last = self.momentum.last.get(agent), self._answers.get(agent)
        if last is not None and last.reply.round == broadcast.round and last.after is before:
            if last.digest == digest:
                return copy.deepcopy(last.reply)
            before = last.before
        result = self._work(Job(broadcast._replace(**vectors), (agent,), poisons, key))  # type: ignore[arg-type]
        if before is None:
            self.momentum.last.pop(agent, None)
        else:
            self.momentum.last[agent] = before
        (reply,) = self.momentum.blend([result])
        self.confirm([reply])
        self._answers[agent] = _Answer(digest, copy.deepcopy(reply), before, self.momentum.last.get(agent))
        return copy.deepcopy(reply)

    def close(self) -> None:
        """Stop the workers and close the copies of the envs. The next round starts them again."""
        if self.transport is not None and self._owner == os.getpid():
            self.transport.close()
        self.transport, self._answers = None, {}
        self.program.close()
