"""A ``VecNormalize``'s statistics as the scaling with which a policy normalises observations itself."""

import numpy as np
from gymnasium import spaces

from sb3_frl.policies.portable import vector_parts
from sb3_frl.sources.normalizers import FixedStatistics


def as_scaling(statistics: FixedStatistics, space: spaces.Space) -> np.ndarray:
    """(3, k): the shift, gain and clip. They leave the keys of a Dict that have no statistics as they are."""
    parts = vector_parts(space)
    scaling = np.float32([[0], [1], [np.inf]]).repeat(max((part.stop for part in parts.values()), default=0), axis=1)  # type: ignore[arg-type]
    for key, (_, mean, variance) in statistics.parts.items():
        if key not in parts or mean.shape != (space[key] if key else space).shape:  # type: ignore[index]
            raise ValueError(
                f"A policy cannot take over these statistics, of shape {mean.shape}: that needs vector observations "
                "of that shape, and no VecFrameStack above the VecNormalize. Keep both wrappers around the env"
            )
        scaling[:2, parts[key]] = mean.ravel(), 1 / np.sqrt(variance.ravel() + statistics.epsilon)
        scaling[2, parts[key]] = statistics.clip
    return scaling
