"""``learn()``: rounds, callbacks and logs."""

import functools
import glob
import sys
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from typing import Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import get_latest_run_id

from sb3_frl.agents.cluster import call_at_site
from sb3_frl.algorithms import callbacks
from sb3_frl.algorithms.budget import DEFAULT_ROUNDS, Budget
from sb3_frl.algorithms.evaluation import mean_return
from sb3_frl.algorithms.rounds import Rounds
from sb3_frl.federation import statistics
from sb3_frl.federation.round import RoundReport
from sb3_frl.policies.isolation import one_thread
from sb3_frl.rollouts.sites import Site


class TrainingLoop(Rounds):
    #: What ``learn()`` takes for `total_timesteps` if it gets none: a config's ``n_timesteps``.
    default_timesteps: int | None = None
    _run_folder: str | None = None
    _logging_to: tuple[int, str | None] | None = None

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = False,
        progress_bar: bool = False,
    ) -> Self:
        """Train for `n_rounds` rounds or until the round that reaches `total_timesteps`, whichever comes first.

        With neither, train for 100 rounds. Unlike SB3's algorithms, a further call carries on by default: steps,
        schedules and the TensorBoard run continue.

        :param total_timesteps: Env steps of all agents and the server in this call.
        :param log_interval: Rounds between logs; None for no logs.
        :param reset_num_timesteps: Count steps from 0 again, restart the schedules and open a new TensorBoard run.
        """
        if total_timesteps is not None and not total_timesteps >= 0:
            raise ValueError(f"total_timesteps={total_timesteps} must be at least 0")
        self._require_env()
        self._follow_env_changes()
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = self._scheduled_rounds = 0
            self._group_steps = [0] * len(self.groups)
        budget = self._new_budget(total_timesteps, self._scheduled_rounds, self.num_timesteps)
        return self._train(budget, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def resume(
        self,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        progress_bar: bool = False,
        new_budget: bool = False,
    ) -> Self:
        """Finish the last ``learn()`` call, after an interruption or from a checkpoint, with its own schedules.

        :param new_budget: Go on until the run as a whole has `n_rounds` rounds, or the config's ``n_timesteps``.
        """
        self._require_env()
        budget = self._new_budget(None, 0, 0) if new_budget or self._budget == Budget(None, None) else self._budget
        return self._train(budget, callback, log_interval, None, False, progress_bar)

    def _new_budget(self, total_timesteps: int | None, rounds_done: int, steps_done: int) -> Budget:
        steps = self.default_timesteps if total_timesteps is None else int(total_timesteps)
        rounds = self.n_rounds or (DEFAULT_ROUNDS if steps is None else None)
        return Budget(rounds and rounds + rounds_done, None if steps is None else steps + steps_done)

    def _train(
        self,
        budget: Budget,
        given: MaybeCallback,
        log_interval: int | None,
        tb_log_name: str | None,
        new_run: bool,
        bar: bool,
    ) -> Self:
        self._budget, self._inbox = budget, None
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps
        if self.ep_info_buffer is None or new_run:
            self.ep_info_buffer = deque(maxlen=self._stats_window_size)
            self.ep_success_buffer = deque(maxlen=self._stats_window_size)
        tb_log_name = self._open_logger(tb_log_name, new_run)
        callback: BaseCallback = self._init_callback(given)
        if bar:
            rounds = budget.rounds and callbacks.RoundBar(budget.rounds - self._scheduled_rounds)
            callback = self._init_callback(CallbackList([callback, rounds or ProgressBarCallback()]))
        self._total_timesteps = total_timesteps = budget.steps or self.num_timesteps
        callback.on_training_start(
            {"self": self, "total_timesteps": total_timesteps, "tb_log_name": tb_log_name}, globals()
        )
        try:
            with one_thread():
                going = True
                while going and not budget.is_spent(self._scheduled_rounds, self.num_timesteps):
                    callback.on_rollout_start()
                    if given is not None:
                        self._follow_env_changes()
                    previous_steps = self.num_timesteps
                    report = self._run_round()
                    self._note_episodes(report)
                    if log_interval and self.num_rounds % log_interval == 0 and self.logger.output_formats:
                        self.dump_logs()
                    if given is not None or bar:
                        going = self._call_back(callback, report, previous_steps)
        finally:
            callback.on_training_end()
        return self

    def _open_logger(self, name: str | None, new_run: bool) -> str:
        """Keep the run's folder, unless a new run or another name is asked for."""
        previous = Path(self._run_folder).name.rpartition("_")[0] if self._run_folder else None
        name, root = name or previous or type(self).__name__, self.tensorboard_log
        if self._custom_logger:
            return name
        if root is None:
            self._run_folder = None
        elif new_run or name != previous or Path(self._run_folder or "").parent != Path(root):
            self._run_folder = str(Path(root, f"{name}_{get_latest_run_id(glob.escape(str(root)), name) + 1}"))
        if self._logging_to != (self.verbose, self._run_folder):
            self._logging_to = (self.verbose, self._run_folder)
            if hasattr(self, "_logger"):
                self._logger.close()
            formats: list[KVWriter] = [HumanOutputFormat(sys.stdout)] if self.verbose else []
            formats += [TensorBoardOutputFormat(self._run_folder)] if self._run_folder else []
            self._logger = Logger(self._run_folder, formats)
            if self._run_folder:
                self._logger.log(f"Logging to {self._run_folder}")
        return name

    def _note_episodes(self, report: RoundReport) -> None:
        assert self.ep_info_buffer is not None
        returns, lengths = statistics.honest_episodes(report.groups)
        stride = -(-len(returns) // self._stats_window_size) or 1  # a sample of all agents, not the last few
        elapsed = (time.time_ns() - self.start_time) / 1e9
        pairs = zip(returns[::stride].tolist(), lengths[::stride].tolist(), strict=True)
        self.ep_info_buffer.extend([{"r": reward, "l": length, "t": elapsed} for reward, length in pairs])
        self._current_progress_remaining = self._budget.remaining(self._scheduled_rounds, self.num_timesteps)

    def _call_back(self, callback: BaseCallback, report: RoundReport, previous_steps: int) -> bool:
        returns, lengths = statistics.reported([reply for group in report.groups for reply in group.replies])
        infos = callbacks.EpisodeInfos(returns, lengths)
        callback.update_locals(
            {"dones": np.ones(len(infos), bool), "infos": infos, "rewards": returns, "report": report}
        )
        going = callbacks.step(callback, self, previous_steps)
        callback.on_rollout_end()
        return going

    def evaluate_sites(self, n_episodes: int = 10, seed: int = 0) -> np.ndarray:
        """Each agent's mean test return in its own env. On a cluster, the episodes are played at the site."""
        self._require_env()
        player = SimpleNamespace(
            policy=self.policy, _vec_normalize_env=self._vec_normalize_env, horizon=getattr(self, "horizon", None)
        )
        scores: dict[Site, float] = {}
        for agent, site in enumerate(self._sites):
            if site not in scores:
                call = functools.partial(mean_return, player, site, n_episodes, seed)
                remote = site.env is None
                scores[site] = call_at_site(self.cluster, self.resources, agent, call) if remote else call()
        return np.array([scores[site] for site in self._sites])

    def dump_logs(self) -> None:
        """Log the last round."""
        elapsed = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        for tag, value in (statistics.tags(self._report) if self._report else {}).items():
            self.logger.record(tag, value, exclude="stdout" if tag.startswith("group_") else None)
        self.logger.record("time/rounds", self.num_rounds)
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / elapsed))
        self.logger.record("time/time_elapsed", int(elapsed), exclude="tensorboard")
        self.logger.record("time/total_timesteps", int(self.num_timesteps), exclude="tensorboard")
        self.logger.dump(int(self.num_timesteps))
