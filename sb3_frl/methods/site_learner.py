"""One site of `Federated`: its SB3 learner, its envs, and a round of training."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_frl.attacks.poison import Poison
from sb3_frl.federation import metrics
from sb3_frl.federation.messages import Broadcast, Reply
from sb3_frl.methods import learner_state
from sb3_frl.methods.base import RewardScaling, normalize
from sb3_frl.methods.experience import Poisoning, Recorder, SiteEnvError
from sb3_frl.methods.sb3_algorithms import updates_targets_by_steps
from sb3_frl.methods.sharing import SharedState
from sb3_frl.policies.normalization import moments
from sb3_frl.sources.base import EnvSource
from sb3_frl.sources.factory import close_quietly

#: What leaves a site of its learner's own log.
_LOGGED = ("train/", "rollout/exploration_rate")


@dataclass(frozen=True)
class Recipe:
    """How to build a site's learner."""

    algorithm: type[BaseAlgorithm]
    policy: type[BasePolicy]
    arguments: Mapping[str, Any]
    normalize_observations: bool | None

    def build(self, env: gym.Env | VecEnv, **overrides: Any) -> BaseAlgorithm:
        arguments = copy.deepcopy({**self.arguments, **overrides})  # SB3 edits policy_kwargs, and noise has state
        learner = self.algorithm(self.policy, env, **arguments)
        normalize(learner.policy, self.normalize_observations)
        learner.set_logger(Logger(None, []))
        return learner


class Envs:
    """The envs that one site steps together."""

    def __init__(self, source: EnvSource, count: int, rewards: RewardScaling) -> None:
        self._owned = source.can_copy
        envs: list[Any] = [source.make() for _ in range(count)] if source.can_copy else [source.env]
        self.recorders = list(map(Recorder, envs))
        self.venv: VecEnv = DummyVecEnv([lambda recorder=recorder: recorder for recorder in self.recorders])  # type: ignore[misc]
        if rewards is not None:
            options: dict[str, Any] = dict(rewards)
            variance, count_so_far = options.pop("variance", None), options.pop("count", None)
            self.venv = VecNormalize(self.venv, norm_obs=False, **options)
            if variance is not None:
                self.venv.ret_rms.var, self.venv.ret_rms.count = np.array(variance), count_so_far

    def close(self) -> None:
        for recorder in self.recorders if self._owned else []:
            close_quietly(recorder)


class SiteLearner:
    """One agent's learner. It outlives its envs, which are made anew after a fault or a change."""

    def __init__(self, recipe: Recipe, envs: Envs, local_steps: int) -> None:
        self.learner: Any = recipe.build(envs.venv)
        self.envs: Envs | None = envs
        self._shared, self._local_steps = SharedState(self.learner), local_steps
        #: The last round that it trained in.
        self._round: int | None = None
        #: Rounds between updates of the targets, or 0 if the learner sees to those itself.
        self._target_rounds = 0
        learner: Any = self.learner
        if updates_targets_by_steps(learner) and learner.target_update_interval >= local_steps:
            self._target_rounds = round(learner.target_update_interval / local_steps)
            learner.target_update_interval = sys.maxsize

    def use(self, envs: Envs) -> None:
        old, new = self.learner.get_vec_normalize_env(), envs.venv
        if old is not None and isinstance(new, VecNormalize):
            new.ret_rms = old.ret_rms
        self.learner.set_env(new)
        self.envs = envs
        self._abandon_episodes()

    def _abandon_episodes(self) -> None:
        """Begin anew. The buffer takes the running episodes as cut short, so that nothing looks past their ends."""
        self.learner._last_obs, buffer = None, getattr(self.learner, "replay_buffer", None)
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = self.learner.env
            with warnings.catch_warnings(action="ignore"):
                buffer.truncate_last_trajectory()
        elif buffer is not None and buffer.handle_timeout_termination and buffer.size():
            running = buffer.dones[buffer.pos - 1] == 0
            buffer.dones[buffer.pos - 1, running] = buffer.timeouts[buffer.pos - 1, running] = 1

    def _receive(self, broadcast: Broadcast) -> None:
        """Targets that change once a round or less come from the shared networks, in the same rounds everywhere."""
        self._shared.receive(broadcast)
        if self._round is None:
            self._shared.reset_targets()
        elif self._target_rounds and broadcast.round // self._target_rounds != self._round // self._target_rounds:
            self._shared.update_targets(self.learner.tau)
        self._round = broadcast.round

    def train(self, agent: int, broadcast: Broadcast, seed: int, poison: Poison | None) -> Reply:
        learner, n_steps = self.learner, self._local_steps
        assert self.envs is not None
        if learner._last_obs is None:
            learner.env.seed(seed)
        learner.action_space.seed(seed)
        self._receive(broadcast)
        first, (start, end), recorders = learner.num_timesteps, broadcast.progress, self.envs.recorders

        def follow_the_federation(num_timesteps: int, total_timesteps: int) -> None:
            """Schedules run once over the whole training, not once for each round."""
            learner._current_progress_remaining = start + (end - start) * min((num_timesteps - first) / n_steps, 1)

        learner._update_current_progress_remaining = follow_the_federation
        for index, recorder in enumerate(recorders):
            recorder.begin_round(poison or Poison(), seed + index)
        callback = None if poison is None else Poisoning(poison, recorders, seed)
        learner.learn(n_steps, callback, log_interval=None, reset_num_timesteps=False)

        ended = [episode for recorder in recorders for episode in recorder.episodes][:n_steps]
        episodes = np.zeros((2, n_steps), np.float32)
        episodes[:, : len(ended)] = np.transpose(ended)
        update = self._shared.flat.read() - broadcast.parameters
        values = [each for recorder in recorders for each in recorder.values][:n_steps]
        logged = {tag: value for tag, value in learner.logger.name_to_value.items() if tag.startswith(_LOGGED)}
        reply = Reply(agent, broadcast.round, update, learner.num_timesteps - first, *episodes)
        packed = dict(metrics.pack(logged, values))
        reply = reply._replace(metrics=packed | {tag: np.nan for tag in logged if tag not in packed})  # one size
        if not len(broadcast.scaling):
            return reply
        return reply._replace(moments=moments(np.concatenate([row for each in recorders for row in each.features])))

    def state_dict(self) -> dict[str, Any]:
        """All that the next round depends on, as tensors, numbers and text."""
        playing = self.envs is not None and self.learner._last_obs is not None
        episodes = [recorder.running_episode() for recorder in self.envs.recorders] if self.envs and playing else None
        return {"round": self._round, "learner": learner_state.read(self.learner), "episodes": episodes}

    def load_state_dict(self, state: Mapping[str, Any], may_replay: bool) -> bool:
        """Returns whether the site is just as it was. If not, it has all but its running episodes.

        :param may_replay: The env repeats itself, so playing an episode's actions again brings it to where it was.
        """
        assert self.envs is not None
        self._round, episodes = state["round"], state["episodes"]
        learner_state.write(self.learner, state["learner"])
        if episodes is not None and may_replay:
            with contextlib.suppress(SiteEnvError):
                if all(each.replay(episode) for each, episode in zip(self.envs.recorders, episodes, strict=True)):
                    return True
        self._abandon_episodes()
        return episodes is None

    def close_envs(self) -> None:
        if self.envs is not None:
            self.envs.close()
        self.envs = None
