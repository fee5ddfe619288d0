"""Worker processes on this machine. They are spawned, and a script needs no ``__main__`` guard."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import loky

from sb3_frl.kernels.threads import n_cores
from sb3_frl.transports.pool import ServiceHolder

_VARIABLES = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# With psutil installed, loky would take a growing replay buffer for a leak, and replace the worker without a word.
_VARIABLES["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"
_HOLDER = ServiceHolder()
#: Processes that a closed model left behind. Importing torch takes seconds, so the next model takes them over.
_IDLE: list[loky.ProcessPoolExecutor] = []
if hasattr(os, "register_at_fork"):  # they are the parent's
    os.register_at_fork(after_in_child=_IDLE.clear)


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end with it however it ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _install(pickled: bytes, path: list[str], folder: str) -> None:
    sys.path[:] = path
    os.chdir(folder)
    _HOLDER.install(pickled)


def _uninstall() -> None:
    _HOLDER.install(None)


def _work(task: object) -> object:
    return _HOLDER.work(task)


class ProcessWorker:
    death: tuple[type[BaseException], ...] = (loky.BrokenProcessPool,)

    def __init__(self) -> None:
        self._executor: loky.ProcessPoolExecutor | None = None

    def _call(self, function: Callable[..., object], *arguments: object) -> Future:
        assert self._executor is not None
        try:
            return self._executor.submit(function, *arguments)
        except loky.BrokenProcessPool as error:  # it died while it was idle
            future: Future = Future()
            future.set_exception(error)
            return future

    def install(self, pickled: bytes) -> Future:
        while True:
            self._executor = self._executor or (
                _IDLE.pop()
                if _IDLE
                else loky.ProcessPoolExecutor(1, initializer=_follow_parent, initargs=(os.getpid(),), env=_VARIABLES)
            )
            try:
                return self._executor.submit(_install, pickled, sys.path, os.getcwd())
            except loky.BrokenProcessPool:
                self.kill()

    def submit(self, task: object) -> Future:
        return self._call(_work, task)

    def unavailable(self) -> str | None:
        return None

    def kill(self) -> None:
        assert self._executor is not None
        self._executor.shutdown(kill_workers=True)
        self._executor = None

    def release(self) -> None:
        assert self._executor is not None
        self._call(_uninstall)
        if len(_IDLE) < n_cores():
            _IDLE.append(self._executor)
        else:
            self._executor.shutdown(wait=False)
        self._executor = None
