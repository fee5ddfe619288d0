"""What a transport is: it carries broadcasts to agents and replies back, and knows nothing of their meaning."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from sb3_frl.federation.messages import Fault, Reply
from sb3_frl.methods.base import Job, Program

Deliver = Callable[[Reply | Fault], None]


class Transport(Protocol):
    def exchange(self, jobs: Sequence[Job], deliver: Deliver) -> None:
        """Deliver a reply or a fault for each agent. Each job is a whole group, to be split into blocks."""

    def call[T](self, functions: Mapping[int, Callable[[Program], T]]) -> dict[int, T]:
        """Call each agent's function on the program that runs that agent. No deadline applies."""

    def replace(self, program: Program) -> None:
        """Run this program from now on. It takes over from the last one."""

    def close(self) -> None: ...
