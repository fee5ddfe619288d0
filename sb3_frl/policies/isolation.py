"""Running torch and SB3 code reproducibly, and leaving their global state as it was."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th

_TURN = [threading.RLock()]
if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a forked child
    os.register_at_fork(after_in_child=lambda: _TURN.__setitem__(0, threading.RLock()))


@contextmanager
def one_thread() -> Iterator[None]:
    """Torch's sums depend on its thread count, and its idle threads spin on the cores where agents run."""
    threads = th.get_num_threads()
    if threads > 1:
        th.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            th.set_num_threads(threads)


@contextmanager
def unvalidated() -> Iterator[None]:
    """Let NaN pass through torch's distributions, to be screened at the server. It is faster too."""
    validates = th.distributions.Distribution._validate_args
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(validates)


def complains_of_nan(error: Exception) -> bool:
    """Whether this is what torch's distributions raise when a network puts out NaN."""
    return "to satisfy the constraint" in str(error)


def global_state() -> tuple[object, ...]:
    """Something to compare, which differs once a global generator has been drawn from."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], th.get_rng_state().numpy().tobytes()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, which SB3 draws from, for the length of the block. Threads take turns."""
    with _TURN[0]:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        devices = range(th.cuda.device_count()) if th.cuda.is_initialized() else []
        try:
            with th.random.fork_rng(devices), one_thread():
                random.seed(seed)
                np.random.seed(seed)
                th.default_generator.manual_seed(seed)
                for device in devices:
                    th.cuda.default_generators[device].manual_seed(seed)
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
