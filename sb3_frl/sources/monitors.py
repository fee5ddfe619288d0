"""Telling the user's ``Monitor`` or ``VecMonitor`` of episodes that were played in copies of its env."""

import time
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor


class Tally(gym.Wrapper):
    """Takes a ``Monitor``'s place in a copy: it reports the same episodes, but keeps no file and no history."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._return, self._length = 0.0, 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._return += float(result[1])
        self._length += 1
        if result[2] or result[3]:
            self.ended({"r": self._return, "l": self._length}, result[4], result[3])
        return result

    def ended(self, episode: dict[str, Any], info: dict[str, Any], truncated: bool) -> None:
        info["episode"] = episode


def record(monitor: Monitor | VecMonitor, returns: np.ndarray, lengths: np.ndarray) -> None:
    elapsed = round(time.time() - monitor.t_start, 6)
    rewards, steps = returns.astype(np.float64).round(6).tolist(), lengths.tolist()
    if isinstance(monitor, Monitor):
        monitor.episode_returns += rewards
        monitor.episode_lengths += steps
        monitor.episode_times += [elapsed] * len(steps)
        monitor.total_steps += sum(steps)
    else:
        monitor.episode_count += len(steps)
    if monitor.results_writer is not None and not monitor.results_writer.file_handler.closed:
        ending = f",{elapsed}\r\n"  # as the csv module ends SB3's own rows
        episodes = list(zip(rewards, steps, strict=True))
        lines = {(r, n): f"{r},{n}{ending}" for r, n in set(episodes)}  # compiled tasks repeat a few hundred pairs
        monitor.results_writer.file_handler.write("".join(map(lines.__getitem__, episodes)))
        monitor.results_writer.file_handler.flush()
