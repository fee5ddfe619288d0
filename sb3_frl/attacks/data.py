"""Data poisoning: the attackers corrupt their experience and then report on it faithfully."""

from sb3_frl.attacks.base import Attack
from sb3_frl.registry import options


@options
class RandomAction(Attack):
    """Act uniformly at random."""

    conduct = "random_action"


@options
class ConstantAction(Attack):
    """Always take action 0, or the zero vector. Fan's code runs this under the name "random action"."""

    conduct = "constant_action"


@options
class RewardFlip(Attack):
    """Negate the rewards."""

    conduct = "reward_flip"


@options
class RewardShuffle(Attack):
    """Shuffle the rewards within each episode."""

    conduct = "reward_shuffle"
