"""Where a model's logs go, and what it warns of."""

import glob
import os
import sys
import time
import warnings
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat
from stable_baselines3.common.utils import get_latest_run_id

from sb3_frl.federation.health import health_tags
from sb3_frl.federation.metrics import SUCCESS
from sb3_frl.federation.report import RoundReport
from sb3_frl.federation.server import Server

if TYPE_CHECKING:
    from sb3_frl.algorithms.base import FederatedAlgorithm


#: Rounds with a zero aggregate, from the start, after which the user is told that nothing is being learned.
_STALLED_ROUNDS = 20


class RunLog:
    """One TensorBoard run, which later calls of ``learn()`` go on with."""

    def __init__(self, default_name: str) -> None:
        self._default_name = default_name
        self.folder: str | None = None
        self._logger = Logger(None, [])
        self._opened_for: tuple[int, str | None] = 0, None

    @property
    def name(self) -> str:
        return Path(self.folder).name.rpartition("_")[0] if self.folder else self._default_name

    def open(self, root: str | os.PathLike | None, verbose: int, name: str | None = None, new: bool = False) -> Logger:
        """Keep the run's folder, unless a new run, another root or another name is asked for."""
        name = name or self.name
        if root is None:
            self.folder = None
        elif new or not self.folder or name != self.name or Path(self.folder).resolve().parent != Path(root).resolve():
            self.folder = str(Path(root, f"{name}_{get_latest_run_id(glob.escape(str(root)), name) + 1}"))
        if self._opened_for != (verbose, self.folder):
            self._logger.close()
            formats: list[KVWriter] = [HumanOutputFormat(sys.stdout)] if verbose else []
            formats += [TensorBoardOutputFormat(self.folder)] if self.folder else []
            self._logger, self._opened_for = Logger(self.folder, formats), (verbose, self.folder)
            if self.folder:
                self._logger.log(f"Logging to {self.folder}")
        return self._logger


def warn_of_trouble(report: RoundReport, server: Server, warm_up_rounds: int) -> None:
    """Python shows each of these once."""
    action = "used its own gradient" if server.step.needs_env else "took no step"
    for group in report.groups:
        if group.step.skipped:
            warnings.warn("The server skipped a step that would have made the parameters non-finite", stacklevel=2)
        may_wait = server.groups[group.group].pipeline.rule.may_wait and not group.screened.all()
        if group.weights is not None and not group.weights.any() and not may_wait:
            message = f"The aggregator kept no update, so the server {action}. Is sigma too small?"
            if group.screened.all():
                message = (
                    f"Every update of a group was NaN, infinite or huge, so the server {action}. Check the env's "
                    "observations and rewards, for example with SB3's VecCheckNan"
                )
            warnings.warn(message, stacklevel=2)
        elif group.round + 1 == warm_up_rounds + _STALLED_ROUNDS and not server.groups[group.group].has_moved:
            warnings.warn(
                f"The aggregate has been zero in all {group.round + 1} rounds, so nothing is being learned. With "
                "sparse rewards most agents see no difference between episodes and send zero: raise batch_size "
                "or shape the reward",
                stacklevel=2,
            )


def open_logs(model: FederatedAlgorithm, name: str | None = None, new: bool = False) -> None:
    model.start_time, model._num_timesteps_at_start = time.time_ns(), model.num_timesteps
    if model.ep_info_buffer is None:
        model.ep_info_buffer = deque(maxlen=model._stats_window_size)
        model.ep_success_buffer = deque(maxlen=model._stats_window_size)
    if not model._custom_logger:
        model._logger = model.run_log.open(model.settings.tensorboard_log, model.verbose, name, new)


def log_round(model: FederatedAlgorithm, report: RoundReport, log_interval: int | None) -> None:
    assert model.ep_info_buffer is not None and model.ep_success_buffer is not None
    warn_of_trouble(report, model.server, model.method.warm_up_rounds)
    returns, lengths = report.episodes(only_typical=True)
    stride = -(-len(returns) // model._stats_window_size) or 1  # a sample of all agents, not the last few
    elapsed = (time.time_ns() - model.start_time) / 1e9
    pairs = zip(returns[::stride].tolist(), lengths[::stride].tolist(), strict=True)
    episodes = [{"r": reward, "l": length, "t": elapsed} for reward, length in pairs]
    if report.has_metrics:
        values = report.episode_values(only_typical=True)[::stride]
        model.ep_success_buffer.extend(each[SUCCESS] for each in values if SUCCESS in each)
        episodes = [each | episode for each, episode in zip(values, episodes, strict=True)]
    model.ep_info_buffer.extend(episodes)
    if log_interval and model.num_rounds % log_interval == 0 and model.logger.output_formats:
        model.dump_logs()


def dump(model: FederatedAlgorithm) -> None:
    elapsed = max((time.time_ns() - model.start_time) / 1e9, 1e-9)
    for tag, value in (model.last_report.tags(len(model.learners) > 1) if model.last_report else {}).items():
        model.logger.record(tag, value, exclude="stdout" if tag.startswith("group_") else None)
    for tag, value in health_tags(model.server.groups).items():
        model.logger.record(tag, value, exclude=None if tag.startswith("health/") else ("stdout", "log"))
    model.logger.record("time/rounds", model.num_rounds)
    model.logger.record("time/fps", int((model.num_timesteps - model._num_timesteps_at_start) / elapsed))
    model.logger.record("time/time_elapsed", int(elapsed), exclude="tensorboard")
    model.logger.record("time/total_timesteps", int(model.num_timesteps), exclude="tensorboard")
    model.logger.dump(int(model.num_timesteps))
