"""The server's side of the conversation: hand out a round's tasks, take in results, and say when the round is over.

It runs on the event loop's thread, and knows nothing of the model.
"""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from sb3_frl.federation.messages import Fault, Reply
from sb3_frl.network import protocol
from sb3_frl.network.deadlines import Deadlines
from sb3_frl.network.protocol import Failure, Goodbye, Hello, Layout, Result, Task
from sb3_frl.network.roster import Roster, RosterFile

_LOG = logging.getLogger("sb3_frl")
_WAIT = protocol.pack(protocol.Wait())
#: The requests that a site may make at once, and in each second. One that brings an accepted result is free.
_BURST, _RATE = 30.0, 5.0
#: A site that is waiting for a task asks again well within this time.
_PRESENT_SECONDS = 1.5 * protocol.POLL_SECONDS


def _evenly_spread(result: Result, count: int) -> np.ndarray:
    """Stand-ins for a site's returns, with their mean and deviation. The guarded step takes its errors from those."""
    offsets = np.arange(count) - (count - 1) / 2
    with np.errstate(over="ignore"):
        return result.mean_return + result.return_deviation * (offsets / offsets.std() if count > 1 else offsets)


class RefusedRequestError(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


@dataclasses.dataclass
class Contact:
    """What the server has seen of a site since it started. Times are monotonic."""

    name: str = ""
    seen: float = -math.inf
    #: Whether it has accepted the terms, and asks for tasks.
    is_ready: bool = False
    #: Since its last result: whether it has reported a failure, and whether it has missed a round.
    is_failing: bool = False
    is_missing: bool = False
    last_fault: str = ""
    n_faults: int = 0
    n_refused: int = 0
    has_model: bool = False
    credit: float = _BURST
    #: The ticket of the last task that it took, and when.
    taken: tuple[str, float] = ("", 0.0)
    #: Ends its request that is waiting for news.
    wake: asyncio.Future[None] | None = None

    def note_fault(self, cause: str) -> None:
        self.last_fault, self.n_faults = cause, self.n_faults + 1

    def notify(self) -> None:
        if self.wake is not None and not self.wake.done():
            self.wake.set_result(None)


@dataclasses.dataclass
class OpenRound:
    #: By agent: its task, and the bytes of its arrays, which a group shares.
    tasks: dict[int, tuple[Task, bytes]]
    #: Who is worth waiting for. A site that missed its last round is not, until it takes its task.
    awaited: set[int]
    #: The user's allowance, in place of that of `Deadlines`.
    deadline: float | None
    opened: float = dataclasses.field(default_factory=time.monotonic)
    #: When more than half of the sites had replied.
    quorate: float | None = None
    has_warned: bool = False
    replies: dict[int, Reply] = dataclasses.field(default_factory=dict)
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    #: When each site stopped being awaited.
    answered: dict[int, float] = dataclasses.field(default_factory=dict)


class Collected(NamedTuple):
    replies: list[Reply]
    #: One for each site with a task and no reply.
    faults: list[Fault]
    #: The sites that had no task in this round, and are waiting for one.
    idle: set[int]
    rejected: Counter[str]


class Hub:
    """:param max_episodes: The most episodes that a reply may tell of."""

    def __init__(self, roster: RosterFile, terms: bytes, layout: Layout, max_episodes: int) -> None:
        self.roster, self.terms, self._layout, self._max_episodes = roster, terms, layout, max_episodes
        self.most_bytes = protocol.most_bytes(layout)
        #: By the hash of the secret, so that a site inherits nothing from the one whose place it takes.
        self.contacts: defaultdict[str | None, Contact] = defaultdict(Contact)
        self.round: OpenRound | None = None
        self._finished: bytes | None = None
        self._deadlines, self._changed = Deadlines(), asyncio.Event()
        self._rejected: Counter[str] = Counter()

    def contact(self, roster: Roster, agent: int) -> Contact:
        return self.contacts.get(roster.seats[agent].secret_hash) or Contact()

    # What the sites ask.

    def charge(self, contact: Contact) -> None:
        now = time.monotonic()
        contact.credit, contact.seen = min(contact.credit + _RATE * (now - contact.seen), _BURST), now
        if contact.credit < 1:
            raise RefusedRequestError(429, "too many requests")
        contact.credit -= 1

    def reject(self, verdict: str, status: int, detail: str) -> RefusedRequestError:
        self._rejected[verdict] += 1
        return RefusedRequestError(status, f"{verdict}: {detail}")

    async def answer(self, agent: int, secret_hash: str, body: bytes) -> bytes:
        contact = self.contacts[secret_hash]
        self._require_invited(secret_hash)
        try:
            message, payload = protocol.unpack(body, protocol.FROM_SITE)
            if message.agent != agent:
                raise self.reject("unexpected", 403, f"this secret is not agent {message.agent}'s")
            if isinstance(message, Result):
                self._take(message, payload, contact)
        except protocol.MalformedError as error:
            raise self.reject("malformed", 400, str(error)) from None
        if isinstance(message, Hello):
            contact.name = message.name
            return self.terms
        if isinstance(message, Failure):
            self._note_failure(message, contact)
        elif isinstance(message, Goodbye):
            contact.has_model = self._finished is not None
        else:
            contact.is_ready = True
            return await self._news(agent, secret_hash)
        return _WAIT

    def _require_invited(self, secret_hash: str) -> None:
        """It may have been revoked while the request was under way."""
        if secret_hash not in self.roster.current().agents:
            raise RefusedRequestError(401, "the secret is revoked")

    def _take(self, result: Result, payload: bytes, contact: Contact) -> None:
        agent, current, now = result.agent, self.round, time.monotonic()
        if result.ticket == contact.taken[0]:
            self._deadlines.durations[agent], contact.taken = now - contact.taken[1], ("", 0.0)
        if current is None or agent not in current.tasks or current.tasks[agent][0].ticket != result.ticket:
            raise self.reject("late", 409, "this task is not open")
        if agent in current.replies:
            raise self.reject("duplicate", 409, "this task has its result")
        arrays, count = protocol.unpack_arrays(payload, self._layout), min(result.n_episodes, self._max_episodes)
        returns, lengths = _evenly_spread(result, count), np.full(count, result.mean_length)
        metrics = result.metrics | {key: np.full(count, mean) for key, mean in result.episode_means.items()}
        number = current.tasks[agent][0].round
        current.replies[agent] = Reply(
            agent, number, arrays["update"], result.n_steps, returns, lengths, arrays["moments"], metrics
        )
        contact.credit, contact.is_failing, contact.is_missing = contact.credit + 1, False, False
        self._stop_awaiting(current, agent)

    def _note_failure(self, failure: Failure, contact: Contact) -> None:
        if not contact.n_faults and not contact.is_ready:
            _LOG.warning("Agent %d %s", failure.agent, failure.cause)
        contact.note_fault(failure.cause)
        contact.is_failing = True
        if self.round is not None:
            self.round.failures[failure.agent] = failure.cause
            self._stop_awaiting(self.round, failure.agent)

    def _stop_awaiting(self, current: OpenRound, agent: int) -> None:
        if agent in current.awaited:
            current.awaited.remove(agent)
            current.answered[agent] = time.monotonic()
        if not current.awaited:
            self._changed.set()

    async def _news(self, agent: int, secret_hash: str) -> bytes:
        """The site's task or the finished model, as soon as there is one."""
        contact = self.contacts[secret_hash]
        if news := self._news_now(agent, contact):
            return news
        contact.notify()
        loop = asyncio.get_running_loop()
        contact.wake = wake = loop.create_future()
        timer = loop.call_later(protocol.POLL_SECONDS, contact.notify)
        try:
            await wake
        finally:
            timer.cancel()
        self._require_invited(secret_hash)
        return (contact.wake is wake and self._news_now(agent, contact)) or _WAIT

    def _news_now(self, agent: int, contact: Contact) -> bytes | None:
        current = self.round
        if current is None or agent not in current.tasks or agent in current.replies:
            return self._finished
        task, payload = current.tasks[agent]
        current.awaited.add(agent)
        contact.taken = task.ticket, time.monotonic()
        return protocol.pack(task, payload)

    # What the training thread asks.

    async def open(self, new: OpenRound) -> None:
        """Returns once the waiting sites have been sent their tasks."""
        self.round, roster = new, self.roster.current()
        for agent in new.tasks:
            self.contact(roster, agent).notify()
        for revoked in self.contacts.keys() - roster.agents.keys():
            self.contacts.pop(revoked).notify()
        await asyncio.sleep(0)

    async def finish(self, body: bytes) -> None:
        self.round, self._finished = None, body
        self.release()

    def release(self) -> None:
        """Answer every request that is waiting."""
        for contact in self.contacts.values():
            contact.notify()

    async def collect(self, n_agents: int, seconds: float) -> Collected | None:
        """Close the round, unless it is still not over after this time."""
        assert self.round is not None
        give_up = time.monotonic() + seconds
        while (collected := self._close(self.round, n_agents)) is None and time.monotonic() < give_up:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.02 + 1e-4 * n_agents):
                    await self._changed.wait()
        return collected

    def _warn_if_stuck(self, current: OpenRound, roster: Roster, n_idle: int, n_agents: int) -> None:
        working = [agent for agent in current.awaited if self.contact(roster, agent).taken[1] >= current.opened]
        if 2 * (count := len(working) + len(current.replies) + n_idle) <= n_agents:
            _LOG.warning("Only %d of %d sites are at work. Training waits until more than half are", count, n_agents)
            current.has_warned = True

    def _close(self, current: OpenRound, n_agents: int) -> Collected | None:
        now, roster = time.monotonic(), self.roster.current()
        revoked = {agent for agent in current.tasks if not roster.is_invited(agent)}
        current.awaited -= revoked
        for agent in revoked:
            current.replies.pop(agent, None)
        others = {agent: self.contact(roster, agent) for agent in range(n_agents) if agent not in current.tasks}
        idle = {agent for agent, each in others.items() if each.is_ready and now - each.seen < _PRESENT_SECONDS}
        if 2 * (len(current.replies) + len(idle)) <= n_agents:
            current.quorate = None
            if not current.has_warned and now - current.opened > _PRESENT_SECONDS:
                self._warn_if_stuck(current, roster, len(idle), n_agents)
            return None
        current.quorate = since = current.quorate or now
        if current.awaited and now - since < (current.deadline or self._deadlines.allowance(current.awaited)):
            return None
        ends = dict.fromkeys(current.tasks, since) | current.answered | dict.fromkeys(current.awaited, now)
        self._deadlines.settle({agent: end - since for agent, end in ends.items()}, now - current.opened)
        for agent in current.awaited - current.failures.keys():
            self.contact(roster, agent).note_fault("missed the deadline")
        causes = current.failures | dict.fromkeys(revoked, "is revoked")
        missing = sorted(current.tasks.keys() - current.replies.keys())
        faults = [Fault(agent, causes.get(agent, "missed the deadline")) for agent in missing]
        for agent in missing:
            self.contact(roster, agent).is_missing = True
        rejected, self._rejected, self.round = self._rejected, Counter(), None
        return Collected(list(current.replies.values()), faults, idle, rejected)
