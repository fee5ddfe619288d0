"""Running a sweep: on all cores or on a cluster, storing each run as it ends."""

import contextlib
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import filelock
import gymnasium as gym
from tqdm import tqdm

from sb3_frl.aggregators import AGGREGATORS
from sb3_frl.attacks import ATTACKS
from sb3_frl.experiments import plan as plans
from sb3_frl.experiments.run import Run, execute
from sb3_frl.experiments.store import Store
from sb3_frl.experiments.table import write_csv
from sb3_frl.kernels.threads import n_cores
from sb3_frl.sources.ids import portable_spec
from sb3_frl.transports.cluster import ray_workers
from sb3_frl.transports.pool import Worker, WorkerPool
from sb3_frl.transports.processes import ProcessWorker


class _Runner:
    """What a worker runs. It brings along what the user registered in this process."""

    def __init__(self, runs: Sequence[Run], n_workers: int) -> None:
        self._parts = dict(AGGREGATORS.custom), dict(ATTACKS.custom)
        self._specs = [portable_spec(env) for env in {run.env for run in runs}]
        self._n_workers = n_workers

    def warm_up(self) -> None:
        pass

    def work(self, run: Run) -> dict[str, Any]:
        AGGREGATORS.custom |= self._parts[0]
        ATTACKS.custom |= self._parts[1]
        gym.registry.update({spec.id: spec for spec in self._specs})
        try:
            return execute(run, self._n_workers)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}".partition("\n")[0], "traceback": traceback.format_exc()}

    def take_over(self, previous: object) -> None:
        pass

    def close(self) -> None:
        pass


def _check(runs: Sequence[Run]) -> None:
    """Build every cell's model, so that a mistake in the last one shows before the first one runs."""
    for run in {(run.env, *run.labels.items()): run for run in runs}.values():
        try:
            run.build().close()
        except ValueError as error:
            cell = ", ".join([run.env, *(f"{name}={text}" for name, text in run.labels.items())])
            raise ValueError(f"Cell {cell}: {error}") from None


def _spread(
    runs: Sequence[Run], runner: _Runner, workers: Sequence[Worker], ended: Callable[[Run, dict], None]
) -> None:
    def lost(run: Run, cause: str) -> tuple[()]:
        ended(run, {"error": f"The run {cause}"})
        return ()

    with contextlib.closing(WorkerPool[Run, dict](workers, runner)) as pool:
        pool.run(((None, run) for run in runs), ended, lost)


def sweep(
    source: str | os.PathLike | Mapping[str, Any],
    out: str | os.PathLike,
    *,
    n_workers: int | None = None,
    cluster: str | None = None,
    progress_bar: bool = True,
) -> list[dict[str, Any]]:
    """Carry out the runs of a sweep that `out` does not hold yet, and return the rows of ``results.csv``.

    A run that fails is recorded with its error and tried again by the next call.

    :param source: A sweep file, the name of a shipped one, or the same keys in a dict.
    :param n_workers: Runs at a time; one for each core by default.
    :param cluster: The address of a Ray cluster to run on.
    """
    if n_workers is not None and n_workers < 1:
        raise ValueError(f"n_workers={n_workers} must be at least 1")
    plan, store = plans.load(source), Store(out)
    pending = list({run.key: run for run in plan.runs if "test_reward" not in (store.result(run.key) or {})}.values())
    _check(pending)
    store.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(store.folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another sweep is running in {out}: wait for it, or choose another folder") from None
    listing = [{"key": run.key, "env": run.env, "labels": run.labels, "seed": run.seed} for run in plan.runs]
    total = len({run.key for run in plan.runs})
    with (
        lock,
        tqdm(total=total, initial=total - len(pending), unit="run", smoothing=0, disable=not progress_bar) as bar,
    ):
        store.save_plan({"title": plan.title, "keys": plan.keys, "runs": listing})

        def ended(run: Run, record: dict[str, Any]) -> None:
            store.save_result(run.key, run.identity | record)
            bar.update()

        try:
            if pending and cluster is not None:
                _spread(
                    pending,
                    _Runner(pending, 1),
                    ray_workers(cluster, {index: {} for index in range(len(pending))}, n_workers)[0],
                    ended,
                )
            elif pending:
                cores = n_workers or n_cores()
                workers = [ProcessWorker() for _ in range(min(cores, len(pending)))]
                _spread(pending, _Runner(pending, cores // len(workers)), workers, ended)
        finally:
            rows = write_csv(store)
    return rows
