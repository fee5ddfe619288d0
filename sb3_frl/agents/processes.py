"""Worker processes on this machine. They are spawned, and a script needs no ``__main__`` guard."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from typing import Any

import loky

from sb3_frl.agents.hosts import Worker
from sb3_frl.agents.team import Job
from sb3_frl.kernels.threads import n_cores

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_WORKER = Worker()
#: Processes that a closed model left behind. Importing torch takes seconds, so the next model takes them over.
_IDLE: list[loky.ProcessPoolExecutor] = []


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end with it however it ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def new_executor() -> loky.ProcessPoolExecutor:
    return loky.ProcessPoolExecutor(1, initializer=_follow_parent, initargs=(os.getpid(),), env=_ONE_THREAD)


def _install(pickled_team: bytes | None, path: list[str], folder: str) -> None:
    sys.path[:] = path
    os.chdir(folder)
    _WORKER.install(pickled_team)


def _uninstall() -> None:
    _WORKER.install(None)


def _work(job: Job) -> Any:
    return _WORKER.work(job)


class ProcessHost:
    death: tuple[type[BaseException], ...] = (loky.BrokenProcessPool,)

    def __init__(self) -> None:
        self._executor: Any = None

    def _call(self, *call: Any) -> Future:
        try:
            return self._executor.submit(*call)
        except loky.BrokenProcessPool as error:  # it died while it was idle
            future: Future = Future()
            future.set_exception(error)
            return future

    def start(self, pickled_team: bytes) -> Future:
        while True:
            self._executor = _IDLE.pop() if _IDLE else new_executor()
            try:
                return self._executor.submit(_install, pickled_team, sys.path, os.getcwd())
            except loky.BrokenProcessPool:
                self.kill()

    def submit(self, job: Job) -> Future:
        return self._call(_work, job)

    def unavailable(self) -> str | None:
        return None

    def kill(self) -> None:
        self._executor.shutdown(kill_workers=True)

    def release(self) -> None:
        if len(_IDLE) < n_cores():
            self._call(_uninstall)
            _IDLE.append(self._executor)
        else:
            self._executor.shutdown(wait=False)
