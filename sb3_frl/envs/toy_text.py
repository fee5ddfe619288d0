"""Gymnasium's toy-text envs, from their transition table ``P``. The state is the observation.

The table holds the numbers of actions, of outcomes and of first states, and then records of four: the cumulative
probability, the next state, the reward, and 1 if the episode terminates. The records of the first states come first,
and then the same number of outcomes for each state and action.
"""

from typing import Any

import numpy as np

from sb3_frl.envs.description import Description, Dynamics, observe_state
from sb3_frl.errors import NotCompilableError
from sb3_frl.kernels.functions import uniform_double
from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.lanes import ALIVE, REWARD, TERMINATED, draw_bits, row
from sb3_frl.kernels.simd import LANES

_HEADER, _RECORD = 3, 4


@inline
def _move(lanes: Any, lane: int, at: int, count: int) -> None:
    """Draw one of the `count` records from `at` on, by bisection."""
    u = uniform_double(draw_bits(lanes.keys[lane], 0))
    while count > 1:
        half = count // 2
        at += _RECORD * half * (lanes.table[np.uint64(at + _RECORD * (half - 1))] <= u)
        count -= half
    lanes.state[lane] = lanes.table[np.uint64(at + 1)]
    lanes.status[REWARD * LANES + lane] = lanes.table[np.uint64(at + 2)]
    lanes.status[TERMINATED * LANES + lane] = lanes.table[np.uint64(at + 3)]


@inline
def reset(lanes: Any) -> None:
    for lane in range(LANES):
        start = lanes.starts[lane]
        _move(lanes, lane, start + _HEADER, int(lanes.table[start + 2]))


@inline
def step(lanes: Any) -> Any:
    for lane in range(LANES):
        if lanes.status[ALIVE * LANES + lane]:
            start, table = lanes.starts[lane], lanes.table
            n_actions, n_outcomes, n_first = int(table[start]), int(table[start + 1]), int(table[start + 2])
            choice = int(lanes.state[lane]) * n_actions + int(lanes.action[lane])
            _move(lanes, lane, start + _HEADER + _RECORD * (n_first + choice * n_outcomes), n_outcomes)
    return row(lanes.status, REWARD), row(lanes.status, TERMINATED)


DYNAMICS = Dynamics(1, 1, 1, reset, step, observe_state)


def _records(choices: list[list[tuple[float, int, float, bool]]], n_states: int) -> np.ndarray:
    """(choices, outcomes, 4), filled up with outcomes that never happen."""
    most = max(map(len, choices))
    records = np.array([[(0, 0, 0, 0)] * (most - len(outcomes)) + list(outcomes) for outcomes in choices], np.float64)
    chances, states = records[..., 0], records[..., 1]
    if (chances < 0).any() or not np.allclose(chances.sum(axis=1), 1) or not np.isin(states, range(n_states)).all():
        raise ValueError("not a law over the states")
    records[..., 0], records[..., 3] = chances.cumsum(axis=1), records[..., 3] != 0
    return records


def describe(env: Any) -> Description:
    if getattr(env, "fickle_passenger", False):
        raise NotCompilableError("a fickle passenger is not in Taxi's transition table")
    try:
        states, actions = env.observation_space, env.action_space
        if states.start or actions.start:
            raise ValueError("a space does not start at 0")
        first = [(chance, state, 0.0, False) for state, chance in enumerate(env.initial_state_distrib) if chance]
        moves = _records([env.P[state][action] for state in range(states.n) for action in range(actions.n)], states.n)
        table = np.concatenate([[actions.n, moves.shape[1], len(first)], _records([first], states.n), moves], axis=None)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise NotCompilableError(f"the env's transition table does not fit its spaces ({error!r})") from error
    # Steps read nothing but the table, so no other attribute matters unless it hides a method.
    attributes = tuple(name for name in vars(env) if not callable(getattr(type(env), name, None)))
    return Description(DYNAMICS, table=table, attributes=attributes)
