"""Envs that the compiled engine runs: Gymnasium's small ones, and users' own. Importing this registers the example."""

import gymnasium as gym

gym.register("sb3_frl/Heating-v0", "sb3_frl.envs.heating:Heating")
