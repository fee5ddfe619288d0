"""Telling the user's ``Monitor`` or ``VecMonitor`` of episodes that were played in copies of its env."""

import time
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor


def record(monitor: Any, returns: np.ndarray, lengths: np.ndarray) -> None:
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
