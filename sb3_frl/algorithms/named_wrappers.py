"""The env wrappers that a file may name. Importing any other would run code that the file chose."""

import importlib
import inspect
import math
from typing import Any

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor

from sb3_frl import extras, limits, wrappers
from sb3_frl.registry import Registry, canonical, check_keys, keywords, unknown
from sb3_frl.storage.arguments import checked

_GYMNASIUM = ["TimeLimit", "FlattenObservation", "FrameStackObservation", "TimeAwareObservation", "ClipAction"]
_GYMNASIUM += ["RescaleAction", "ClipReward", "GrayscaleObservation", "ResizeObservation", "StickyAction"]
_ZOO = ["FrameSkip", "HistoryWrapper", "HistoryWrapperObsDict", "YAMLCompatResizeObservation", "MaskVelocityWrapper"]
_ZOO += ["ActionSmoothingWrapper", "DelayedRewardWrapper", "TruncatedOnSuccessWrapper"]
#: Each wrapper's module, which is imported only if a file names the wrapper.
_MODULES = {
    **dict.fromkeys(wrappers.__all__, "sb3_frl.wrappers"),
    **dict.fromkeys(_GYMNASIUM, "gymnasium.wrappers"),
    **dict.fromkeys(_ZOO, "rl_zoo3.wrappers"),
    "AtariWrapper": "stable_baselines3.common.atari_wrappers",
    "TimeFeatureWrapper": "sb3_contrib.common.wrappers",
}
_EXTRAS = {"rl_zoo3": "zoo", "sb3_contrib": "contrib"}
_RESIZING = ("ResizeObservation", "YAMLCompatResizeObservation")

#: A wrapper's class and its arguments.
Layer = tuple[type[gym.Wrapper], dict[str, Any]]


class _Wrappers(Registry[gym.Wrapper]):
    def _accepts(self, part: object) -> bool:
        return isinstance(part, type) and issubclass(part, gym.Wrapper)

    def _refusal(self, part: object) -> ValueError:
        return ValueError(f"{part!r} is no wrapper: give a subclass of gymnasium.Wrapper")


#: The user's own. The built-in entries only reserve their names.
WRAPPERS = _Wrappers("wrapper", dict.fromkeys(map(canonical, _MODULES), gym.Wrapper))
register_wrapper = WRAPPERS.register


def _find(name: object) -> type[gym.Wrapper]:
    """By the name that it was registered under, by its own, or by any path within its module."""
    if isinstance(own := WRAPPERS.custom.get(canonical(str(name))), type):
        return own
    path, _, short = str(name).rpartition(".")
    module = _MODULES.get(short)
    if module is None or not (path == "" or f"{path}.".startswith(f"{module}.")):
        known = [f"{module}.{short}" for short, module in _MODULES.items()]
        raise unknown("env_wrapper (name your own with register_wrapper)", name, [*WRAPPERS.custom, *known])
    extra = _EXTRAS.get(module.partition(".")[0])
    return getattr(extras.require(module, short, extra) if extra else importlib.import_module(module), short)


def layer(entry: str | dict[str, Any]) -> Layer:
    if isinstance(entry, dict) and len(entry) != 1:
        raise ValueError(f"Bad env_wrapper {entry!r}: indent a wrapper's arguments further than its name")
    name, arguments = next(iter(entry.items())) if isinstance(entry, dict) else (entry, None)
    cls = _find(name)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(cls.__init__).parameters.values())
    if not isinstance(arguments, dict | None):
        example = f"{name}: {{{next(iter(keywords(cls)), 'NAME')}: {arguments}}}"
        advice = f"name its arguments, as in {example}" if keywords(cls) or takes_any else "it takes none"
        raise ValueError(f"Bad env_wrapper {name}: {arguments!r}: {advice}")
    if not takes_any:
        check_keys(f"argument of {name}", arguments or {}, keywords(cls))
    if cls is AtariWrapper or cls.__name__ in _RESIZING:
        extras.require("cv2", cls.__name__, "atari")
    return cls, checked(f"argument of {name}", arguments or {}, cls)


def check_stack(space: gym.Space, frames: int, n_envs: int = 1) -> None:
    limits.STACKED_FRAMES.check(frames)
    limits.SPACE_VALUES.check(gym.spaces.flatdim(space) * frames * n_envs)


def wrap(env: gym.Env, cls: type[gym.Wrapper], arguments: dict[str, Any]) -> gym.Env:
    try:
        if cls is gym.wrappers.FrameStackObservation or cls.__name__.startswith("HistoryWrapper"):
            check_stack(env.observation_space, int(arguments.get("stack_size", arguments.get("horizon", 1))))
        elif cls.__name__ in _RESIZING:
            arguments = {"shape": tuple(map(int, arguments.get("shape", ())))}
            limits.SPACE_VALUES.check(math.prod([*arguments["shape"], *(env.observation_space.shape or ())[2:]]))
        elif cls is AtariWrapper:
            limits.SPACE_VALUES.check(arguments.get("screen_size", 1) ** 2)
            env = Monitor(env)  # it reports a game's score, where the wrapper gives lives and clipped rewards
        return cls(env, **arguments)
    except (TypeError, AttributeError, AssertionError, NotImplementedError, gym.error.Error) as error:
        reason = str(error) or f"it does not suit {env.observation_space} and {env.action_space}"
        raise ValueError(f"Bad env_wrapper {cls.__name__}: {arguments}: {reason}") from None
