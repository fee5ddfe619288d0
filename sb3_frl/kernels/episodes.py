"""Whole episodes and their policy gradient, for the compiled engine.

LANES episodes advance together, and a lane whose episode ends takes the next one at once. An episode's draws follow
from its own key, so nothing depends on which lane it had, or when.

Axes: T time, E episodes (an agent's are neighbours), A agents, F observation rows, C action rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from sb3_frl.kernels import heads
from sb3_frl.kernels.functions import clip, random_bits, skip_lanes
from sb3_frl.kernels.jit import helper, inline, kernel
from sb3_frl.kernels.lanes import ALIVE, RESET, REWARD, STEP, TERMINATED, address_of, call, next_step, row, set_row
from sb3_frl.kernels.mlp import backward, forward
from sb3_frl.kernels.moments import MOMENT_ROWS, add_values
from sb3_frl.kernels.simd import LANES, NARROW, fill, if_less, load_narrow, nonzero, positive, store

#: The first entries of an agent's setup. Its episodes count their LENGTH and RETURN up from the zeros there.
#: Then come two rules for `heads.override`, of 2 + C entries: the agent's changes the action that is recorded, the
#: env's only the one that is executed. Last may come F scales and F offsets, which change what the agent sees.
LIMIT, LENGTH, RETURN, OVERRIDES = range(4)
#: What `play` returns if an episode is longer than the tape has room for.
NO_ROOM = -1

#: Samples of one gradient pass, and the row length, which keeps rows out of each other's cache sets.
TILE = 256
TILE_STRIDE = TILE + LANES + NARROW

_LANE_NUMBERS = np.arange(NARROW, dtype=np.float32)
_ALL_LANES = (1 << LANES) - 1


class Block(NamedTuple):
    """The agents that play together."""

    ids: np.ndarray
    #: (A, entries) and (A, constants), float32.
    setup: np.ndarray
    constants: np.ndarray
    #: Where each agent's table starts.
    starts: np.ndarray
    #: (2, C): the least and the greatest action.
    bounds: np.ndarray
    #: (3, F): the shift, gain and clip of each feature. (3, 0) leaves observations as they are, and takes no moments.
    scaling: np.ndarray


class Tape(NamedTuple):
    """For each pass of the lanes, F rows with the network's inputs and C rows with the actions."""

    values: np.ndarray
    #: Where each episode's first value is. Those of its step t are t * (F + C) * LANES further on.
    origins: np.ndarray
    n_inputs: int
    n_actions: int


class Work(NamedTuple):
    """Scratch memory. The float32 arrays hold rows of LANES."""

    units: np.ndarray
    setup: np.ndarray
    moments: np.ndarray
    draws: np.ndarray
    deviations: np.ndarray
    #: For each lane: the policy's key, its episode, where its rewards would start had it begun with the first pass,
    #: and the episode that was last reset in it.
    keys: np.ndarray
    episodes: np.ndarray
    places: np.ndarray
    fresh_episodes: np.ndarray


class Tile(NamedTuple):
    """Scratch memory for one gradient pass, and the constants of its objective."""

    #: Rows of TILE_STRIDE: the network's units, and the weights followed by the actions.
    units: np.ndarray
    extras: np.ndarray
    #: Where each sample is on the tape.
    places: np.ndarray
    #: As in `Block`, and as in `Episodes`.
    bounds: np.ndarray
    penalty: float


@inline
def _zero() -> int:
    """A counter that starts as a literal 0 has Numba compile its callees twice: for 0, and for any integer."""
    return int(np.intp(0))


@inline
def _spread(values: Any, agent: int, target: Any, lane: int) -> None:
    for i in range(values.shape[1]):
        target[np.uint64(i * LANES + lane)] = values[np.uint64(agent), np.uint64(i)]


@inline
def _move(source: Any, source_lane: int, target: Any, lane: int) -> None:
    for at in range(0, len(target), LANES):
        target[np.uint64(at + lane)] = source[np.uint64(at + source_lane)]


@helper
def _reset(entry: int, fresh: Any, block: Any, key: Any, batch_size: int, first: int, episodes: Any) -> None:
    """Start the episodes from `first` on. Past the last episode the lanes repeat it."""
    agent, episode = divmod(first, batch_size)
    for lane in range(LANES):
        fresh.keys[lane] = random_bits(random_bits(key, block.ids[agent]), episode)
        fresh.starts[lane], episodes[lane] = block.starts[agent], agent * batch_size + episode
        _spread(block.constants, agent, fresh.constants, lane)
        if episode + 1 < batch_size:
            episode += 1
        elif agent + 1 < len(block.ids):
            agent, episode = agent + 1, 0
    set_row(fresh.status, ALIVE, fill(row(fresh.status, 0), 1.0))
    call(entry, address_of(fresh), RESET)


@inline
def _take_over(fresh: Any, episode: int, block: Any, agent: int, live: Any, work: Any, lane: int) -> None:
    source = episode % LANES
    _move(fresh.state, source, live.state, lane)
    _move(fresh.observation, source, live.observation, lane)
    _move(fresh.constants, source, live.constants, lane)
    _spread(block.setup, agent, work.setup, lane)
    live.keys[lane] = work.keys[lane] = fresh.keys[source]
    live.starts[lane] = fresh.starts[source]
    work.episodes[lane] = episode
    for at in range(lane, block.scaling.shape[1] * MOMENT_ROWS * LANES, LANES):
        work.moments[np.uint64(at)] = 0.0


@inline
def _see(live: Any, block: Any, work: Any, tape: Any, at: int) -> None:
    """From the observations to the network's inputs, which go on the tape. Dead lanes get zeros."""
    alive, n_inputs, sensors = row(live.status, ALIVE), tape.n_inputs, OVERRIDES + 2 * (2 + tape.n_actions)
    if block.setup.shape[1] > sensors:
        for i in range(n_inputs):
            scale, offset = row(work.setup, sensors + i), row(work.setup, sensors + n_inputs + i)
            set_row(live.observation, i, row(live.observation, i) * scale + offset)
    for i in range(n_inputs):
        value = row(live.observation, i)
        if block.scaling.shape[1]:
            shift, gain, limit = block.scaling[0, i], block.scaling[1, i], block.scaling[2, i]
            value = clip((value - shift) * gain, -limit, limit)
        value = if_less(0.0, alive, value, 0.0)
        set_row(work.units, i, value)
        store(tape.values, at + i * LANES, value)


@inline
def _act(parameters: Any, shape: Any, live: Any, alive: int, block: Any, work: Any, tape: Any, at: int) -> None:
    """From the network's inputs to the env's action. The agent's action goes on the tape."""
    outputs = forward(parameters, shape, work.units, np.intp(LANES), np.intp(LANES))
    heads.sample(shape, work.deviations, work.units, outputs, work.keys, alive, work.draws, live.action)
    rule = work.setup[OVERRIDES * LANES :]
    if positive(row(rule, 0)):
        heads.override(shape, block.bounds, rule, work.keys, np.intp(1), live.action)
    for i in range(tape.n_actions):
        action = row(live.action, i)
        store(tape.values, at + (tape.n_inputs + i) * LANES, action)
        if shape[2]:
            set_row(live.action, i, clip(action, block.bounds[0, i], block.bounds[1, i]))
    rule = rule[(2 + tape.n_actions) * LANES :]
    if positive(row(rule, 0)):
        heads.override(shape, block.bounds, rule, work.keys, np.intp(3), live.action)


@kernel
def play(
    entry: int,
    parameters: Any,
    shape: Any,
    key: Any,
    block: Any,
    batch_size: int,
    live: Any,
    fresh: Any,
    work: Any,
    tape: Any,
    rewards: Any,
    outcomes: Any,
    moments: Any,
) -> int:
    """Play `batch_size` episodes for each agent, and return the length of the longest, or NO_ROOM.

    Fills `tape`, `rewards` (T, E; arbitrary after an episode's end), `outcomes` (2, E: lengths and returns) and
    `moments` (E, F, MOMENT_ROWS), all flattened. `live` and `fresh` are `Lanes`: of the episodes that run, and of
    those that come next.
    """
    width, count, address = len(outcomes) // 2, len(block.ids) * batch_size, address_of(live)
    room, n_moments = len(rewards) // max(width, 1), block.scaling.shape[1] * MOMENT_ROWS
    for i in range(shape[2]):
        work.deviations[i] = math.exp(parameters[i])
    set_row(live.status, ALIVE, fill(row(live.status, 0), 0.0))
    alive = started = longest = at = later = _zero()
    free, side_by_side = _ALL_LANES, False
    while True:
        if free and started < count:
            side_by_side = free == _ALL_LANES and started % LANES == 0
        while free and started < count:
            if started % LANES == 0:
                _reset(entry, fresh, block, key, batch_size, started, work.fresh_episodes)
            lane = trailing_zeros(free)
            _take_over(fresh, started, block, started // batch_size, live, work, lane)
            live.status[ALIVE * LANES + lane], tape.origins[started], work.places[lane] = (
                1.0,
                at + lane,
                started - later,
            )
            free, alive, started = free ^ (1 << lane), alive | (1 << lane), started + 1
        if not alive:
            return longest

        skip_lanes(work.keys, heads.DRAWS_PER_STEP)
        next_step(live)
        _see(live, block, work, tape, at)
        _act(parameters, shape, live, alive, block, work, tape, at)
        add_values(work.moments, live.observation, block.scaling.shape[1], row(work.setup, LENGTH))
        call(entry, address, STEP)
        at += (tape.n_inputs + tape.n_actions) * LANES

        reward, lengths = row(live.status, REWARD), row(work.setup, LENGTH) + 1.0
        set_row(work.setup, LENGTH, lengths)
        set_row(work.setup, RETURN, row(work.setup, RETURN) + reward)
        if side_by_side:  # the lanes hold neighbouring episodes of one age, and will until one takes another
            store(rewards, work.places[0] + later, if_less(0.0, row(live.status, ALIVE), reward, 0.0))
        else:
            for lane in range(LANES):
                if alive >> lane & 1:
                    rewards[np.uint64(work.places[lane] + later)] = live.status[REWARD * LANES + lane]
        later += width
        ended = alive & positive(if_less(lengths, row(work.setup, LIMIT), row(live.status, TERMINATED), 1.0))
        if alive & ~ended & ~positive(room - lengths):
            return NO_ROOM
        free, alive = free | ended, alive ^ ended
        while ended:
            lane = trailing_zeros(ended)
            ended, episode, length = ended & (ended - 1), work.episodes[lane], work.setup[LENGTH * LANES + lane]
            outcomes[episode], outcomes[width + episode] = length, work.setup[RETURN * LANES + lane]
            live.status[ALIVE * LANES + lane], longest = 0.0, max(longest, int(length))
            for i in range(n_moments):
                moments[np.uint64(episode * n_moments + i)] = work.moments[np.uint64(i * LANES + lane)]


@kernel
def unwind(tape: Any, n_times: int, lengths: Any, steps: Any) -> None:
    """Copy the steps that took place into `steps` (steps, F + C), by time and then by episode."""
    count, n_rows = 0, steps.shape[1]
    for t in range(n_times):
        for e in range(len(lengths)):
            if t < lengths[e]:
                for i in range(n_rows):
                    steps[count, i] = tape.values[tape.origins[e] + (t * n_rows + i) * LANES]
                count += 1


@inline
def _gather(values: Any, places: Any, count: int, target: Any, samples: int) -> None:
    """Fill `count` rows of a tile from the rows of the tape that start at `places`."""
    for i in range(count):
        for s in range(samples):
            target[np.uint64(i * TILE_STRIDE + s)] = values[np.uint64(places[s] + i * LANES)]


@helper
def _add_tile(parameters: Any, shape: Any, tape: Any, tile: Any, count: int, gradient: Any) -> None:
    """Add the weighted scores of the tile's first `count` steps."""
    units, extras, places = tile.units, tile.extras, tile.places
    stride, samples, zero = np.intp(TILE_STRIDE), (count + LANES - 1) // LANES * LANES, fill(row(units, 0), 0.0)
    _gather(tape.values, places, tape.n_inputs, units, count)
    _gather(tape.values[tape.n_inputs * LANES :], places, tape.n_actions, extras[stride:], count)
    if count < samples:
        for i in range(tape.n_inputs):
            store(units, i * stride + count, zero)
        for i in range(1 + tape.n_actions):
            store(extras, i * stride + count, zero)
    outputs = forward(parameters, shape, units, stride, samples)
    heads.differentiate(parameters, shape, units, outputs, tile, stride, samples, gradient)
    backward(parameters, shape, units, stride, samples, outputs, gradient)


@kernel
def score(
    parameters: Any,
    shape: Any,
    batch_size: int,
    tape: Any,
    width: int,
    weights: Any,
    lengths: Any,
    gradients: Any,
    tile: Any,
) -> None:
    """Add to each agent's row of `gradients` its sum of weight times grad log pi. Steps of weight 0 cost nothing.

    Samples enter tiles by time and then by episode, and tiles are always full but for the last, so an agent's
    sum does not depend on which lanes its episodes had.
    """
    numbers, pass_size = load_narrow(_LANE_NUMBERS, 0), (tape.n_inputs + tape.n_actions) * LANES
    for agent in range(len(gradients)):
        start, stop, count, longest = agent * batch_size, (agent + 1) * batch_size, _zero(), 0
        for e in range(start, stop):
            longest = max(longest, int(lengths[e]))
        for t in range(longest):
            for first in range(start, stop, NARROW):
                weight = if_less(t, load_narrow(lengths, first), load_narrow(weights, t * width + first), 0.0)
                chosen = nonzero(if_less(numbers, stop - first, weight, 0.0))
                while chosen:
                    e, chosen = first + trailing_zeros(chosen), chosen & (chosen - 1)
                    tile.extras[np.uint64(count)] = weights[np.uint64(t * width + e)]
                    tile.places[np.uint64(count)] = tape.origins[np.uint64(e)] + t * pass_size
                    count += 1
                    if count == TILE:
                        _add_tile(parameters, shape, tape, tile, count, gradients[agent])
                        count = _zero()
        if count > 0:
            _add_tile(parameters, shape, tape, tile, count, gradients[agent])
