"""The law of the action, given the network's outputs: softmax for Discrete actions, Gaussian for Box actions.

A Gaussian's log deviations are the first parameters, so ``shape[2]`` is its number of components, or 0 for softmax.
`keys` holds each lane's key for this step. A component's draws lie 2^32 outputs after those of the one before.
"""

import math
from typing import Any

from sb3_frl.kernels.functions import clip, exp, lane_uniforms, normal, random_bits, sigmoid
from sb3_frl.kernels.jit import helper, inline
from sb3_frl.kernels.lanes import row, set_row
from sb3_frl.kernels.mlp import through
from sb3_frl.kernels.simd import LANES, fill, floor, if_less, load, maximum, minimum, store, total

#: The policy's draw, and two for each of the two overrides.
DRAWS_PER_STEP = 8
#: Where saturation begins: a logit this far below the largest, or a mean this many deviations outside the bounds.
FREE_GAP, FREE_DEVIATIONS = 2.0, 1.0


@inline
def _softmax_terms(units: Any, outputs: int, stride: int, count: int) -> Any:
    """The largest logit m, and the sum of exp(logit - m)."""
    largest = load(units, outputs)
    for i in range(1, count):
        largest = maximum(largest, load(units, outputs + i * stride))
    sums = fill(largest, 0.0)
    for i in range(count):
        sums += exp(load(units, outputs + i * stride) - largest)
    return largest, sums


@inline
def sample(
    shape: Any, deviations: Any, units: Any, outputs: int, keys: Any, alive: int, draws: Any, action: Any
) -> None:
    """Write the rows of `action`. The bits of `alive` tell which lanes need one."""
    count = shape[len(shape) - 1]
    if shape[2]:
        for i in range(count):
            for lane in range(LANES):
                if alive >> lane & 1:
                    draws[lane] = normal(random_bits(keys[lane], i << 32))
            set_row(action, i, load(units, outputs + i * LANES) + deviations[i] * load(draws, 0))
    elif count == 2:
        second = sigmoid(load(units, outputs + LANES) - load(units, outputs))
        set_row(action, 0, if_less(lane_uniforms(keys, 0), second, 1.0, 0.0))
    else:
        largest, sums = _softmax_terms(units, outputs, LANES, count)
        rest, chosen = lane_uniforms(keys, 0) * sums, fill(sums, 0.0)
        for i in range(count - 1):
            rest -= exp(load(units, outputs + i * LANES) - largest)
            chosen += if_less(0.0, rest, 1.0, 0.0)
        set_row(action, 0, chosen)


@helper
def override(shape: Any, bounds: Any, rule: Any, keys: Any, counter: int, action: Any) -> None:
    """Replace actions. The rows of `rule`: the probability of that, 1 to draw uniformly, and else the action."""
    chance = lane_uniforms(keys, counter + 1)
    for i in range(bounds.shape[1]):
        u, low, high = lane_uniforms(keys, counter + (i << 32)), bounds[0, i], bounds[1, i]
        if shape[2]:
            random = (2.0 * u - 1.0) * (0.5 * high - 0.5 * low) + (0.5 * high + 0.5 * low)
        else:
            random = minimum(high, floor(u * (high + 1.0)))
        forced = if_less(0.0, row(rule, 1), random, row(rule, 2 + i))
        set_row(action, i, if_less(chance, row(rule, 0), forced, row(action, i)))


@inline
def _too_low(logit: Any, largest: Any) -> Any:
    return maximum(largest - logit - FREE_GAP, 0.0)


@inline
def differentiate(
    parameters: Any, shape: Any, units: Any, outputs: int, tile: Any, stride: int, samples: int, gradient: Any
) -> None:
    """Turn the outputs into the derivatives of weight x log pi - penalty x |weight| x saturation.

    Those of the log deviations are added to `gradient`. The rows of `tile.extras` are the weights, then the actions.
    """
    count, activation, extras, penalty = shape[len(shape) - 1], shape[1], tile.extras, tile.penalty
    if shape[2]:
        for i in range(count):
            precision, at = math.exp(-2.0 * parameters[i]), outputs + i * stride
            margin = FREE_DEVIATIONS * math.exp(parameters[i])
            low, high = tile.bounds[0, i] - margin, tile.bounds[1, i] + margin
            for s in range(0, samples, LANES):
                weight, mean = load(extras, s), load(units, at + s)
                error = load(extras, (1 + i) * stride + s) - mean
                delta = weight * error - penalty * abs(weight) * (mean - clip(mean, low, high))
                store(units, at + s, through(delta * precision, mean, activation))
                gradient[i] += total(weight * (error * error * precision - 1.0))
        return
    for s in range(0, samples, LANES):
        weight, action, at = load(extras, s), load(extras, stride + s), outputs + s
        pull = abs(weight) * (penalty / count)
        if count == 2:
            first, second = load(units, at), load(units, at + stride)
            gap = second - first
            delta = weight * (action - sigmoid(gap)) - pull * (gap - clip(gap, -FREE_GAP, FREE_GAP))
            store(units, at, through(-delta, first, activation))
            store(units, at + stride, through(delta, second, activation))
        else:
            largest, sums = _softmax_terms(units, at, stride, count)
            share, lifts = weight / sums, fill(sums, 0.0)
            for i in range(count):
                lifts += _too_low(load(units, at + i * stride), largest)
            for i in range(count):
                logit = load(units, at + i * stride)
                delta = if_less(abs(action - i), 0.5, weight, 0.0) - share * exp(logit - largest)
                delta += pull * if_less(logit, largest, _too_low(logit, largest), -lifts)
                store(units, at + i * stride, through(delta, logit, activation))
