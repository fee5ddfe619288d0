"""Reward-to-go and its normalisations, in place on a flattened (T, `width`) array with a spare vector at its end.

`lengths` is float32 and has the same spare vector. An agent's episodes are `batch_size` neighbouring columns.
Sums run from an agent's own first column, so they do not depend on where in the array that is.
"""

import math
from typing import Any

import numpy as np

from sb3_frl.kernels.jit import inline, kernel
from sb3_frl.kernels.simd import NARROW, fill, if_less, load_narrow, maximum, square_root, store, total

_LANE_NUMBERS = np.arange(NARROW, dtype=np.float32)
#: Or a large constant in the rewards would shrink updates below Adam's epsilon, and stop learning.
MOST_DAMPING = 100.0


@kernel
def reward_to_go(values: Any, n_times: int, width: int, lengths: Any, gamma: float) -> None:
    """Discounted sums of the rewards still to come, and zero after an episode's end."""
    for t in range(n_times - 1, -1, -1):
        for e in range(0, width, NARROW):
            ahead = load_narrow(values, t * width + e)
            if t < n_times - 1:
                ahead += gamma * load_narrow(values, (t + 1) * width + e)
            store(values, t * width + e, if_less(t, load_narrow(lengths, e), ahead, 0.0))


@kernel
def standardise_episodes(values: Any, n_times: int, width: int, lengths: Any, scales: Any) -> None:
    """Give each episode mean 0 and sample deviation `scales`; all zeros if it has no spread."""
    for e in range(0, width, NARROW):
        length, first = load_narrow(lengths, e), load_narrow(values, e)
        mean = squares = fill(first, 0.0)
        for t in range(n_times):
            mean += if_less(t, length, load_narrow(values, t * width + e) - first, 0.0)
        mean = first + mean / maximum(length, 1.0)
        for t in range(n_times):
            centred = if_less(t, length, load_narrow(values, t * width + e) - mean, 0.0)
            squares += centred * centred
        scale = if_less(0.0, squares, load_narrow(scales, e) * square_root((length - 1.0) / squares), 0.0)
        for t in range(n_times):
            store(values, t * width + e, if_less(t, length, (load_narrow(values, t * width + e) - mean) * scale, 0.0))


@inline
def _own_lengths(lengths: Any, e: int, stop: int) -> Any:
    """The lengths from column e on, and zero from `stop` on, where another agent's columns begin."""
    return if_less(load_narrow(_LANE_NUMBERS, 0), stop - e, load_narrow(lengths, e), 0.0)


@kernel
def standardise_times(values: Any, width: int, lengths: Any, n_agents: int, batch_size: int, floor: float) -> None:
    """For each agent: subtract each time step's mean, then divide by the root mean square and the number of steps.

    If its episodes are equally long, that root mean square counts as at least `floor` times the one of the means.
    """
    for start in range(0, n_agents * batch_size, batch_size):
        stop, longest, n_steps = start + batch_size, start, 0.0
        for e in range(start, stop):
            n_steps += lengths[e]
            if lengths[e] > lengths[longest]:
                longest = e
        zero = fill(load_narrow(lengths, 0), 0.0)
        squares, levels = zero, 0.0
        for t in range(int(lengths[longest])):
            # Differences to one living episode: where all are equal, the result is exactly zero.
            reference, sums, alive = values[t * width + longest], zero, zero
            for e in range(start, stop, NARROW):
                length = _own_lengths(lengths, e, stop)
                sums += if_less(t, length, load_narrow(values, t * width + e) - reference, 0.0)
                alive += if_less(t, length, 1.0, 0.0)
            mean = total(sums) / total(alive)
            levels += total(alive) * (np.float64(reference) + mean) ** 2
            for e in range(start, stop, NARROW):
                length, value = _own_lengths(lengths, e, stop), load_narrow(values, t * width + e)
                centred = if_less(t, length, value - reference - mean, 0.0)
                squares += centred * centred
                store(values, t * width + e, if_less(t, length, centred, value))
        if total(squares) != 0:
            least = floor**2 * levels if n_steps == batch_size * np.float64(lengths[longest]) else 0.0
            least = min(least, MOST_DAMPING**2 * total(squares))
            scale = 1 / math.sqrt(max(total(squares), least) * n_steps)
            for t in range(int(lengths[longest])):
                for e in range(start, stop, NARROW):
                    value = load_narrow(values, t * width + e)
                    store(values, t * width + e, if_less(t, _own_lengths(lengths, e, stop), value * scale, value))
