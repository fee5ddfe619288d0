"""Sharing one large pass out over threads. The kernels release the GIL."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

#: The fewest values that are worth starting a thread for.
VALUES_PER_THREAD = 1 << 20
_ALLOWED = ContextVar("threads", default=1)


@functools.cache
def n_cores() -> int:
    import loky

    return int(loky.cpu_count())


@contextlib.contextmanager
def allowed(n_threads: int) -> Iterator[None]:
    """Let `spread` use this many threads. Elsewhere it uses one."""
    token = _ALLOWED.set(n_threads)
    try:
        yield
    finally:
        _ALLOWED.reset(token)


def in_parts[T](work: Callable[[slice], T], length: int, count: int) -> list[T]:
    """Call `work` on `count` even slices of ``range(length)``, each on a thread of its own."""
    first, *others = (slice(*pair) for pair in itertools.pairwise(length * i // count for i in range(count + 1)))
    with ThreadPoolExecutor(len(others)) as pool:
        later = pool.map(work, others)
        return [work(first), *later]


def spread(work: Callable[[slice], object], length: int, n_values: int) -> None:
    """Cover ``range(length)`` with calls of `work`, on as many threads as are allowed and `n_values` is worth."""
    if n_values < 2 * VALUES_PER_THREAD or (count := min(_ALLOWED.get(), length, n_values // VALUES_PER_THREAD)) < 2:
        work(slice(0, length))
    else:
        in_parts(work, length, count)
