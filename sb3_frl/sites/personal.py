"""Personal policies: a site tunes the shared policy on its own env, and keeps the result only if it is better there.

It needs no server, and sends nothing.
"""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.policies import BasePolicy

from sb3_frl import rng
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.evaluation import site_return
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.methods.base import Job, Method, Program, RewardScaling
from sb3_frl.methods.learners import PolicyLearner
from sb3_frl.policies.isolation import one_thread, seeded
from sb3_frl.sites.momentum import Momentum
from sb3_frl.sources.base import EnvSource

#: The settings of a site that trains by itself.
_ALONE = {
    "aggregator": "fedavg",
    "aggregator_kwargs": None,
    "attack": None,
    "attack_kwargs": None,
    "n_byzantine": None,
    "placement": "random",
    "server_env": None,
    "verbose": 0,
}
#: The latest training episodes by which parameters are ranked.
_WINDOW = 16
#: In shared deviations: the shift or spread above which, and the spread below which, a site reads a feature in another
#: range. The first pair leaves no doubt. The second counts only if a test shows that it helps.
_FOREIGN = (5.0, 0.04), (2.0, 0.6)


class TuningError(RuntimeError):
    """A site's training failed. Its argument is the `Fault`."""

    def __str__(self) -> str:
        return "Agent {} {}\n{}".format(*self.args[0])


class Personalization(NamedTuple):
    """What a site found. The returns are means over the same test episodes, and NaN if its env failed."""

    #: Whether the tuned policy was better, and was kept.
    kept: bool
    shared_return: float
    tuned_return: float


class Tuned(NamedTuple):
    #: The parameters and scaling that the site keeps, if they are not the shared policy's.
    own: Broadcast | None
    personalization: Personalization


def _refitted(scaling: np.ndarray, moments: np.ndarray, far: float, narrow: float) -> np.ndarray:
    """The scaling, with the site's own mean and deviation for each feature that it reads in another unit or range."""
    shift, gain, clip = scaling
    mean, deviation = moments[0], np.sqrt(moments[1])
    spread = np.where(deviation > 0, deviation * gain, 1.0)
    foreign = (np.abs(mean - shift) * gain > far) | (spread > far) | (spread < narrow)
    foreign &= np.isfinite(clip) & (spread > 0)  # an untrained policy has no scaling to correct
    return np.where(foreign, [mean, gain / np.where(foreign, spread, 1.0), clip], scaling).astype(np.float32)


def _work(program: Program, sent: Broadcast) -> Reply:
    (result,) = program.work(Job(sent, sent.agents, {}))
    if isinstance(result, Fault):
        raise TuningError(result)
    return result


class Tuner:
    """It can be sent to wherever an env is.

    :param shared: The last broadcast of each group, in order. The shared policy is their vote.
    :param n_rounds: Rounds of the work that a site does in the federation.
    :param n_episodes: Test episodes for each of the two policies.
    """

    def __init__(
        self,
        method: Method,
        shared: Sequence[Broadcast],
        seed: int,
        n_rounds: int = 100,
        n_episodes: int = 20,
        rewards: RewardScaling = None,
    ) -> None:
        for name, count in (("n_rounds", n_rounds), ("n_episodes", n_episodes)):
            if not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(f"{name}={count!r} must be a whole number, and at least 1")
        settings = dataclasses.replace(method.settings, **_ALONE)  # type: ignore[arg-type]
        self._method_class = type(method)
        self._arguments = settings, method.policy_class, method.observation_space, method.action_space
        self._shared, self._seed, self._rewards = shared, rng.key(seed, "personal"), rewards
        self._n_rounds, self._n_episodes = n_rounds, n_episodes

    def _method(self) -> Method:
        return self._method_class(*self._arguments)  # type: ignore[call-arg]

    @staticmethod
    def _learner(method: Method, broadcast: Broadcast) -> PolicyLearner:
        with seeded(0):
            learner = method.make_learner()
        learner.receive(broadcast)
        return learner

    def _policy(self, method: Method, own: Broadcast | None) -> BasePolicy:
        sent = self._shared if own is None else [own]
        members = [self._learner(method, broadcast).policy for broadcast in sent]
        return members[0] if len(members) == 1 else EnsembleVotingPolicy(members, method.settings.vote)

    def _program(self, method: Method, source: EnvSource, agent: int) -> contextlib.AbstractContextManager[Program]:
        return contextlib.closing(method.make_program({agent: source}, self._seed, self._rewards))

    def _starts(self, method: Method, source: EnvSource, agent: int, group: int) -> list[Broadcast]:
        """The shared parameters, with each scaling that the site's readings in one round speak for."""
        sent = self._shared[group]._replace(agents=(agent,), batch_size=method.workload.batch_size[1], round=0)
        if not len(sent.scaling):
            return [sent]
        with self._program(method, source, agent) as program:
            moments = _work(program, sent).moments
        scalings = (_refitted(sent.scaling, moments, *limits) for limits in _FOREIGN)
        return list({each.tobytes(): sent._replace(scaling=each) for each in scalings}.values())

    def _train(self, method: Method, source: EnvSource, agent: int, sent: Broadcast) -> list[Broadcast]:
        """The last parameters and, if they are others, those with the best training episodes."""
        learner, momentum = self._learner(method, sent), Momentum(method.momentum)
        returns: deque[float] = deque(maxlen=max(_WINDOW, sent.batch_size))
        best, best_return, best_round = sent, -np.inf, self._n_rounds - 1
        with self._program(method, source, agent) as program:
            for round_ in range(self._n_rounds):
                progress = 1 - round_ / self._n_rounds, 1 - (round_ + 1) / self._n_rounds
                sent = sent._replace(round=round_, parameters=learner.parameters(), progress=progress)
                result = _work(program, sent)
                returns.extend(result.returns[result.lengths > 0].tolist())
                if returns and (recent := sum(returns) / len(returns)) >= best_return:
                    best, best_return, best_round = sent, recent, round_
                (reply,) = momentum.blend([result])
                momentum.confirm()
                learner.ascend(reply.update.astype(np.float64), sent)
        return [sent._replace(parameters=learner.parameters()), *([best] if best_round < self._n_rounds - 1 else [])]

    def tune(self, source: EnvSource, agent: int, group: int = 0) -> Tuned:
        """Train from the group's parameters in this process, and test the result against the shared policy."""
        method = self._method()

        def score(own: Broadcast | None, n_episodes: int, purpose: str) -> float:
            policy, horizon = self._policy(method, own), getattr(method.settings, "horizon", None)
            return site_return(policy, source, n_episodes, rng.seed(self._seed, purpose, agent), horizon)

        def best(choices: list[Broadcast]) -> Broadcast:
            if len(choices) == 1:
                return choices[0]
            return max(choices, key=lambda each: score(each, -(-self._n_episodes // 2), "choice"))

        with one_thread():
            tuned = best(self._train(method, source, agent, best(self._starts(method, source, agent, group))))
            # Other episodes than those that chose it, in which it may only have been lucky.
            shared_return, tuned_return = (score(each, self._n_episodes, "test") for each in (None, tuned))
        kept = tuned_return > shared_return
        return Tuned(tuned if kept else None, Personalization(kept, shared_return, tuned_return))

    def policy(self, tuned: Tuned) -> BasePolicy:
        """A new policy with what the site keeps. Its attribute ``personalization`` says what the site found."""
        policy = self._policy(self._method(), tuned.own)
        policy.set_training_mode(False)
        policy.personalization = tuned.personalization  # type: ignore[assignment]
        return policy
