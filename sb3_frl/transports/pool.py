"""One pool of worker processes, for agents and for sweeps. It carries on when a worker dies or hangs."""

import atexit
import gc
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, Protocol

import cloudpickle

from sb3_frl.policies.isolation import one_thread

_POLL_SECONDS = 0.5


class Service(Protocol):
    """What a pool installs in each of its workers."""

    def warm_up(self) -> None: ...

    def work(self, task: Any, /) -> Any: ...

    def take_over(self, previous: Any, /) -> None: ...

    def close(self) -> None: ...


class ServiceHolder:
    """What lives in the worker's process."""

    def __init__(self) -> None:
        self._service: Service | None = None
        atexit.register(gc.unfreeze)  # torch's extensions would report what stays frozen as leaks, in 50 lines

    def install(self, pickled: bytes | None) -> None:
        previous, self._service = self._service, None if pickled is None else cloudpickle.loads(pickled)
        if previous is not None and self._service is not None:
            self._service.take_over(previous)
            return
        if previous is not None:
            previous.close()
        if self._service is not None:
            self._service.warm_up()
        # Envs allocate on every step, and each full collection would walk through all of torch's objects again.
        gc.unfreeze()
        gc.collect()
        gc.freeze()

    def work(self, task: object) -> object:
        """A task that is a function is called on the service."""
        assert self._service is not None
        with one_thread():
            return task(self._service) if callable(task) else self._service.work(task)


class Worker(Protocol):
    """A process with a `ServiceHolder` in it, which runs one call at a time."""

    #: What its futures raise when the process is gone.
    death: tuple[type[BaseException], ...]

    def install(self, pickled: bytes) -> Future:
        """Start the process, unless it is running, and install a service."""

    def submit(self, task: object) -> Future: ...

    def unavailable(self) -> str | None:
        """Why a start that is under way cannot succeed, if that is known."""

    def kill(self) -> None: ...

    def release(self) -> None:
        """Give up an idle worker."""


class _Call[Task](NamedTuple):
    future: Future
    #: None while the service is being installed.
    task: Task | None
    due: float


class WorkerPool[Task, Result]:
    """Runs tasks on workers.

    :param deadline: Seconds that a task may take once its worker has begun it.
    :param one_task_each: End a worker's process after each task.
    """

    def __init__(
        self, workers: Sequence[Worker], service: Service, deadline: float | None = None, one_task_each: bool = False
    ) -> None:
        self._one_task_each = one_task_each
        self.workers, self._pickled = workers, cloudpickle.dumps(service)
        self._deadline = math.inf if deadline is None else deadline
        self._running: set[int] = set()
        self._ready: set[int] = set()

    def replace(self, service: Service) -> None:
        self._pickled = cloudpickle.dumps(service)
        self._ready.clear()

    def run(
        self,
        tasks: Iterable[tuple[int | None, Task]],
        finished: Callable[[Task, Result], None],
        lost: Callable[[Task, str], Iterable[tuple[int | None, Task]]],
        timed: bool = True,
    ) -> None:
        """Hand out tasks as workers come free.

        :param tasks: Each with the index of the worker that must run it, or None if any may.
        :param lost: Gets a task that did not finish and the cause, and returns tasks to try in its place.
        :param timed: Whether the deadline applies.
        """
        queues: dict[int | None, deque[Task]] = defaultdict(deque)
        for home, task in tasks:
            queues[home].append(task)
        usable = set(range(len(self.workers)))
        busy: dict[int, _Call[Task]] = {}

        def give_up(task: Task, cause: str) -> None:
            for home, retry in lost(task, cause):
                queues[home].appendleft(retry)

        def lose(index: int, cause: str) -> None:
            task = busy.pop(index).task
            self._kill(index)
            if task is not None:
                return give_up(task, cause)
            usable.discard(index)  # a worker that cannot start is tried again in the next run
            for queue in [queues[index], *([] if usable else [queues[None]])]:
                while queue:
                    give_up(queue.popleft(), cause)

        try:
            while busy or any(queues.values()):
                for index in sorted(usable - busy.keys()):
                    if queue := queues[index] or queues[None]:
                        busy[index] = self._dispatch(index, queue, self._deadline if timed else math.inf)
                soonest = min((call.due for call in busy.values()), default=0) - time.monotonic()
                wait([call.future for call in busy.values()], min(max(soonest, 0), _POLL_SECONDS), FIRST_COMPLETED)
                for index, call in list(busy.items()):
                    if not call.future.done():
                        if time.monotonic() > call.due:
                            lose(index, f"missed the deadline of {self._deadline:g} s")
                        elif call.task is None and (reason := self.workers[index].unavailable()):
                            lose(index, reason)
                    elif isinstance(call.future.exception(), self.workers[index].death):
                        lose(index, "lost its process")
                    else:
                        result = call.future.result()
                        del busy[index]
                        self._ready.add(index)
                        if call.task is not None:
                            if self._one_task_each:
                                self._kill(index)
                            finished(call.task, result)
        finally:
            for index in busy:
                self._kill(index)

    def _dispatch(self, index: int, queue: deque[Task], seconds: float) -> _Call[Task]:
        if index not in self._ready:
            self._running.add(index)
            return _Call(self.workers[index].install(self._pickled), None, math.inf)
        task = queue.popleft()
        return _Call(self.workers[index].submit(task), task, time.monotonic() + seconds)

    def _kill(self, index: int) -> None:
        self._running.discard(index)
        self._ready.discard(index)
        self.workers[index].kill()

    def close(self) -> None:
        self._ready.clear()
        while self._running:
            self.workers[self._running.pop()].release()
