"""What the operator sees of a run, in the terminal and on the page."""

import dataclasses
import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sb3_frl.network.hub import Hub
from sb3_frl.storage.files import write_atomically

_MOST_POINTS, _SAVE_SECONDS = 1000, 2.0
#: A round that has been open for this long says what it is waiting for.
_SLOW_SECONDS = 2.0


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class Curve:
    """(round, the sites' median return). A long run keeps every second point, then every fourth, and so on."""

    def __init__(self, path: Path, n_rounds: int) -> None:
        self._path, self._saved = path, time.monotonic()
        stride, points = json.loads(path.read_bytes()) if path.exists() and n_rounds else (1, [])
        self._stride: int = stride
        self.points: list[tuple[int, float]] = [(number, value) for number, value in points if number < n_rounds]

    def add(self, number: int, value: float) -> None:
        if math.isfinite(value):
            kept = [point for point in self.points[-1:] if point[0] < number and point[0] % self._stride == 0]
            self.points = [*self.points[:-1], *kept, (number, value)]
        if len(self.points) > _MOST_POINTS:
            self._stride *= 2
            self.points = [point for point in self.points if point[0] % self._stride == 0]
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        write_atomically(self._path, json.dumps([self._stride, self.points]).encode())
        self._saved = time.monotonic()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SiteStatus:
    agent: int
    name: str
    state: str
    seconds_since_contact: float | None
    trust: float | None
    suspect: bool
    replies: int
    missed: int
    screened: int
    mean_return: float | None
    faults: int
    last_fault: str
    refused: int

    def cells(self) -> dict[str, str]:
        """By heading."""
        ago = self.seconds_since_contact
        return {
            "agent": str(self.agent),
            "name": self.name,
            "state": self.state,
            "contact": "never" if ago is None else f"{ago:,.0f} s ago",
            "trust": ("" if self.trust is None else f"{self.trust:.2f}") + " suspect" * self.suspect,
            "return": "" if self.mean_return is None else f"{self.mean_return:.5g}",
            "replies": f"{self.replies:,}",
            "missed": f"{self.missed:,}",
            "refused": f"{self.refused:,}",
            "faults": f"{self.faults:,}",
            "last fault": self.last_fault,
        }

    @property
    def needs_attention(self) -> bool:
        return self.suspect or self.state in ("absent", "failing")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Progress:
    """The model between two rounds. Other threads read this, and never the model."""

    rounds: int
    steps: int
    share_done: float
    health: Sequence[Mapping[str, Any]]
    curve: Sequence[tuple[int, float]]
    is_finished: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Status:
    state: str
    rounds: int
    steps: int
    share_done: float
    curve: Sequence[tuple[int, float]]
    sites: Sequence[SiteStatus]

    @property
    def headline(self) -> str:
        reward = f", return {self.curve[-1][1]:.5g}" if self.curve else ""
        return f"{self.rounds:,} rounds ({self.share_done:.0%}), {self.steps:,} steps{reward}: {self.state}"


def describe(progress: Progress, hub: Hub) -> Status:
    roster, current, now, sites = hub.roster.current(), hub.round, time.monotonic(), []
    for agent, seat in enumerate(roster.seats):
        contact = hub.contact(roster, agent)
        health = {} if seat.is_newcomer or agent >= len(progress.health) else progress.health[agent]
        if seat.secret_hash is None:
            state = "revoked"
        elif progress.is_finished:
            state = "has the model" if contact.has_model or seat.has_model == progress.rounds else "absent"
        elif not math.isfinite(contact.seen):
            state = "absent" if health.get("replies") else "invited"
        elif contact.is_failing:
            state = "failing"
        elif contact.is_missing or not contact.is_ready:
            state = "absent" if contact.is_ready else "starting"
        else:
            state = "working" if current is not None and agent in current.awaited else "waiting"
        sites.append(
            SiteStatus(
                agent=agent,
                name=contact.name,
                state=state,
                seconds_since_contact=_finite(now - contact.seen),
                trust=_finite(health.get("trust")),
                suspect=bool(health.get("suspect")),
                mean_return=_finite(health.get("mean_return")),
                faults=contact.n_faults,
                last_fault=contact.last_fault,
                refused=contact.n_refused,
                **{name: int(health.get(name, 0)) for name in ("replies", "missed", "screened")},
            )
        )
    state = "finished" if progress.is_finished else "training"
    if current is not None and current.quorate is None and now - current.opened > _SLOW_SECONDS:
        state = f"{len(current.replies)} of {len(current.tasks)} sites have replied, and more than half must"
    numbers = {"rounds": progress.rounds, "steps": progress.steps, "share_done": progress.share_done}
    return Status(state=state, curve=progress.curve, sites=sites, **numbers)  # type: ignore[arg-type]
