"""How much of an ensemble's play is certified, and how far its members agree."""

from collections import defaultdict

import numpy as np
from gymnasium import spaces

from sb3_frl.ensemble.members import Memory
from sb3_frl.ensemble.policy import EnsembleVotingPolicy


class CertifyingPlayer:
    """Acts as the ensemble does, and keeps the certificate of each state that it acts in.

    :param max_radius: For Box actions, how near counts as agreeing and as certified.
    """

    def __init__(self, ensemble: EnsembleVotingPolicy, max_radius: float | None = None) -> None:
        self._ensemble, self.takes_masks = ensemble, ensemble.takes_masks
        self._attackers = range(1, max((len(ensemble.members) - 1) // 2, 1) + 1)
        space = ensemble.action_space
        self._max_radius = 0.0
        if isinstance(space, spaces.Box):
            self._max_radius = 0.1 * float(np.linalg.norm(space.high - space.low)) if max_radius is None else max_radius
        self._running: dict[int, list[np.ndarray]] = defaultdict(list)
        self._episodes: list[np.ndarray] = []

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        memory = Memory(state, episode_start)
        ballots = self._ensemble.ballots(observation, memory, action_masks)
        certificates = [self._ensemble.judge(ballots, n) for n in self._attackers]
        actions, space = certificates[0].actions, self._ensemble.action_space
        chosen = actions - np.ravel(getattr(space, "start", 0))
        agrees = ballots.voting & (np.square(ballots.actions - chosen).sum(axis=2) <= self._max_radius**2)
        # For each env: the share of members that agree, then whether it is certified against 1, 2, ... attackers.
        self._last = np.stack([agrees.mean(axis=0), *(c.radius <= self._max_radius for c in certificates)], axis=1)
        return actions.reshape(-1, *space.shape or ()), memory.state()

    def note(self, env: int, ended: bool) -> None:
        """Count the last state of this env, and its episode if that has ended."""
        self._running[env].append(self._last[env])
        if ended:
            self._episodes.append(np.array(self._running.pop(env)))

    def shares(self) -> dict[str, float]:
        """The mean agreement, and the shares of states and of whole episodes that are certified."""
        states = np.concatenate(self._episodes).mean(axis=0)
        whole = np.mean([episode.min(axis=0) for episode in self._episodes], axis=0)
        result = {"agreement": float(states[0])}
        for n in self._attackers:
            result |= {f"certified_states_{n}": float(states[n]), f"certified_episodes_{n}": float(whole[n])}
        return result
