"""Calling a function in a copy of this process, so that nothing which it does to modules or objects lasts."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

#: macOS has ``fork``, but its system libraries do not survive it.
CAN_FORK = sys.platform == "linux"
_EXIT_SECONDS = 5


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _child(call: Callable[[], object], results: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    results.send(call())


def in_a_fork[T](call: Callable[[], T]) -> T:
    """The call's result. Raises ``ChildProcessError`` if the copy ends without one."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(call, sender))
    with receiver:
        with sender:
            child.start()
        try:
            # A simulator that the child started may hold the pipe open after the child has died.
            while not receiver.poll(1) and child.is_alive():
                pass
            if not receiver.poll():
                raise EOFError
            result: T = receiver.recv()
        except EOFError:
            raise ChildProcessError("The run lost its process") from None
        finally:
            child.join(_EXIT_SECONDS)
            child.kill()
    return result
