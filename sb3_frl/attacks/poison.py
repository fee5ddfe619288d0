"""Data poisoning, defined once for both algorithms and all engines."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

#: Takes a value and a keyed generator, and returns the poisoned value.
Change = Callable[[np.ndarray, np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Affine:
    """observation x scale + offset, with a number or one value for each feature. The compiled engine can run it."""

    scale: ArrayLike = 1.0
    offset: ArrayLike = 0.0

    def __call__(self, observation: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return observation * np.asarray(self.scale, np.float32) + np.asarray(self.offset, np.float32)


@dataclass(frozen=True, kw_only=True)
class Poison:
    """How an agent corrupts its own experience. It then learns from the corrupted experience, and reports faithfully.

    :param observations: Changes one observation before the policy sees it.
    :param actions: Changes one action, which the agent both takes and records as its own. ``"random"`` is uniformly
        random; ``"zero"`` is the first discrete action, or the allowed vector nearest zero.
    :param rewards: Changes the vector of one episode's rewards.
    """

    observations: Change | None = None
    actions: Literal["random", "zero"] | Change | None = None
    rewards: Change | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (value is None or callable(value) or (name == "actions" and value in ("random", "zero"))):
                names = '"random", "zero" or ' if name == "actions" else ""
                raise ValueError(f"Poison's {name} must be {names}a function of (value, generator), not {value!r}")

    @property
    def is_compilable(self) -> bool:
        """Whether no Python has to run between two steps."""
        return not callable(self.actions) and (self.observations is None or type(self.observations) is Affine)

    def check(self, observation: np.ndarray, action: np.ndarray) -> None:
        """Try each part on an example, so that a mistake does not pass for a fault of the attackers' envs."""
        for name, example in {"observations": observation, "actions": action, "rewards": np.arange(3.0)}.items():
            if callable(change := getattr(self, name)):
                try:
                    shape = _shape(change(example, np.random.default_rng(0)))
                except Exception as error:
                    raise ValueError(f"Poison's {name} fails on a value of shape {_shape(example)}: {error}") from error
                if shape != _shape(example):
                    raise ValueError(f"Poison's {name} must keep the shape {_shape(example)}, and not give {shape}")


def _shape(value: ArrayLike | dict[str, ArrayLike]) -> object:
    return {key: np.shape(part) for key, part in value.items()} if isinstance(value, dict) else np.shape(value)
