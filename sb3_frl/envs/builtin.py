"""Which of Gymnasium's envs are compiled. Each one's module is imported when it is first needed."""

import importlib

import gymnasium as gym

from sb3_frl.envs.description import Description
from sb3_frl.errors import NotCompilableError

#: From a class under ``gymnasium.envs`` to the module here whose ``describe(env)`` takes it. Subclasses do not count.
_MODULES = {
    "box2d.lunar_lander.LunarLander": "lunar_lander",
    "classic_control.acrobot.AcrobotEnv": "acrobot",
    "classic_control.cartpole.CartPoleEnv": "cartpole",
    "classic_control.continuous_mountain_car.Continuous_MountainCarEnv": "mountain_car",
    "classic_control.mountain_car.MountainCarEnv": "mountain_car",
    "classic_control.pendulum.PendulumEnv": "pendulum",
    "mujoco.inverted_pendulum_v5.InvertedPendulumEnv": "inverted_pendulum",
    "toy_text.cliffwalking.CliffWalkingEnv": "toy_text",
    "toy_text.frozen_lake.FrozenLakeEnv": "toy_text",
    "toy_text.taxi.TaxiEnv": "toy_text",
}


def describe(env: gym.Env) -> Description:
    """Describe an unwrapped env of Gymnasium's. The caller checks the attributes that this does not account for."""
    kind = type(env)
    package, _, name = f"{kind.__module__}.{kind.__qualname__}".partition("gymnasium.envs.")
    if package or name not in _MODULES:
        raise NotCompilableError(f"{kind.__name__} is neither built into the compiled engine nor a CompiledEnv")
    return importlib.import_module(f"{__package__}.{_MODULES[name]}").describe(env)
