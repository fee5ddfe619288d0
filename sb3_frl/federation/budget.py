"""How long a group trains, and how far its schedules have come."""

from dataclasses import dataclass

DEFAULT_ROUNDS = 100


@dataclass
class Budget:
    """Counted from where the schedules began. Steps are the group's own, scaled up to all agents."""

    rounds_done: int = 0
    steps_done: float = 0
    #: Training ends when either limit is reached. With neither, it has not been planned.
    rounds: int | None = None
    steps: float | None = None

    def plan(self, rounds: int | None, steps: int | None, *, from_start: bool) -> None:
        """Train for this much more, or this much in all. With neither limit, for `DEFAULT_ROUNDS`."""
        rounds = rounds or (DEFAULT_ROUNDS if steps is None else None)
        self.rounds = None if rounds is None else rounds + (0 if from_start else self.rounds_done)
        self.steps = None if steps is None else steps + (0 if from_start else self.steps_done)

    @property
    def is_planned(self) -> bool:
        return self.rounds is not None or self.steps is not None

    @property
    def has_all_steps(self) -> bool:
        return self.steps is not None and self.steps_done >= self.steps

    @property
    def is_spent(self) -> bool:
        rounds_left = self.rounds is None or self.rounds_done < self.rounds
        return self.has_all_steps or not (self.is_planned and rounds_left)

    def remaining(self, more_rounds: int = 0, more_steps: float = 0) -> float:
        """SB3's ``progress_remaining``, by whichever limit is nearer."""
        by_rounds = (self.rounds_done + more_rounds) / self.rounds if self.rounds else 0.0
        by_steps = (self.steps_done + more_steps) / self.steps if self.steps else 0.0
        return max(1.0 - max(by_rounds, by_steps), 0.0)
