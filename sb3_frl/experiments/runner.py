"""Running a sweep: on all cores or on a cluster, storing each run as it ends."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from sb3_frl.experiments import isolation, metrics
from sb3_frl.experiments import plan as plans
from sb3_frl.experiments.fingerprints import Fingerprint, Inputs
from sb3_frl.experiments.registered import Registered
from sb3_frl.experiments.run import Run, execute, key_of, measure_stored
from sb3_frl.experiments.store import Record, Store, warnings_of
from sb3_frl.experiments.table import write_csv
from sb3_frl.experiments.worker import SweepService, Task, first_mistake
from sb3_frl.kernels.threads import n_cores
from sb3_frl.storage.files import claimed, require_writable, write_atomically
from sb3_frl.transports.cluster import ray_workers
from sb3_frl.transports.pool import Worker, WorkerPool
from sb3_frl.transports.processes import ProcessWorker

_LOG = logging.getLogger("sb3_frl")
#: At the end of a sweep. The report has all.
_MOST_WARNINGS = 5


def _spread(
    service: SweepService,
    calls: Sequence[Callable[[], Record]],
    n_workers: int | None,
    cluster: str | None,
    ended: Callable[[int, Record], None],
) -> None:
    def lost(task: Task, cause: str) -> tuple[()]:
        ended(task.number, {"error": f"The run {cause}"})
        return ()

    workers: Sequence[Worker]
    if cluster is not None:
        workers = ray_workers(cluster, {number: {} for number in range(len(calls))}, n_workers)[0]
    else:
        count = min(n_workers or n_cores(), len(calls))
        workers = [
            ProcessWorker(unspoilt=service.has_users_code, spoils=bool(service.to_compile)) for _ in range(count)
        ]
    pool = WorkerPool[Task, Record](workers, service, one_task_each=service.has_users_code and not service.forks)
    with contextlib.closing(pool):
        tasks = ((None, Task(*numbered)) for numbered in enumerate(calls))
        pool.run(tasks, lambda task, record: ended(task.number, record), lost)


class _Job(NamedTuple):
    run: Run
    identity: Record
    key: str
    #: Its record, if it has been trained.
    stored: Record | None
    #: The metrics that it lacks, by their digests.
    wanted: dict[str, metrics.Choice]
    done: bool


@dataclasses.dataclass
class _Content:
    """Arrives in a worker as a file's bytes, which are not read before they are sent."""

    path: Path

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (self.path.read_bytes(),)


class _Sweep:
    def __init__(self, plan: plans.Plan, store: Store, n_workers: int | None, cluster: str | None) -> None:
        self._plan, self._store, self._n_workers, self._cluster = plan, store, n_workers, cluster
        registered = Registered(env_id for run in plan.runs for env_id in run.env_ids)
        self._identities = [run.identity(registered) for run in plan.runs]
        code = {choice.name: registered.metric_digest(choice.name) for choice in plan.metrics.values()}
        self._columns = {
            column: key_of([choice.name, Fingerprint(sorted(choice.options.items())).digest, code[choice.name]])
            for column, choice in plan.metrics.items()
        }
        self._metrics = {self._columns[column]: choice for column, choice in plan.metrics.items()}
        users = any(code.values()) or any(registered.has_users_code(run.env_ids, run.settings) for run in plan.runs)
        self._service = SweepService(registered.pickled(users), users, users and isolation.CAN_FORK and cluster is None)
        compiled = (run for run in plan.runs if registered.is_compiled_env(run.env) and "algorithm" not in run.settings)
        bare = (Run(run.env, {}, 0, {"env_kwargs": run.settings.get("env_kwargs")}, 1, 1) for run in compiled)
        self._to_compile = list({repr(run): run for run in bare}.values()) if self._service.forks else []
        self._inputs = Inputs()
        self._tried: set[str] = set()

    def jobs(self) -> list[_Job]:
        """Each run with its place in the folder. If the run stored there read files that have changed since, the
        changes go into a new key: the old result stays, for when they are undone."""
        jobs = []
        for run, identity in zip(self._plan.runs, self._identities, strict=True):
            key = key_of(identity)
            while (record := self._store.result(key)) and (changes := self._inputs.changes(record.get("inputs", {}))):
                key = key_of([key, changes])
            stored = record if record and "test_reward" in record else None
            has = {digest for digest, each in (stored or {}).get("measured", {}).items() if not each["error"]}
            wanted = {digest: choice for digest, choice in self._metrics.items() if digest not in has}
            lacks_model = self._plan.keep_models and not self._store.model(key).is_file()
            jobs.append(_Job(run, identity, key, stored, wanted, bool(stored) and not wanted and not lacks_model))
        return jobs

    def _call(self, job: _Job, n_workers: int) -> Callable[[], Record]:
        """A run is trained again only if a model is needed that was not kept."""
        path, keeps = self._store.model(job.key), self._plan.keep_models
        needs_model = any(choice.build().needs_model for choice in job.wanted.values())
        if job.stored is None or (not path.is_file() if keeps else needs_model):
            return functools.partial(execute, job.run, n_workers, job.wanted, keeps)
        saved: Any = _Content(path) if needs_model else None
        return functools.partial(measure_stored, job.run, job.stored, saved, job.wanted)

    def _save(self, job: _Job, record: Record) -> None:
        """Nothing that was stored of the run is lost, even if this attempt has failed."""
        old = job.stored or {}
        if "inputs" in record:
            started = record.pop("started")
            read = {name: self._inputs.digest(name, started) for name in record["inputs"]}
            record["inputs"] = old.get("inputs", {}) | read
        if "model" in record:
            write_atomically(self._store.model(job.key), record.pop("model"))
        if old and "error" in record:
            _LOG.warning("Run %s keeps its stored result: %s", job.key, record["error"])
            record = {"measured": dict.fromkeys(job.wanted, metrics.Measured(None, record["error"])._asdict())}
        measured = {"measured": old.get("measured", {}) | record.get("measured", {})}
        self._store.save_result(job.key, job.identity | old | record | measured)

    def check(self) -> None:
        """Raise the first mistake in any cell that is still to run. A user's code is not run in this process."""
        call = functools.partial(
            first_mistake, [job.run for job in self.jobs() if not job.done], [*self._metrics.values()]
        )
        found: Record = {}
        if not self._service.has_users_code:
            found = call()
        elif call.args[0]:
            _spread(self._service, [call], 1, self._cluster, lambda _, record: found.update(record))
        if "mistake" in found:
            raise ValueError(found["mistake"])

    def carry_out(self, progress_bar: bool) -> None:
        """Make the runs that the folder lacks, and that this sweep has not tried yet."""
        jobs = self.jobs()
        listing = [{"key": key, "env": run.env, "labels": run.labels, "seed": run.seed} for run, _, key, *_ in jobs]
        self._store.save_plan(
            {"title": self._plan.title, "keys": self._plan.keys, "runs": listing, "metrics": self._columns}
        )
        pending = list({job.key: job for job in jobs if not job.done and job.key not in self._tried}.values())
        if not pending:
            return
        self._tried.update(job.key for job in pending)
        cores_each = 1 if self._cluster else max((self._n_workers or n_cores()) // len(pending), 1)
        calls = [self._call(job, cores_each) for job in pending]
        total = len({job.key for job in jobs})
        with tqdm(total=total, initial=total - len(pending), unit="run", smoothing=0, disable=not progress_bar) as bar:

            def ended(index: int, record: Record) -> None:
                self._save(pending[index], record)
                bar.update()

            service = dataclasses.replace(self._service, to_compile=self._to_compile)
            _spread(service, calls, self._n_workers, self._cluster, ended)


def sweep(
    source: str | os.PathLike | Mapping[str, Any],
    out: str | os.PathLike,
    *,
    n_workers: int | None = None,
    cluster: str | None = None,
    progress_bar: bool = True,
) -> list[Record]:
    """Carry out the runs of a sweep that `out` does not hold yet, and return the rows of ``results.csv``.

    A run that fails is recorded with its error and tried again by the next call.

    :param source: A sweep file, the name of a shipped one, or the same keys in a dict.
    :param n_workers: Runs at a time; one for each core by default.
    :param cluster: The address of a Ray cluster to run on.
    """
    if n_workers is not None and n_workers < 1:
        raise ValueError(f"n_workers={n_workers} must be at least 1")
    store = Store(out)
    work = _Sweep(plans.load(source), store, n_workers, cluster)
    work.check()
    with claimed(store.folder, "sweep"):
        require_writable(store.folder / "runs")
        try:
            work.carry_out(progress_bar)
            # Runs import a user's modules anew. After an edit in between, the table must not mix old and new.
            work.carry_out(progress_bar)
        finally:
            rows = write_csv(store)
    for warning in warnings_of(store.rows())[:_MOST_WARNINGS]:
        _LOG.warning("%s", warning)
    return rows
