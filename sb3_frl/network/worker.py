"""A site's work: terms in, then a task in and a result out, and at last the model. It knows nothing of HTTP."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.environment import policy_spaces
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.federation.messages import Broadcast, Reply
from sb3_frl.federation.metrics import MOST_NAMES
from sb3_frl.methods.sb3_algorithms import SHARED_COUNTS
from sb3_frl.network import protocol, terms
from sb3_frl.network.journal import Journal
from sb3_frl.network.protocol import Layout, Result, Task, Terms
from sb3_frl.network.terms import Limits
from sb3_frl.sites import Sites
from sb3_frl.sites.momentum import Momentum
from sb3_frl.sources import make_source
from sb3_frl.sources.base import SiteEnv, SpacesOnly

JOURNAL = "momentum.npy"


class _Episodes:
    """Holds episodes back until there are three, since the mean and deviation of fewer give each return away."""

    def __init__(self) -> None:
        self._returns: list[float] = []
        self._lengths: list[float] = []
        self._values: dict[str, list[float]] = {}

    def summary(self, reply: Reply) -> dict[str, Any]:
        played = (reply.lengths > 0) & np.isfinite(reply.returns)
        self._returns += reply.returns[played].tolist()
        self._lengths += reply.lengths[played].tolist()
        latest = {}
        for name, values in reply.metrics.items():
            if isinstance(values, np.ndarray):
                self._values.setdefault(name, []).extend(values[np.isfinite(values)].tolist())
            elif math.isfinite(values):
                latest[name] = values
        if (count := len(self._returns)) < 3:
            return {"metrics": latest}
        means = {"mean_return": math.fsum(self._returns) / count, "mean_length": math.fsum(self._lengths) / count}
        means["return_deviation"] = statistics.pstdev(self._returns)
        ready = [key for key, values in self._values.items() if len(values) >= 2][: MOST_NAMES - len(latest)]
        episode_means = {key: statistics.fmean(self._values.pop(key)) for key in ready}
        self._returns, self._lengths = [], []
        return {"n_episodes": count, **means, "episode_means": episode_means, "metrics": latest}


def _layout(model: FederatedAlgorithm) -> Layout:
    return {
        name: (each.numpy(force=True).dtype, tuple(each.shape)) for name, each in terms.trained_tensors(model).items()
    }


class Worker:
    """The env, the learner and its buffers last from round to round, and through a restart of the server."""

    terms: Terms
    #: The most bytes of arrays that the server has reason to send.
    payload_bytes: int

    def __init__(
        self, agent: int, env: SiteEnv, folder: Path, limits: Limits, custom_objects: Mapping[str, Any], device: str
    ) -> None:
        if isinstance(env, VecEnv):
            raise ValueError("A site takes one env, and makes the copies that it needs: pass a factory, not a VecEnv")
        self._agent, self._limits, self._custom_objects, self._device = agent, limits, custom_objects, device
        self._source = make_source(env)
        self._spaces = SpacesOnly(*policy_spaces(env, [self._source]))
        self._folder, self._episodes = folder, _Episodes()
        self._sites: Sites | None = None
        self._last: tuple[Result, bytes] | None = None
        self._beta = 0.0

    def _build(self, offered: Terms, arguments: Mapping[str, Any]) -> FederatedAlgorithm:
        return terms.build(offered, arguments, self._spaces, self._limits, self._device)

    def accept(self, offered: Terms) -> None:
        """Get ready for tasks under these terms, or raise ValueError."""
        if self._sites is not None and offered == self.terms:
            return
        try:
            arguments = terms.read(
                offered, self._spaces, self._source.info.time_limit, self._limits, self._custom_objects
            )
            scheduled = terms.with_schedules(arguments, offered)
            if self._sites is not None and _without_rate(offered) == _without_rate(self.terms):
                self._model.learning_rate = scheduled["learning_rate"]
                self._sites.update()
            else:
                self.close()
                self._model: FederatedAlgorithm = self._build(offered, scheduled)
                momentum, rewards = Momentum(lambda _: self._beta), offered.rewards
                self._sites = Sites(self._model.method, {self._agent: self._source}, 0, momentum, rewards)  # type: ignore[arg-type]
                self._sites.program.warm_up()
                self._journal: Journal = Journal(self._folder / JOURNAL, self._model.learners[0].flat.size)
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"The server's settings make no sense ({error!r}): use its version of sb3-frl") from error
        self.terms, self._arguments = offered, arguments
        self._task_layout = {name: (np.dtype("f4"), shape) for name, shape in self._model.method.shapes.items()}
        self.payload_bytes = max(map(protocol.most_bytes, (self._task_layout, _layout(self._model))))

    def work(self, task: Task, payload: bytes) -> tuple[Result, bytes]:
        """The same task again, after a lost connection, gets the same result. Raises `AgentError` if the env fails."""
        assert self._sites is not None
        if self._last is not None and self._last[0].ticket == task.ticket:
            return self._last
        arrays, agent, momentum = protocol.unpack_arrays(payload, self._task_layout), self._agent, self._sites.momentum
        broadcast = Broadcast(
            task.round, task.group, (agent,), batch_size=task.batch_size, progress=task.progress, **arrays
        )
        before = self._journal.rewind(task.last_used)
        self._beta, self._last, momentum.last = task.momentum, None, {} if before is None else {agent: before}
        reply = self._sites.reply(broadcast, agent, {}, task.key)
        if momentum.last.get(agent) is not before:
            self._journal.add(task.round, momentum.last[agent])
        moments = reply.moments if len(reply.moments) else np.full((2, broadcast.scaling.shape[-1]), np.nan)
        result = Result(agent=agent, ticket=task.ticket, n_steps=int(reply.n_steps), **self._episodes.summary(reply))
        self._last = (
            result,
            protocol.pack_arrays({"update": reply.update.astype("f4"), "moments": moments.astype("f8")}),
        )
        return self._last

    def finished_model(self, rounds: int, payload: bytes) -> FederatedAlgorithm:
        model = self._build(self.terms, self._arguments)
        arrays = protocol.unpack_arrays(payload, _layout(model))
        for name, tensor in terms.trained_tensors(model).items():
            tensor.detach().copy_(th.tensor(arrays[name]))
        model.server.round = rounds
        model.env_recipe = EnvRecipe(env_id=self._source.env_id) if self._source.env_id else None
        for group in model.server.groups:
            group.round = rounds
        return model

    def close(self) -> None:
        if self._sites is not None:
            self._sites.close()
        self._sites = None


def _without_rate(offered: Terms) -> dict[str, Any]:
    """All that cannot change without new learners. A site keeps the counts that it has when others join."""
    rate = {"learning_rate": True}
    settings: dict[str, Any] = rate | {"algorithm_kwargs": set(SHARED_COUNTS)}
    return offered.model_dump(exclude={"digest": True, "settings": settings, "schedules": rate})
