"""Whole episodes and their policy gradient, for the compiled engine.

Axes: T time, E episodes (an agent's are neighbours), padded to whole vectors.
``tape`` is (E / LANES, T, 5, LANES), flattened: the observation and the action of each step.
``setup`` is (SETUP_ROWS, E), flattened: what may differ between episodes.
"""

import math
from typing import Any

import numpy as np

from sb3_frl.kernels.dynamics import CARTPOLE, PENDULUM_MAX_ACTION, RESET_SPREAD, step
from sb3_frl.kernels.functions import normal, random_bits, sigmoid, uniform
from sb3_frl.kernels.jit import helper, inline, kernel
from sb3_frl.kernels.mlp import backward, forward, through
from sb3_frl.kernels.simd import (
    LANES,
    NARROW,
    fill,
    if_less,
    load,
    load_narrow,
    store,
    store_where,
    total,
)

#: Rows of ``setup``. An override takes three: its probability, 1 if it draws at random, and else its action.
#: The agent's override changes the action that is recorded; the env's changes only the one that is executed.
HORIZON, PHYSICS, AGENT_OVERRIDE, ENV_OVERRIDE, SETUP_ROWS = 0, 1, 7, 10, 13
TAPE_ROWS = 5

#: Samples of one gradient pass, and the row length that leaves room for the vector that overshoots them.
TILE = 256
TILE_STRIDE = TILE + LANES + NARROW

_DRAWS_PER_STEP = 8
_LANE_NUMBERS = np.arange(NARROW, dtype=np.float32)


@inline
def _tape_offset(t: int, e: int, horizon: int) -> int:
    return ((e - e % LANES) * horizon + t * LANES) * TAPE_ROWS + e % LANES


@inline
def _uniforms(keys: Any, counter: int, draws: Any) -> Any:
    for lane in range(LANES):
        draws[lane] = uniform(random_bits(keys[lane], counter))
    return load(draws, 0)


@helper
def _override(task: int, action: Any, setup: Any, at: int, width: int, keys: Any, counter: int, draws: Any) -> Any:
    u = _uniforms(keys, counter, draws)
    random = if_less(u, 0.5, 0.0, 1.0) if task == CARTPOLE else (2.0 * u - 1.0) * PENDULUM_MAX_ACTION
    forced = if_less(0.0, load(setup, at + width), random, load(setup, at + 2 * width))
    return if_less(_uniforms(keys, counter + 1, draws), load(setup, at), forced, action)


@inline
def _physics(setup: Any, at: int, width: int) -> Any:
    return (
        load(setup, at),
        load(setup, at + width),
        load(setup, at + 2 * width),
        load(setup, at + 3 * width),
        load(setup, at + 4 * width),
        load(setup, at + 5 * width),
    )


@inline
def _load_state(array: Any) -> Any:
    return load(array, 0), load(array, LANES), load(array, 2 * LANES), load(array, 3 * LANES)


@inline
def _store_state(array: Any, at: int, state: Any, alive: Any) -> None:
    """Lanes whose episode is over rest at zero, so that they never overflow."""
    store(array, at, if_less(0.0, alive, state[0], 0.0))
    store(array, at + LANES, if_less(0.0, alive, state[1], 0.0))
    store(array, at + 2 * LANES, if_less(0.0, alive, state[2], 0.0))
    store(array, at + 3 * LANES, if_less(0.0, alive, state[3], 0.0))


@kernel
def play(
    task: int,
    parameters: Any,
    shape: Any,
    key: Any,
    agents: Any,
    batch_size: int,
    setup: Any,
    tape: Any,
    rewards: Any,
    outcomes: Any,
    units: Any,
    draws: Any,
    keys: Any,
) -> int:
    """Play `batch_size` episodes for each of `agents`, and return the length of the longest.

    Fills `tape`, `rewards` (T, E; arbitrary after an episode's end) and `outcomes` (2, E: lengths and returns).
    """
    width = len(setup) // SETUP_ROWS
    horizon, longest = len(rewards) // width, 0
    deviation = math.exp(parameters[0])
    for first in range(0, width, LANES):
        for lane in range(LANES):
            agent, episode = divmod(first + lane, batch_size)
            keys[lane] = random_bits(random_bits(key, agents[min(agent, len(agents) - 1)]), episode)
        for i in range(4):
            store(units, i * LANES, (2.0 * _uniforms(keys, i, draws) - 1.0) * RESET_SPREAD[task])
        limit, physics = load(setup, HORIZON * width + first), _physics(setup, PHYSICS * width + first, width)
        agent_at, env_at = AGENT_OVERRIDE * width + first, ENV_OVERRIDE * width + first
        agent_overrides, env_overrides = total(load(setup, agent_at)) > 0, total(load(setup, env_at)) > 0
        alive = if_less(0.0, limit, 1.0, 0.0)
        lengths = returns = fill(limit, 0.0)
        t = 0
        while total(alive) > 0:
            counter, at = (t + 1) * _DRAWS_PER_STEP, _tape_offset(t, first, horizon)
            outputs = forward(parameters, shape, units, np.intp(LANES), np.intp(LANES))
            if task == CARTPOLE:
                right = sigmoid(load(units, outputs + LANES) - load(units, outputs))
                action = if_less(_uniforms(keys, counter, draws), right, 1.0, 0.0)
            else:
                for lane in range(min(LANES, len(agents) * batch_size - first)):
                    draws[lane] = normal(random_bits(keys[lane], counter))
                action = load(units, outputs) + deviation * load(draws, 0)
            if agent_overrides:
                action = _override(task, action, setup, agent_at, width, keys, counter + 1, draws)
            state = _load_state(units)
            _store_state(tape, at, state, alive)
            store(tape, at + 4 * LANES, action)
            if env_overrides:
                action = _override(task, action, setup, env_at, width, keys, counter + 3, draws)
            state, reward, upright = step(task, state, action, physics)
            store(rewards, t * width + first, reward)
            lengths, returns = lengths + alive, returns + reward * alive
            alive = if_less(lengths, limit, alive * upright, 0.0)
            _store_state(units, 0, state, alive)
            t += 1
        store(outcomes, first, lengths)
        store(outcomes, width + first, returns)
        longest = max(longest, t)
    return longest


@kernel
def unwind(tape: Any, horizon: int, n_times: int, lengths: Any, observations: Any, actions: Any) -> None:
    """Copy the steps that took place out of the tape, by time and then by episode."""
    count = 0
    for t in range(n_times):
        for e in range(len(lengths)):
            if t < lengths[e]:
                at = _tape_offset(t, e, horizon)
                for i in range(4):
                    observations[count, i] = tape[at + i * LANES]
                actions[count] = tape[at + 4 * LANES]
                count += 1


@helper
def _add_tile(task: int, parameters: Any, shape: Any, units: Any, extras: Any, samples: int, gradient: Any) -> None:
    """Add the weighted scores of the samples in the tile. `extras` holds their actions, then their weights."""
    stride = np.intp(TILE_STRIDE)
    outputs = forward(parameters, shape, units, stride, samples)
    precision = math.exp(-2.0 * parameters[0])
    for s in range(0, samples, LANES):
        action, weight, first = load(extras, s), load(extras, stride + s), load(units, outputs + s)
        if task == CARTPOLE:
            second = load(units, outputs + stride + s)
            delta = weight * (action - sigmoid(second - first))
            store(units, outputs + s, through(-delta, first, shape[1]))
            store(units, outputs + stride + s, through(delta, second, shape[1]))
        else:
            error = action - first
            store(units, outputs + s, through(weight * error * precision, first, shape[1]))
            gradient[0] += total(weight * (error * error * precision - 1.0))
    backward(parameters, shape, units, stride, samples, outputs, gradient)


@kernel
def score(
    task: int,
    parameters: Any,
    shape: Any,
    batch_size: int,
    tape: Any,
    width: int,
    weights: Any,
    lengths: Any,
    gradients: Any,
    units: Any,
    extras: Any,
) -> None:
    """Add to each agent's row of `gradients` its sum of weight times grad log pi. Steps of weight 0 cost nothing.

    Samples enter tiles by time and then by episode, and tiles are always full but for the last, so an agent's
    sum does not depend on which lanes its episodes had.
    """
    horizon, numbers = len(tape) // (width * TAPE_ROWS), load_narrow(_LANE_NUMBERS, 0)
    zero = fill(load(units, 0), 0.0)
    for agent in range(len(gradients)):
        start, stop, count = agent * batch_size, (agent + 1) * batch_size, 0
        longest = 0
        for e in range(start, stop):
            longest = max(longest, int(lengths[e]))
        for t in range(longest):
            for e in range(start - start % NARROW, stop, NARROW):
                weight = load_narrow(weights, t * width + e)
                weight = if_less(numbers, start - e, 0.0, if_less(numbers, stop - e, weight, 0.0))
                added = store_where(extras, TILE_STRIDE + count, weight, weight)
                if added == 0:
                    continue
                at = _tape_offset(t, e, horizon)
                for i in range(4):
                    store_where(units, i * TILE_STRIDE + count, load_narrow(tape, at + i * LANES), weight)
                store_where(extras, count, load_narrow(tape, at + 4 * LANES), weight)
                count += added
                if count >= TILE:
                    _add_tile(task, parameters, shape, units, extras, np.intp(TILE), gradients[agent])
                    count -= TILE
                    for i in range(4):
                        store(units, i * TILE_STRIDE, load_narrow(units, i * TILE_STRIDE + TILE))
                    for i in range(2):
                        store(extras, i * TILE_STRIDE, load_narrow(extras, i * TILE_STRIDE + TILE))
        if count > 0:
            for i in range(4):
                store(units, i * TILE_STRIDE + count, zero)
            for i in range(2):
                store(extras, i * TILE_STRIDE + count, zero)
            _add_tile(task, parameters, shape, units, extras, (count + LANES - 1) // LANES * LANES, gradients[agent])
