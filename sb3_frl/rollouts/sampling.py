"""Actions as a function of a network's outputs and of noise, so that each episode can bring its own noise."""

import numpy as np
from gymnasium import spaces

from sb3_frl.wrappers import zero_action


class Sampler:
    """Actions are (samples, components) and discrete ones count from 0, as SB3's distributions have them."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space

    def noise(self, generator: np.random.Generator, count: int) -> np.ndarray:
        raise NotImplementedError

    def sample(self, outputs: np.ndarray, deviation: np.ndarray | None, noise: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def uniform(self, noise: np.ndarray) -> np.ndarray:
        """Uniformly random actions from the same noise."""
        return self.sample(np.zeros_like(noise), None, noise)

    def restricted(self, noise: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """The noise with which only allowed actions are drawn."""
        raise NotImplementedError

    def constant(self) -> np.ndarray | int:
        return 0

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        return actions.reshape(len(actions), *self.space.shape or ()).astype(self.space.dtype)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """One action, as the env takes it, in the form that is recorded."""
        return np.ravel(np.asarray(action) - getattr(self.space, "start", 0))


class _Categorical(Sampler):
    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__(space)
        ends = np.cumsum(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        self._parts = [slice(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]
        self._start = space.start

    def noise(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.gumbel(size=(count, self._parts[-1].stop))

    def sample(self, outputs: np.ndarray, deviation: np.ndarray | None, noise: np.ndarray) -> np.ndarray:
        scores = outputs + noise
        if len(self._parts) == 1:
            return scores.argmax(axis=1, keepdims=True)
        return np.stack([scores[:, part].argmax(axis=1) for part in self._parts], axis=1)

    def restricted(self, noise: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return np.where(masks, noise, -np.inf)

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        return super().for_env(actions) + self._start


class _Bernoulli(Sampler):
    def noise(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.logistic(size=(count, int(np.prod(self.space.shape or ()))))

    def sample(self, outputs: np.ndarray, deviation: np.ndarray | None, noise: np.ndarray) -> np.ndarray:
        return (outputs + noise > 0).astype(np.float32)

    def restricted(self, noise: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return np.where(masks[:, 0::2], np.where(masks[:, 1::2], noise, -np.inf), np.inf)


class _Gaussian(Sampler):
    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self._low, self._high = space.low.ravel(), space.high.ravel()

    def noise(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.standard_normal((count, len(self._low)), np.float32)

    def sample(self, outputs: np.ndarray, deviation: np.ndarray | None, noise: np.ndarray) -> np.ndarray:
        return outputs + deviation * noise

    def uniform(self, noise: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        return self._low + (self._high - self._low) * ndtr(noise)

    def constant(self) -> np.ndarray:
        return zero_action(self.space).ravel()

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        return super().for_env(np.fmin(np.fmax(actions, self._low), self._high))  # also keeps NaN out of the env


def make_sampler(space: spaces.Space) -> Sampler:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _Categorical(space)
    return _Gaussian(space) if isinstance(space, spaces.Box) else _Bernoulli(space)
