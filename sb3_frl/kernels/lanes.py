"""What passes between the episode kernels and an env: LANES episodes side by side, one in each SIMD lane.

An env is compiled on its own and called through its address. So the episode kernels are compiled once for all envs.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_frl.kernels.buffers import aligned_zeros
from sb3_frl.kernels.functions import lane_uniforms, random_bits, skip_lanes
from sb3_frl.kernels.jit import inline, kernel
from sb3_frl.kernels.simd import LANES, load, store

RESET, STEP = 0, 1
#: The rows of ``Lanes.status``. An env that raises leaves BUSY at 1 in the lane at fault.
ALIVE, REWARD, TERMINATED, BUSY, STATUS_ROWS = range(5)
#: An env's draws count down from this output of an episode's key, and the policy's count up from 8.
_FIRST_DRAW = 3
#: An env's entry point takes the address of a `Lanes`, and RESET or STEP.
ENTRY = types.void(types.voidptr, types.intp)


class Lanes(NamedTuple):
    """The float32 arrays are flat and hold rows of LANES values."""

    state: np.ndarray
    constants: np.ndarray
    #: A row for each component of a Box action, within its bounds. One row for a Discrete action, counted from 0.
    action: np.ndarray
    observation: np.ndarray
    status: np.ndarray
    #: uint64: each lane's random key for this reset or step.
    keys: np.ndarray
    #: float64: the tables of all sites, end to end.
    table: np.ndarray
    #: int64: where the table of each lane's site starts.
    starts: np.ndarray


def new_lanes(n_state: int, n_constants: int, n_actions: int, n_observations: int, table: np.ndarray) -> Lanes:
    state, constants, action, observation, status = (
        aligned_zeros(count * LANES) for count in (n_state, n_constants, n_actions, n_observations, STATUS_ROWS)
    )
    keys, starts = np.zeros(LANES, np.uint64), np.zeros(LANES, np.int64)
    return Lanes(state, constants, action, observation, status, keys, table, starts)


_LANES_TYPE = typeof(new_lanes(1, 1, 1, 1, np.zeros(1)))


@inline
def row(array: Any, index: int) -> Any:
    return load(array, index * LANES)


@inline
def set_row(array: Any, index: int, vector: Any) -> None:
    store(array, index * LANES, vector)


@intrinsic(prefer_literal=True)
def rows(typing: Any, array: Any, first: Any, count: Any) -> Any:
    """A tuple of `count` rows from row `first` on. `count` is a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    vector = typing.resolve_function_type(typing.resolve_value_type(load), (array, types.intp), {}).return_type
    result = types.UniTuple(vector, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = builder.bitcast(
            context.make_array(array)(context, builder, values[0]).data, context.get_value_type(vector).as_pointer()
        )
        places = [builder.gep(data, [builder.add(values[1], values[1].type(i))]) for i in range(len(result))]
        return context.make_tuple(builder, result, [builder.load(place, align=4) for place in places])

    return result(array, types.intp, count), emit


@intrinsic
def set_rows(_: Any, array: Any, first: Any, vectors: Any) -> Any:
    """Store a tuple of vectors from row `first` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        for i, vector in enumerate(cgutils.unpack_tuple(builder, values[2])):
            index = builder.add(values[1], values[1].type(i))
            builder.store(vector, builder.gep(builder.bitcast(data, vector.type.as_pointer()), [index]), align=4)

    return types.void(array, types.intp, vectors), emit


@inline
def draw_bits(key: Any, index: int) -> Any:
    """The bits of an env's draw number `index`."""
    return random_bits(key, _FIRST_DRAW - index)


@inline
def next_step(lanes: Any) -> None:
    """Move the keys on to the next step, which leaves each step 2^32 draws."""
    skip_lanes(lanes.keys, -(1 << 32))


@inline
def uniforms(lanes: Any, index: int) -> Any:
    """Draw number `index` of this reset or step, strictly between 0 and 1. The same index gives the same draw."""
    return lane_uniforms(lanes.keys, _FIRST_DRAW - index)


@intrinsic
def lanes_at(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(_LANES_TYPE).as_pointer()))

    return _LANES_TYPE(types.voidptr), emit


@intrinsic
def address_of(_: Any, lanes: Any) -> Any:
    """The address of a copy on the stack, valid until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, values[0]), cgutils.voidptr_t)

    return (types.voidptr(lanes), emit) if lanes == _LANES_TYPE else None


@intrinsic
def call(_: Any, entry: Any, address: Any, mode: Any) -> Any:
    """Call an env's entry point. What it raises goes on to the caller."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = context.call_conv.get_function_type(ENTRY.return_type, ENTRY.args)
        function = builder.inttoptr(values[0], kind.as_pointer())
        status, _ = context.call_conv.call_function(builder, function, ENTRY.return_type, ENTRY.args, values[1:])
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)

    return types.void(types.intp, *ENTRY.args), emit


@kernel
def advance(entry: int, lanes: Any, mode: int) -> None:
    """One reset or step, from Python. It moves the keys on, as the episode kernels do."""
    call(entry, address_of(lanes), mode)
    next_step(lanes)
