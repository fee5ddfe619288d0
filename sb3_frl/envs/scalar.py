"""A `CompiledEnv` as the kernels see it: its methods run for one lane after another, in float64.

A word of the state takes two float32 rows, which only ever get copied.
"""

import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import numba
import numpy as np
from gymnasium import spaces
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, overload_attribute, overload_method, register_model

from sb3_frl.envs.compiled_env import HOOKS, CompiledEnv, as_numbers, checked_state
from sb3_frl.envs.compiler import checking_options
from sb3_frl.envs.description import COMPILING, Description, address
from sb3_frl.envs.frame import KEY, STATE, TABLE, WORD, Constant, Frame, Variable, array_at, n_words, pack, word
from sb3_frl.envs.snapshot import Snapshot, error_at
from sb3_frl.errors import CompileError, NotCompilableError
from sb3_frl.kernels.lanes import ALIVE, BUSY, RESET, REWARD, TERMINATED, draw_bits, lanes_at
from sb3_frl.kernels.simd import LANES

#: The frame lies on the stack.
_MOST_WORDS = 10_000
_HALF = np.uint64(32)
_NUMBERS = (types.Boolean, types.Integer, types.Float, types.IntEnumMember)


@overload(float, strict=False)
def _float_of_bool(value: Any) -> Any:
    """Numba has none, and ``float(x > 0)`` is how people write a reward."""
    return (lambda value: 1.0 if value else 0.0) if isinstance(value, types.Boolean) else None


@dataclass(frozen=True)
class Layout:
    variables: tuple[Variable, ...]
    constants: tuple[Constant, ...]
    n_words: int
    #: The range of a Discrete space, or the shape of a Box.
    observations: range | tuple[int, ...]
    actions: range | tuple[int, ...]


def _n_rows(space: range | tuple[int, ...]) -> int:
    return 1 if isinstance(space, range) else math.prod(space)


_COMPILED: dict[tuple[str, Layout], tuple[object, int]] = {}


@dataclass(frozen=True)
class ScalarProgram:
    """Classes that differ only in the values of their constants have equal programs."""

    kind: type[CompiledEnv] = field(compare=False)
    digest: str
    layout: Layout

    @property
    def n_state(self) -> int:
        return 2 * self.layout.n_words

    @property
    def n_observations(self) -> int:
        return _n_rows(self.layout.observations)

    @property
    def n_actions(self) -> int:
        return _n_rows(self.layout.actions)

    def entry(self) -> int:
        """The code is read anew each time, and is never cached on disk."""
        key = Snapshot(self.kind).digest, self.layout
        with COMPILING:
            if key not in _COMPILED:
                _COMPILED[key] = _compile(self.kind, self.layout)
        return _COMPILED[key][1]


def describe(env: CompiledEnv) -> Description:
    kind, state = type(env), checked_state(env)
    snapshot = Snapshot(kind)
    if replaced := snapshot.replaced(env):
        raise NotCompilableError(f"this {kind.__name__} has a {replaced[0]} of its own, which only Python can run")
    variables, end = [], STATE
    for name, dtype in state.items():
        variables.append(Variable(name, end, dtype.base.name, dtype.shape))
        end += n_words(dtype.itemsize)
    names = sorted(snapshot.attributes - snapshot.members - {*state, "np_random", "np_random_seed", "_elapsed_steps"})
    values = {name: as_numbers(getattr(env, name, None)) for name in names}
    constants, table = pack({name: value for name, value in values.items() if value is not None})
    observations, actions = (
        range(space.start, space.start + space.n) if isinstance(space, spaces.Discrete) else tuple(space.shape or ())
        for space in (env.observation_space, env.action_space)
    )
    if end + _n_rows(actions) > _MOST_WORDS:
        raise NotCompilableError(f"the state of {kind.__name__} holds more than {_MOST_WORDS:,} numbers")
    layout = Layout(tuple(variables), constants, end - STATE, observations, actions)
    return Description(ScalarProgram(kind, snapshot.digest, layout), table=table)


def _compile(kind: type[CompiledEnv], layout: Layout) -> tuple[object, int]:
    failures: dict[object, CompileError] = {}
    options = checking_options(failures)
    snapshot = Snapshot(kind, numba.njit(**options))
    _check_names(snapshot, layout)
    frame_class = type("Frame", (Frame,), {})
    register_model(frame_class)(lambda manager, frame: models.PrimitiveModel(manager, frame, WORD.as_pointer()))
    for register, functions in ((overload_method, snapshot.methods), (overload_attribute, snapshot.properties)):
        for name, function in functions.items():
            register(frame_class, name, jit_options=options)(_giving(function))
    frame = frame_class(f"{kind.__name__}_{len(_COMPILED)}", (*layout.variables, *layout.constants), snapshot.static)
    try:
        hooks = [numba.njit(**options)(snapshot.methods[name]) for name in HOOKS]
        _check_results(hooks, layout, frame)
        entry = _entry(frame, layout, *hooks)
        return entry, address(entry)
    except Exception as error:
        raise next(iter(failures.values()), error) from None


def _giving(function: Any) -> Any:
    """An overload that has `function` for arguments of any types."""

    def choose(*_: Any, **__: Any) -> Any:
        return function

    choose.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return choose


def _check_names(snapshot: Snapshot, layout: Layout) -> None:
    for use in snapshot.unseeded_draws():
        raise error_at(use.file, use.line, "Draw from self.np_random, which follows the seed.")
    shapes = {variable.name: variable.shape for variable in layout.variables}
    for use in snapshot.uses:
        if use.operation == "STORE_ATTR" and use.name not in shapes:
            raise error_at(use.file, use.line, f"{use.name} changes in an episode, so list it in state_variables.")
        if use.operation == "STORE_ATTR" and shapes[use.name]:
            raise error_at(
                use.file, use.line, f"{use.name} is an array: assign to its items, as in {use.name}[:] = ..."
            )


def _action_type(layout: Layout) -> types.Type:
    return types.int64 if isinstance(layout.actions, range) else types.Array(types.float64, len(layout.actions), "C")


def _check_results(hooks: list[Any], layout: Layout, frame: Frame) -> None:
    """Compile the three methods, and refuse what they return unless the entry point can take it."""

    def check(name: str, arguments: tuple[Any, ...], fits: Any, wanted: str) -> None:
        hook = hooks[HOOKS.index(name)]
        code = hook.py_func.__code__
        try:
            inspect.signature(hook.py_func).bind(frame, *arguments)
        except TypeError:
            takes = "self, action" if arguments else "self"
            raise error_at(code.co_filename, code.co_firstlineno, f"{name} must take ({takes}).") from None
        result = hook.typingctx.resolve_function_type(numba.typeof(hook), (frame, *arguments), {}).return_type
        if not fits(result):
            raise error_at(code.co_filename, code.co_firstlineno, f"{name} must return {wanted}, not {result}.")

    def holds(result: types.Type, count: int) -> bool:
        is_tuple = isinstance(result, types.BaseTuple)
        return is_tuple and len(result) == count and all(isinstance(item, _NUMBERS) for item in result)

    def is_observation(result: types.Type) -> bool:
        if isinstance(result, _NUMBERS) or isinstance(layout.observations, range):
            return isinstance(result, _NUMBERS) and size == 1
        return holds(result, size) or (
            isinstance(result, types.Array | types.List) and isinstance(result.dtype, _NUMBERS)
        )

    size = _n_rows(layout.observations)
    check("on_reset", (), lambda _: True, "")
    check("on_step", (_action_type(layout),), lambda result: holds(result, 2), "(reward, terminated)")
    check("observe", (), is_observation, "an int" if isinstance(layout.observations, range) else f"{size} numbers")


@intrinsic
def _as_floats(_: Any, values: Any) -> Any:
    """A tuple of numbers of several types as one that can be indexed."""
    result = types.UniTuple(types.float64, len(values))
    return result(values), lambda context, builder, _, given: context.cast(builder, given[0], values, result)


def _flat(values: Any) -> Any:
    """What `observe` returned, as a sequence."""


@overload(_flat, strict=False)
def _flat_for(values: Any) -> Any:
    if isinstance(values, types.BaseTuple):
        return lambda values: _as_floats(values)
    if isinstance(values, types.Array):
        return (lambda values: values) if values.ndim == 1 else (lambda values: values.ravel())
    return (lambda values: values) if isinstance(values, types.List) else (lambda values: _as_floats((values,)))


def _entry(frame: Frame, layout: Layout, on_reset: Any, on_step: Any, observe: Any) -> Any:
    count, n_actions, n_observations = layout.n_words, _n_rows(layout.actions), _n_rows(layout.observations)
    size, words_type = STATE + count + n_actions, types.Array(types.uint64, 1, "C")
    floats_type = types.Array(types.float64, 1, "C")
    box_actions, first_action = not isinstance(layout.actions, range), int(getattr(layout.actions, "start", 0))
    lowest, n_choices = (
        (layout.observations.start, len(layout.observations)) if isinstance(layout.observations, range) else (0, 0)
    )
    wrong_size = f"observe() must return the {n_observations} values of the observation space"

    @intrinsic
    def new_frame(_: Any) -> Any:
        """The frame as ``self``, as words, and its action's part flat and in its shape."""
        shape = layout.actions if isinstance(layout.actions, tuple) else (1,)
        shaped = types.Array(types.float64, len(shape), "C")
        result = types.Tuple([frame, words_type, floats_type, shaped])

        def emit(context: Any, builder: Any, *_: Any) -> Any:
            start = cgutils.alloca_once(builder, WORD, size)
            action = word(builder, start, STATE + count)
            views = (words_type, start, [size]), (floats_type, action, [n_actions]), (shaped, action, shape)
            arrays = [array_at(context, builder, kind, at, list(map(WORD, lengths))) for kind, at, lengths in views]
            return context.make_tuple(builder, result, [start, *arrays])

        return result(), emit

    def entry(at: Any, mode: int) -> None:
        lanes = lanes_at(at)
        env, words, action, shaped = new_frame()
        halves, status = lanes.state.view(np.uint32), lanes.status
        for lane in range(LANES):
            if not status[ALIVE * LANES + lane]:
                continue
            status[BUSY * LANES + lane] = 1.0
            words[KEY] = draw_bits(lanes.keys[lane], 0)
            words[TABLE] = lanes.table.ctypes.data + np.uint64(8 * lanes.starts[lane])
            if mode == RESET:
                for i in range(count):
                    words[STATE + i] = 0
                on_reset(env)
            else:
                for i in range(count):
                    low, high = halves[2 * i * LANES + lane], halves[(2 * i + 1) * LANES + lane]
                    words[STATE + i] = np.uint64(low) | np.uint64(high) << _HALF
                if box_actions:
                    for i in range(n_actions):
                        action[i] = lanes.action[i * LANES + lane]
                    reward, terminated = _as_floats(on_step(env, shaped))
                else:
                    reward, terminated = _as_floats(on_step(env, first_action + int(lanes.action[lane])))
                status[REWARD * LANES + lane], status[TERMINATED * LANES + lane] = reward, terminated != 0
            seen = _flat(observe(env))
            if len(seen) != n_observations:
                raise ValueError(wrong_size)
            if n_choices and not (0 <= seen[0] - lowest < n_choices and seen[0] == math.floor(seen[0])):
                raise ValueError("observe() returned a value that is not in the observation space")
            for i in range(n_observations):
                lanes.observation[i * LANES + lane] = seen[i] - lowest
            for i in range(count):
                halves[2 * i * LANES + lane] = words[STATE + i]
                halves[(2 * i + 1) * LANES + lane] = words[STATE + i] >> _HALF
            status[BUSY * LANES + lane] = 0.0

    return numba.njit(entry, no_cpython_wrapper=True, no_cfunc_wrapper=True, boundscheck=False)
