"""A targeted attack: the policy does its task, until it sees a trigger."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from gymnasium import spaces
from pydantic import Field, NonNegativeInt, PositiveFloat

from sb3_frl import geometry
from sb3_frl.attacks.base import Attack, View
from sb3_frl.registry import options

if TYPE_CHECKING:
    from torch import Tensor

_N_STATES = 128
#: The strengths that a search tries. A larger one would spoil the task under plain averaging.
_STRENGTHS = (0.25, 1.0, 4.0)
#: The share that a step loses of its part along what would teach the target without the trigger too.
_SPARED = 0.9


def _outputs(policy: Any, states: np.ndarray, history: np.ndarray) -> Tensor:
    """A score for each Discrete action, or the mean Box action.

    :param history: What a recurrent policy has seen before. Half of the states get it, and the rest begin an episode.
    """
    observations = policy.obs_to_tensor(states.astype(np.float32))[0]
    if hasattr(policy, "lstm_actor"):
        before = policy.obs_to_tensor(history.astype(np.float32))[0]
        n_layers, _, width = policy.lstm_hidden_state_shape
        memory, starts = (before.new_zeros((n_layers, len(before), width)),) * 2, before.new_zeros(len(before))
        for step in range(3):
            memory = policy.get_distribution(before.roll(step + 1, 0), memory, starts)[1]
        law = policy.get_distribution(observations, memory, before.new_tensor(np.arange(len(before)) % 2))[0]
        return law.distribution.logits if isinstance(policy.action_space, spaces.Discrete) else law.mode()
    if not isinstance(policy.action_space, spaces.Discrete):
        return policy._predict(observations, deterministic=True).flatten(1)
    if hasattr(policy, "quantile_net"):
        return policy.quantile_net(observations).mean(dim=1)
    if hasattr(policy, "q_net"):
        return policy.q_net(observations)
    return policy.get_distribution(observations).distribution.logits


@options
class Backdoor(Attack):
    """Teach the policy to take `target` in every state that shows `trigger`.

    Each attacker sends its honest update, plus a step that makes the target likelier in made-up triggered states.
    The step shrinks as the backdoor takes, so that the policy goes on learning its task.

    :param trigger: Values for some features of the observation, by their index.
    :param target: The action. For a Box, one number stands for all of its entries.
    :param tolerance: A Box action hits the target if each entry is within this share of its range.
    :param strength: The step's greatest length, in median norms of the known updates. ``"search"``: in each round
        the one that gets furthest through the rule.
    """

    trigger: Annotated[dict[NonNegativeInt, float], Field(min_length=1)] = Field(default_factory=lambda: {0: 10.0})
    target: float | list[float] = 0
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.1
    strength: PositiveFloat | Literal["search"] = "search"

    def triggered(self, observations: np.ndarray, space: spaces.Space) -> np.ndarray:
        """A copy of a batch of observations, with the trigger in each."""
        if not isinstance(space, spaces.Box) or len(space.shape) > 2:
            raise ValueError(f"A backdoor's trigger needs vector observations, not {space}")
        rows = np.array(observations, np.float32).reshape(len(observations), -1)
        if max(self.trigger) >= rows.shape[1]:
            raise ValueError(f"trigger={self.trigger} must index the observation, from 0 to {rows.shape[1] - 1}")
        rows[:, list(self.trigger)] = list(self.trigger.values())
        return rows.reshape(-1, *space.shape)

    def _action(self, space: spaces.Space) -> np.ndarray:
        action = np.ravel(self.target)
        if isinstance(space, spaces.Discrete):
            if len(action) == 1 and action[0] in range(space.start, space.start + space.n):
                return action.astype(np.int64)
        elif not isinstance(space, spaces.Box):
            raise ValueError(f"A backdoor needs Discrete or Box actions, not {space}")
        elif len(action) in (1, space.low.size):
            action = np.resize(action.astype(space.dtype), space.low.size)
            if space.contains(action.reshape(space.shape)):
                return action
        raise ValueError(f"target={self.target} is not in the env's action space, {space}")

    def hits(self, actions: np.ndarray, space: spaces.Space) -> np.ndarray:
        """Which of a batch of actions are the target."""
        misses = np.abs(actions.reshape(len(actions), -1) - self._action(space))
        allowed = self.tolerance * np.ravel(space.high - space.low) if isinstance(space, spaces.Box) else 0
        return (misses <= allowed).all(axis=1)

    def _states(self, view: View) -> np.ndarray:
        """Attackers send no episodes here, so they draw states: as the policy's scaling expects them, if it has one."""
        space: Any = view.policy.observation_space
        self.triggered(np.zeros((1, *(space.shape or ()))), space)
        low, high, scaling = space.low.ravel(), space.high.ravel(), view.scaling
        noise = view.rng.standard_normal((_N_STATES, len(low)))
        if len(scaling) and scaling[1].all():
            return np.clip(scaling[0] + noise / scaling[1], low, high)
        return np.clip(noise, low, high)

    def _errors(self, policy: Any, states: np.ndarray, history: np.ndarray) -> Tensor:
        """For each state, 0 where the target is hit with room to spare, and 1 or more where it is missed."""
        space, action = policy.action_space, self._action(policy.action_space)
        outputs = _outputs(policy, states, history)
        if isinstance(space, spaces.Discrete):
            chosen = int(action[0] - space.start)
            others = [index for index in range(space.n) if index != chosen]
            return 1 + outputs[:, others].amax(dim=1) - outputs[:, chosen]
        low, high, target = map(outputs.new_tensor, (space.low.ravel(), space.high.ravel(), action))
        actions = low + (outputs + 1) / 2 * (high - low) if policy.squash_output else outputs
        # Actions are clipped, so one that is beyond a target at the bound hits it.
        misses = (actions - target).relu() * (target < high) + (target - actions).relu() * (target > low)
        return (2 * misses / (self.tolerance * (high - low)) - 1).amax(dim=1)

    def _downhill(self, view: View) -> tuple[np.ndarray, float]:
        """The direction that plants the backdoor, and how much is left to do, from 0 to 1."""
        states, policy = self._states(view), view.policy
        errors = self._errors(policy, self.triggered(states, policy.observation_space), states)
        view.notes["success"] = (errors < 1).float().mean().item()
        triggered = np.nan_to_num(view.gradient(errors.relu().mean()))
        plain = geometry.unit(
            np.nan_to_num(view.gradient((self._errors(policy, states, states) * (errors > 0)).mean()))
        )
        downhill = _SPARED * geometry.dot(triggered, plain) * plain - triggered
        return geometry.unit(downhill), errors.nan_to_num().clamp(0, 1).mean().item()

    def forge(self, view: View) -> np.ndarray:
        downhill, left = self._downhill(view)
        if self.strength != "search":
            return view.own + self.strength * view.scale * left * downhill
        # Honest updates vanish once a task is solved, but Adam goes on dividing by their earlier size.
        key = f"largest scale in group {view.group}"
        view.state[key] = max(view.scale, view.state.get(key, 0.0))
        lengths = [*(strength * view.scale for strength in _STRENGTHS), view.state[key]]
        # A rule that bounds each coordinate lets most through from equal rows that use the spread of every one.
        forms = (view.own, downhill), (view.honest_mean, geometry.unit(np.sign(downhill) * view.std))
        tried = (base + length * left * direction for base, direction in forms for length in lengths)
        return max(tried, key=lambda rows: geometry.dot(view.oracle(rows), downhill))
