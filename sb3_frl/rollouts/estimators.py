"""Estimators: each turns the rewards of `Episodes` into the weights of grad log pi, in place."""

from typing import ClassVar

import numpy as np
from pydantic import NonNegativeFloat

from sb3_frl.kernels import returns
from sb3_frl.registry import Registry, options
from sb3_frl.rollouts.episodes import Episodes


class Estimator:
    min_batch_size: ClassVar[int] = 1
    #: Whether the weights are the same in any unit of reward.
    scale_free: ClassVar[bool] = False

    def __call__(self, episodes: Episodes, gamma: float) -> None:
        returns.reward_to_go(episodes.buffer, episodes.n_times, episodes.width, episodes.lengths, gamma)
        self.weigh(episodes)

    def weigh(self, episodes: Episodes) -> None:
        """Turn reward-to-go into weights."""
        raise NotImplementedError

    def penalty_in(self, round_: int) -> float:
        return 0.0


@options
class Reinforce(Estimator):
    """The episode's discounted return minus a constant, over B (Fang et al., 2025, Eq. 2)."""

    constant: float = 0.0

    def weigh(self, episodes: Episodes) -> None:
        episodes.values[...] = episodes.alive() * ((episodes.values[0] - self.constant) / episodes.batch_size)


@options
class Gpomdp(Estimator):
    """The discounted reward-to-go, over B."""

    def weigh(self, episodes: Episodes) -> None:
        episodes.values[...] /= episodes.batch_size


@options
class Whitened(Estimator):
    """Reward-to-go standardised within each episode, over the agent's steps, as in Fan's code."""

    scale_free = True

    def weigh(self, episodes: Episodes) -> None:
        scales = np.zeros(episodes.width, np.float32)
        episodes.by_agent(scales)[...] = 1 / episodes.by_agent(episodes.lengths).sum(axis=1, keepdims=True)
        returns.standardise_episodes(episodes.buffer, episodes.n_times, episodes.width, episodes.lengths, scales)


def _standardise_times(episodes: Episodes, floor: float) -> None:
    n_agents = len(episodes.agents)
    returns.standardise_times(episodes.buffer, episodes.width, episodes.lengths, n_agents, episodes.batch_size, floor)


@options
class Baseline(Estimator):
    """Reward-to-go minus its mean at that time step, over its root mean square and the agent's steps.

    When all of an agent's episodes earn the same it sends exactly zero, so a solved task stays solved.
    """

    min_batch_size = 2
    scale_free = True

    def weigh(self, episodes: Episodes) -> None:
        _standardise_times(episodes, 0.0)


@options
class Damped(Estimator):
    """`Baseline`, except that episodes of equal length which earn nearly the same give a small update.

    With noisy rewards a solved task never gives zero, and `Baseline` would scale that noise up to full size.

    :param floor: The share of the reward-to-go below which differences are not scaled up.
    """

    floor: NonNegativeFloat = 0.2

    min_batch_size = 2
    scale_free = True

    def weigh(self, episodes: Episodes) -> None:
        _standardise_times(episodes, self.floor)


@options
class Restrained(Damped):
    """`Damped`, with a penalty on saturation: where a policy has stopped trying other actions, nothing corrects it.

    Each step adds -p x |weight| x saturation to the objective, where p = penalty / (1 + round / 40).
    With K actions, saturation = sum(max(0, largest logit - logit - 2)^2) / 2K. With a Box it is
    sum(max(0, z - 1)^2) / 2, where the mean action is z deviations outside its bounds.
    """

    penalty: NonNegativeFloat = 0.08

    def penalty_in(self, round_: int) -> float:
        return self.penalty / (1 + round_ / 40)


ESTIMATORS: Registry[Estimator] = Registry(
    "estimator", {cls.__name__.lower(): cls for cls in (Reinforce, Gpomdp, Whitened, Baseline, Damped, Restrained)}
)
