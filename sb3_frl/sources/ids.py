"""Making an environment from its id, with errors that name the fix."""

import dataclasses
import functools
import logging
import subprocess
import sys
import warnings
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from sb3_frl import extras

_EXTRAS = {"box2d": "box2d", "pygame": "box2d", "mujoco": "mujoco", "imageio": "mujoco"}


def make(env: str | EnvSpec, **arguments: Any) -> gym.Env:
    """``gym.make``, except that MuJoCo's remarks on a model go to the log, and not to a file in the working folder."""
    spec = gym.registry.get(env) if isinstance(env, str) else env
    if spec is not None and isinstance(spec.entry_point, str):
        load_env_creator(spec.entry_point)
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:
        return gym.make(env, **arguments)
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(logging.getLogger("sb3_frl").info)
    try:
        return gym.make(env, **arguments)
    finally:
        mujoco.set_mju_user_warning(handler)


def _register_atari(env_id: str) -> None:
    if env_id not in gym.registry and (env_id.startswith("ALE/") or "NoFrameskip-" in env_id):
        extras.require("ale_py", env_id, "atari")


def is_atari(env_id: str) -> bool:
    _register_atari(name := env_id.strip().rpartition(":")[2])
    return name in gym.registry and "AtariEnv" in str(gym.registry[name].entry_point)


def portable_spec(env_id: str) -> EnvSpec:
    """A spec that builds the env in any process, whether or not it is registered there."""
    _register_atari(env_id)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            env = make(env_id)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        extra = next((extra for word, extra in _EXTRAS.items() if word in f"{error}".lower()), None)
        name, _, version = env_id.rpartition("-v")
        newest = max((spec.version or 0 for spec in gym.registry.values() if spec.name == name), default=0)
        if version.isdigit() and int(version) < newest:
            raise ValueError(f"{env_id} is retired: use {name}-v{newest}") from error
        if extra is None:
            raise
        raise extras.missing(env_id, extra) from error
    except gym.error.Error as error:
        raise ValueError(f"Cannot make the env {env_id!r}: {error}") from None
    assert env.unwrapped.spec is not None
    spec = gym.spec(env.unwrapped.spec.id)
    env.close()
    creator: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    return dataclasses.replace(spec, entry_point=creator)


@functools.cache
def _shipped_spec(env_id: str) -> str:
    """Only a new process knows it: registering an id again overwrites the first entry."""
    script = "import sys, gymnasium; print(repr(gymnasium.registry.get(sys.argv[1])))"
    return subprocess.run([sys.executable, "-c", script, env_id], capture_output=True, text=True).stdout.splitlines()[
        -1
    ]


def is_as_shipped(env_id: str) -> bool:
    """Whether the id still means what Gymnasium registers it as."""
    return repr(gym.registry.get(env_id)) == _shipped_spec(env_id)
