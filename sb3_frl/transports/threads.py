"""Running a program in this process: on one thread, or on several if its work releases the GIL."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from sb3_frl.federation.messages import Fault, Reply
from sb3_frl.methods.base import Job, Program, blocks
from sb3_frl.transports.base import Deliver


class ThreadTransport:
    def __init__(self, program: Program, n_threads: int = 1) -> None:
        self._program, self._n_threads = program, n_threads
        self._pool = ThreadPoolExecutor(max(n_threads - 1, 1), "sb3-frl")

    def _drain(self, queue: Iterator[Job]) -> list[Reply | Fault]:
        return [result for job in queue for result in self._program.work(job)]

    def exchange(self, jobs: Sequence[Job], deliver: Deliver) -> None:
        multiple = self._n_threads if len(jobs) < 2 * self._n_threads else 1
        split = [blocks(job, self._program.agents_per_block(job.broadcast.batch_size), multiple) for job in jobs]
        pending = [block for job in split for block in job]
        queue = iter(pending)
        helpers = [self._pool.submit(self._drain, queue) for _ in range(min(self._n_threads, len(pending)) - 1)]
        try:
            for job in queue:
                for result in self._program.work(job):
                    deliver(result)
        except BaseException:
            pending.clear()
            wait(helpers)
            raise
        for helper in helpers:
            for result in helper.result():
                deliver(result)

    def call[T](self, functions: Mapping[int, Callable[[Program], T]]) -> dict[int, T]:
        return {agent: function(self._program) for agent, function in functions.items()}

    def replace(self, program: Program) -> None:
        program.take_over(self._program)
        self._program = program

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        self._program.close()
