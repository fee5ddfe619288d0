"""Deciding whether the kernels model an environment exactly. The fast path never changes the problem."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_frl import wrappers
from sb3_frl.attacks.poison import Affine
from sb3_frl.envs import builtin
from sb3_frl.envs.compiled_env import CompiledEnv
from sb3_frl.envs.description import Description
from sb3_frl.errors import NotCompilableError
from sb3_frl.policies.masks import mask_method
from sb3_frl.sources import distinct
from sb3_frl.sources.base import EnvSource
from sb3_frl.sources.inspection import BOOKKEEPING, differences, is_plain_monitor, is_time_limit, layers, time_limit
from sb3_frl.sources.monitors import Tally

_REWARD_CHANGES = (wrappers.FlipReward, wrappers.RewardNoise, wrappers.ShuffleReward)
_SENSOR_FAULTS = (wrappers.OffsetSensor, wrappers.ScaledSensor, wrappers.StuckSensor)
_SPACES = ("observation_space", "action_space")


@dataclass(frozen=True)
class Override:
    """With this probability an action is replaced: by `action`, or by a uniformly random one if that is None."""

    probability: float = 0.0
    action: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Task:
    """An environment with its wrappers, in the kernels' terms."""

    description: Description
    observation_shape: tuple[int, ...]
    action_space: gym.Space
    time_limit: int | None
    override: Override
    #: Wrappers to apply to the rewards, innermost first, and how many of them lie inside the ``Monitor``.
    reward_changes: tuple[wrappers.RewardChange, ...]
    reported_depth: int
    #: Faulty sensors, innermost first.
    sensors: tuple[Affine, ...]

    def plays_like(self, other: Task) -> bool:
        def wrapping(task: Task) -> tuple[object, ...]:
            changes = [(type(change), getattr(change, "variance", None)) for change in task.reward_changes]
            return task.time_limit, task.override, changes, task.sensors

        return self.description.plays_like(other.description) and wrapping(self) == wrapping(other)


def _describe(base: gym.Env) -> Description:
    if isinstance(base, CompiledEnv):
        from sb3_frl.envs import scalar

        return scalar.describe(base)
    description, fresh = builtin.describe(base), type(base)()
    changed = differences(base, fresh) + [name for name in _SPACES if getattr(base, name) != getattr(fresh, name)]
    if changed := [name for name in changed if name not in description.attributes]:
        raise NotCompilableError(f"the env differs from Gymnasium's {type(base).__name__} in: {', '.join(changed)}")
    return description


def as_task(env: gym.Env) -> Task:
    """:raises NotCompilableError: If the compiled engine cannot run the env as it is."""
    description = _describe(env.unwrapped)
    if mask_method(env):
        raise NotCompilableError("the env has action masks")
    override, changes, depth, sensors = None, [], None, []
    layer: Any
    for layer in reversed(layers(env)[:-1]):
        if any(callable(value) for name, value in vars(layer).items() if name in ("step", "reset", "observation")):
            raise NotCompilableError(f"a method of the wrapper {type(layer).__name__} was replaced")
        if type(layer) in _REWARD_CHANGES:
            changes.append(copy.copy(layer))
            changes[-1].env = None  # only its `change` is used, and tasks travel to other processes
        elif type(layer) is wrappers.RandomAction and override is None:
            override = Override(layer.probability)
        elif type(layer) is wrappers.ConstantAction and override is None:
            override = Override(layer.probability, tuple(np.ravel(layer.constant).tolist()))
        elif type(layer) in _SENSOR_FAULTS:
            sensors.append(Affine(layer.scales.tolist(), layer.offsets.tolist()))
        elif is_plain_monitor(layer) or type(layer) is Tally:
            depth = len(changes)
        elif not (is_time_limit(layer) or type(layer) in (*BOOKKEEPING, wrappers.Physics)):
            raise NotCompilableError(f"the kernels do not model the wrapper {type(layer).__name__} as it is used here")
    if any(getattr(env, name) != getattr(env.unwrapped, name) for name in _SPACES):
        raise NotCompilableError("a wrapper has other spaces than the env")
    if env.unwrapped.render_mode == "human":
        raise NotCompilableError("the env renders to the screen")
    reported = len(changes) if depth is None else depth
    spaces = env.observation_space.shape or (), env.action_space
    return Task(description, *spaces, time_limit(env), override or Override(), tuple(changes), reported, tuple(sensors))


def _task_of(source: EnvSource) -> Task:
    if not source.can_copy:
        if isinstance(source.env.unwrapped, CompiledEnv):  # code that cannot be compiled is the likely cause
            _describe(source.env.unwrapped).dynamics.entry()
        raise NotCompilableError(f"the env is stepped itself: {source.why_no_copies}")
    task = source.inspect(as_task)
    if not (source.info.shareable or task.plays_like(source.inspect(as_task))):
        raise NotCompilableError("the factory's envs differ from each other")
    return task


def find_tasks(sources: Mapping[int, EnvSource], approximate: bool) -> dict[int, Task]:
    """Each agent's task. All have the same dynamics, which are not yet compiled.

    :param approximate: Accept a task that does not equal its env step by step.
    :raises NotCompilableError: If the compiled engine cannot run these envs together.
    """
    found: dict[object, Task] = {}
    for source in distinct(list(sources.values())):
        task = found[source.origin] = _task_of(source)
        if task.description.approximation and not approximate:
            raise NotCompilableError(f'{task.description.approximation}, so only engine="compiled" chooses it')
        if task.description.dynamics != next(iter(found.values())).description.dynamics:
            raise NotCompilableError("the sites run different code, or have constants of different types")
    return {agent: found[source.origin] for agent, source in sources.items()}
