"""Data poisoning: the attackers corrupt their experience and then report on it faithfully."""

import numpy as np

from sb3_frl.attacks.base import Attack
from sb3_frl.attacks.poison import Poison
from sb3_frl.registry import options


def _flipped(rewards: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return -rewards


def _shuffled(rewards: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return generator.permutation(rewards)


@options
class RandomAction(Attack):
    """Act uniformly at random."""

    poison = Poison(actions="random")


@options
class ConstantAction(Attack):
    """Always take action 0, or the zero vector. Fan's code runs this under the name "random action"."""

    poison = Poison(actions="zero")


@options
class RewardFlip(Attack):
    """Negate the rewards."""

    poison = Poison(rewards=_flipped)


@options
class RewardShuffle(Attack):
    """Shuffle the rewards within each episode."""

    poison = Poison(rewards=_shuffled)
