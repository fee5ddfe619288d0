"""Running SB3 callbacks, which expect one call for each step, with one call for each round.

A round is up to millions of steps with one policy. Counters advance by the whole round, and the usual test
``counter % frequency == 0`` holds if the round passed a multiple of the frequency.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from tqdm.rich import tqdm

from sb3_frl.federation.report import RoundReport

if TYPE_CHECKING:
    from sb3_frl.algorithms.base import FederatedAlgorithm


class Leap(int):
    """A count that has just jumped from `previous`."""

    previous: int

    def __new__(cls, value: int, previous: int = 0) -> Leap:
        leap = super().__new__(cls, value)
        leap.previous = previous
        return leap

    def __iadd__(self, other: int) -> Leap:
        return Leap(int(self) + other, self.previous)

    def __mod__(self, frequency: Any) -> Any:
        return 0 if self // frequency > self.previous // frequency else int(self) % frequency

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class EpisodeInfos(Sequence[dict[str, Any]]):
    """The ``infos`` of a round, one for each episode, built only if a callback reads them."""

    def __init__(self, report: RoundReport) -> None:
        self._report = report
        self.returns, self._lengths = report.episodes()

    @functools.cached_property
    def _values(self) -> list[dict[str, float]]:
        return self._report.episode_values()

    def __len__(self) -> int:
        return len(self.returns)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        values = self._values[index] if self._report.has_metrics else {}
        return {**values, "episode": {**values, "r": float(self.returns[index]), "l": int(self._lengths[index])}}


class RoundBar(ProgressBarCallback):
    """SB3's progress bar, counting rounds: for training that has no step limit."""

    def __init__(self, n_rounds: int) -> None:
        super().__init__()
        self._n_rounds = n_rounds

    def _on_training_start(self) -> None:
        self.pbar = tqdm(total=self._n_rounds, unit="round")

    def _on_step(self) -> bool:
        self.pbar.update(1)
        return True


def _stepped(callback: BaseCallback) -> Iterator[BaseCallback]:
    """The callbacks that SB3 would call on every step. The children of an event count events, and are left alone."""
    yield callback
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _stepped(child)


def after_round(callback: BaseCallback, model: FederatedAlgorithm, report: RoundReport, previous_steps: int) -> bool:
    """Tell the callback of a round, and of the steps since `previous_steps`. Returns False if training is to stop."""
    if infos := EpisodeInfos(report):
        step = {"dones": np.ones(len(infos), bool), "infos": infos, "rewards": infos.returns}
    else:  # SB3's callbacks count on an entry for the first env
        step = {"dones": np.zeros(1, bool), "infos": [{}], "rewards": np.zeros(1)}
    callback.update_locals({**step, "report": report})
    going = _step(callback, model, previous_steps)
    callback.on_rollout_end()
    return going


def _step(callback: BaseCallback, model: FederatedAlgorithm, previous_steps: int) -> bool:
    steps, callbacks = model.num_timesteps, list(_stepped(callback))
    # A budget counts plausible steps, so it can end short of the real ones. What is due at its end must still happen.
    reached = all(group.budget.has_all_steps for group in model.server.groups)
    calls = max(max(steps, model._total_timesteps * reached) // model.n_envs - previous_steps // model.n_envs, 1)
    for each in callbacks:
        each.n_calls = Leap(each.n_calls + calls - 1, each.n_calls)  # on_step adds the last one
        if isinstance(each, ProgressBarCallback) and not isinstance(each, RoundBar):
            each.pbar.update(min(steps - previous_steps, each.pbar.total - each.pbar.n) - each.training_env.num_envs)
    model.num_timesteps = Leap(steps, previous_steps)
    try:
        return bool(callback.on_step())
    finally:
        model.num_timesteps = steps
        for each in callbacks:
            each.n_calls, each.num_timesteps = int(each.n_calls), steps
