"""A policy that is the vote of several."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_frl import geometry
from sb3_frl.ensemble import acting, layout, votes
from sb3_frl.ensemble.members import Memory, Voter
from sb3_frl.kernels.threads import in_parts
from sb3_frl.policies import MlpPolicy, masks
from sb3_frl.policies.isolation import seeded
from sb3_frl.policies.spaces import batch_size
from sb3_frl.registry import canonical, unknown
from sb3_frl.sources.normalizers import FixedStatistics, statistics_of
from sb3_frl.storage import archive, codec

_STATES_PER_THREAD = 512


class Certificate(NamedTuple):
    """For each observation, or for the one that was given. An attacker controls at most one member."""

    actions: np.ndarray
    #: Discrete actions: how many attackers cannot change the action (Theorem 1). Box: how many leave the radius
    #: finite. Members that abstain have been counted already; -1 if they alone are too many.
    tolerance: np.ndarray
    #: How far `n_byzantine` attackers can move the action (Theorem 2). Discrete actions: 0 or infinite.
    radius: np.ndarray


class Ballots(NamedTuple):
    #: (K, N, C): the members' actions. Discrete ones count from 0.
    actions: np.ndarray
    #: (K, N): where each of them votes.
    voting: np.ndarray
    #: (N, values): the allowed actions, if masks were given.
    allowed: np.ndarray | None
    #: Whether a batch was given.
    batched: bool


class EnsembleVotingPolicy(BasePolicy):
    """Votes on the deterministic actions of K policies: by majority, or by geometric median for Box actions.

    The members are held and not copied, so the ensemble follows their further training.

    :param members: SB3 models or policies with equal spaces.
    :param vote: For Box actions, ``"geometric_median"``, or ``"mean"`` or ``"trimmed_mean"``, which certify nothing.
    :param trim: How many actions ``"trimmed_mean"`` drops at each end; 1 by default.
    """

    def __init__(
        self, members: Sequence[BaseAlgorithm | BasePolicy], vote: str = "geometric_median", trim: int | None = None
    ) -> None:
        policies = _policies(members)
        super().__init__(policies[0].observation_space, policies[0].action_space)
        if canonical(vote) not in get_args(votes.ContinuousVote):
            raise unknown("vote", vote, get_args(votes.ContinuousVote))
        if trim is not None and not 0 <= 2 * trim < len(policies):
            raise ValueError(f"trim={trim} must be at least 0 and less than half of the {len(policies)} members")
        self.members = nn.ModuleList(policies)
        self.vote: Any = canonical(vote)
        self.trim = trim
        #: Those of the ``VecNormalize`` whose output the members take, if they do.
        self.fixed_statistics = _common_statistics(members)
        self._find_voters()
        space = self.action_space
        if isinstance(space, spaces.Box):
            self._low, self._high = space.low.ravel(), space.high.ravel()
            diameter = float(np.linalg.norm(self._high.astype(np.float64) - self._low))
            rounding = float(np.finfo(np.float32).eps * np.linalg.norm(np.maximum(abs(self._low), abs(self._high))))
            self._slack = len(policies) * (geometry.GEOMETRIC_MEDIAN_ERROR * diameter + rounding)
        else:
            self._sizes = masks.value_counts(space)
            self._start = np.ravel(getattr(space, "start", 0))

    def _find_voters(self) -> None:
        self._voters = [Voter(member) for member in self.members]  # type: ignore[arg-type]
        self._all_mlps = all(voter.mlp for voter in self._voters)
        self.takes_masks = any(voter.takes_masks for voter in self._voters)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """``to`` and its relatives end up here, and may take members out of the kernels' reach."""
        super()._apply(*args, **kwargs)
        self._find_voters()
        return self

    def ballots(self, observation: Any, memory: Memory, action_masks: np.ndarray | None = None) -> Ballots:
        """A member abstains where its output is not finite, or its action is forbidden."""
        shape = self.observation_space.shape
        if (
            self._all_mlps
            and isinstance(observation, np.ndarray)
            and shape in (observation.shape, observation.shape[1:])
        ):
            batched = observation.shape != shape
            arrays = observation if batched else observation[None]
        else:
            tensor, batched = self.obs_to_tensor(observation)
            arrays = _to_numpy(tensor)
        allowed = None if action_masks is None else masks.checked(action_masks, self.action_space, batch_size(arrays))
        actions, voting = (
            self._from_kernels(arrays, allowed) if self._all_mlps else self._asked(arrays, memory, allowed)
        )
        if allowed is not None:
            voting &= masks.allows(allowed, actions, self._sizes)
        return Ballots(actions, voting, allowed, batched)

    def _from_kernels(self, observations: np.ndarray, allowed: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.ascontiguousarray(observations, np.float32).reshape(len(observations), -1)
        outputs = np.array([voter.outputs(inputs) for voter in self._voters])
        finite = np.isfinite(outputs)
        voting: Any = np.ones(outputs.shape[:2], bool) if finite.all() else finite.all(axis=2)
        if isinstance(self.action_space, spaces.Box):
            return np.minimum(np.maximum(outputs, self._low), self._high), voting
        if allowed is not None:
            outputs[np.array([voter.takes_masks for voter in self._voters])[:, None, None] & ~allowed] = -np.inf
        return outputs.argmax(axis=2, keepdims=True), voting

    def _asked(self, observations: Any, memory: Memory, allowed: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        actions = np.array(
            [voter.actions(observations, memory, k, allowed) for k, voter in enumerate(self._voters)], float
        )
        voting: Any = np.isfinite(actions).all(axis=2)
        if isinstance(self.action_space, spaces.Box):
            return actions, voting
        # SB3's own policies count from 0 whatever the space's start is; ours add it.
        offsets = [self._start * isinstance(member, MlpPolicy | EnsembleVotingPolicy) for member in self.members]
        indices = np.nan_to_num(actions).astype(np.int64) - np.array(offsets)[:, None]
        return indices, voting & ((indices >= 0) & (indices < self._sizes)).all(axis=2)

    def _decide(self, ballots: Ballots) -> tuple[np.ndarray, Any]:
        if isinstance(self.action_space, spaces.Box):
            centre = votes.centre(ballots.actions, ballots.voting, self.vote, self.trim)
            return np.minimum(np.maximum(centre, self._low), self._high).astype(self.action_space.dtype), None
        winners, tolerance = votes.majority(ballots.actions, ballots.voting, self._sizes, ballots.allowed)
        return winners + self._start, tolerance

    def _shaped(self, actions: np.ndarray, batched: bool) -> np.ndarray:
        shape = self.action_space.shape or ()
        return actions.reshape((len(actions), *shape) if batched else shape)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """The vote. It is on deterministic actions whatever `deterministic` says. `state` holds recurrent members'."""
        memory = Memory(state, episode_start)
        return self._on_all_cores(self._vote, observation, memory, action_masks)[0], memory.state()

    def _vote(self, ballots: Ballots) -> tuple[np.ndarray]:
        return (self._shaped(self._decide(ballots)[0], ballots.batched),)

    def _on_all_cores(
        self,
        count_votes: Callable[[Ballots], Sequence[np.ndarray]],
        observation: Any,
        memory: Memory,
        action_masks: np.ndarray | None,
    ) -> Sequence[np.ndarray]:
        """Share a large batch out over as many threads as torch would use. The kernels release the GIL."""
        batched = isinstance(observation, np.ndarray) and observation.shape[1:] == self.observation_space.shape
        count = len(observation) // _STATES_PER_THREAD if self._all_mlps and batched and observation.ndim else 1
        if count < 2 or (count := min(count, th.get_num_threads())) < 2:
            return count_votes(self.ballots(observation, memory, action_masks))
        allowed = None if action_masks is None else masks.checked(action_masks, self.action_space, len(observation))

        def of_part(part: slice) -> Sequence[np.ndarray]:
            return count_votes(self.ballots(observation[part], memory, None if allowed is None else allowed[part]))

        return [np.concatenate(parts) for parts in zip(*in_parts(of_part, len(observation), count), strict=True)]

    def _predict(
        self, observation: PyTorchObs, deterministic: bool = True, action_masks: th.Tensor | None = None
    ) -> th.Tensor:
        """An exporter sees only what torch does. Otherwise the kernels are faster."""
        if th.compiler.is_compiling():
            return acting.act(self, observation, masks=action_masks)[0]
        allowed = None if action_masks is None else _to_numpy(action_masks)
        return th.as_tensor(self.predict(_to_numpy(observation), action_masks=allowed)[0], device=self.device)

    forward = _predict

    def certify(
        self,
        observation: Any,
        n_byzantine: int = 1,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        action_masks: np.ndarray | None = None,
    ) -> Certificate:
        """The vote, and what `n_byzantine` attackers could have done to it or could still do.

        Pass the `state`, `episode_start` and `action_masks` that `predict` gets.
        """
        if n_byzantine < 0 or n_byzantine % 1:
            raise ValueError(f"n_byzantine={n_byzantine} must be a whole number, at least 0")
        certify = functools.partial(self._certify, n_byzantine=n_byzantine)
        return Certificate(*self._on_all_cores(certify, observation, Memory(state, episode_start), action_masks))

    def _certify(self, ballots: Ballots, n_byzantine: int) -> Certificate:
        actions, tolerance, radius = self.judge(ballots, n_byzantine)
        shape = (-1,) if ballots.batched else ()
        return Certificate(self._shaped(actions, ballots.batched), tolerance.reshape(shape), radius.reshape(shape))

    def judge(self, ballots: Ballots, n_byzantine: int) -> Certificate:
        """The certificate, with (N, C) actions."""
        (chosen, tolerance), (actions, voting, *_) = self._decide(ballots), ballots
        if tolerance is None and self.vote == "geometric_median":
            tolerance = np.maximum(voting.sum(axis=0) - len(actions) // 2 - 1, -1)
            radius = votes.radius(actions, voting, chosen, n_byzantine, self._slack)
        else:
            tolerance = voting.all(axis=0) - 1 if tolerance is None else tolerance
            radius = np.where(tolerance >= n_byzantine, 0.0, np.inf)
        return Certificate(chosen, tolerance, radius)

    def save(self, path: archive.File) -> None:
        """Write a zip that holds names, numbers and tensors. Only custom classes are pickled."""
        entries: dict[str, Any] = {}
        data = {"layout": layout.flatten(self, entries), "settings": codec.encode_entries(entries)}
        if self.fixed_statistics is not None:
            data["fixed_statistics"] = codec.encode(dataclasses.asdict(self.fixed_statistics))
        archive.write(path, "EnsembleVotingPolicy", data, {"policy": self.state_dict()})

    @classmethod
    def load(
        cls,
        path: archive.File,
        device: th.device | str = "auto",
        custom_objects: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
    ) -> EnsembleVotingPolicy:
        """Load what `save` wrote. This runs no code from the file unless `allow_pickle` is set.

        :param custom_objects: Replacements by name, such as ``features_extractor_class`` for all members or
            ``2.features_extractor_class`` for one.
        """
        data, tensors = archive.read(path, "EnsembleVotingPolicy")
        given = custom_objects or {}
        replacements = {
            name: given[key] for name in data["settings"] for key in (name.partition(".")[2], name) if key in given
        }
        entries = codec.decode_entries(data["settings"], replacements, allow_pickle)
        for name in replacements.keys() - codec.pickled(data["settings"]):
            if name.endswith(".activation_fn") and codec.decode(data["settings"][name]) is not entries[name]:
                raise ValueError(f"The members' weights fit only their saved activation_fn: leave out {name!r}")
        with seeded(0), archive.networks_within(tensors):
            ensemble = layout.rebuild(data["layout"], entries, cls)
        assert isinstance(ensemble, cls)
        ensemble.load_state_dict(tensors["policy"])
        if "fixed_statistics" in data:
            ensemble.fixed_statistics = FixedStatistics(**codec.decode(data["fixed_statistics"]))
        return ensemble.to(get_device(device))


def _to_numpy(tensor: PyTorchObs) -> Any:
    if isinstance(tensor, dict):
        return {name: value.numpy(force=True) for name, value in tensor.items()}
    return tensor.numpy(force=True)


def _policies(members: Sequence[BaseAlgorithm | BasePolicy]) -> list[BasePolicy]:
    policies = [member.policy if isinstance(member, BaseAlgorithm) else member for member in members]
    if not policies or not all(isinstance(policy, BasePolicy) for policy in policies):
        raise ValueError("An ensemble needs a list of at least one SB3 model or policy")
    for index, policy in enumerate(policies):
        for name in ("observation_space", "action_space"):
            if getattr(policy, name) != getattr(policies[0], name):
                raise ValueError(
                    f"Member {index}'s {name} is {getattr(policy, name)}, but member 0's is "
                    f"{getattr(policies[0], name)}: members must be trained on equal spaces"
                )
    return policies


def _common_statistics(members: Sequence[BaseAlgorithm | BasePolicy]) -> FixedStatistics | None:
    """A bare policy of SB3's does not say what it was trained on."""
    known = [member for member in members if isinstance(member, BaseAlgorithm) or hasattr(member, "fixed_statistics")]
    found = list(map(statistics_of, known))
    described = [each and dataclasses.asdict(each) for each in found]
    if not all(data_equivalence(each, described[0], exact=True) for each in described):
        raise ValueError(
            "The members were trained with different VecNormalize statistics, so no observation suits them all: "
            "train them with one frozen VecNormalize, or with none"
        )
    return found[0] if found else None
