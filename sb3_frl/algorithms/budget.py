"""How long one ``learn()`` call lasts, and how far its schedules have come."""

from dataclasses import dataclass

DEFAULT_ROUNDS = 100


@dataclass(frozen=True)
class Budget:
    """The round and the step count at which training ends, counted from where the schedules began."""

    rounds: int | None
    steps: int | None

    def is_spent(self, rounds: int, steps: int) -> bool:
        return (self.rounds is not None and rounds >= self.rounds) or (self.steps is not None and steps >= self.steps)

    def remaining(self, rounds: int, steps: float) -> float:
        """SB3's ``progress_remaining``, by whichever limit is nearer."""
        spent = max(rounds / self.rounds if self.rounds else 0.0, steps / self.steps if self.steps else 0.0)
        return max(1.0 - spent, 0.0)
