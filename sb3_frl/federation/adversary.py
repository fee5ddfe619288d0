"""The simulated adversary: it poisons the attackers' experience, or rewrites their rows after probing the server."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from sb3_frl import geometry, rng
from sb3_frl.aggregators.base import Play, Round, State
from sb3_frl.aggregators.pipeline import Pipeline, screen
from sb3_frl.attacks import ATTACKS, Attack, Poison, View
from sb3_frl.attacks.base import Claims, Replica
from sb3_frl.federation.inbox import Inbox
from sb3_frl.registry import build, keywords, options


@options
class Threat:
    """The options that every attack takes."""

    start_round: NonNegativeInt = 0
    knowledge: Literal["full", "partial"] = "full"
    #: Bursts: the rounds of attack and the honest rounds that follow each other from `start_round` on.
    burst: PositiveInt = 1
    pause: NonNegativeInt = 0

    def is_active(self, round_: int) -> bool:
        return round_ >= self.start_round and (round_ - self.start_round) % (self.burst + self.pause) < self.burst


@dataclasses.dataclass
class Target:
    """One group's round, as far as the adversary can reach it."""

    round: Round
    #: (n, d): what the rule is about to see. The adversary writes into it.
    rows: np.ndarray
    #: (n,): the rows that attackers send in this round.
    forgeable: np.ndarray
    pipeline: Pipeline
    states: Sequence[State]
    #: Plays other episodes than the server's own.
    play: Play
    replicate: Callable[[], Replica]


def make_attack(choice: object, given: Mapping[str, object] | None) -> tuple[Attack | None, Threat]:
    attacks, shared = ATTACKS.create([] if choice is None else [choice], given, keywords(Threat))
    for attack in attacks:
        if not (_forges(attack) or _misreports(attack) or isinstance(attack.poison, Poison)):
            raise ValueError(f"{type(attack).__name__} must define forge(self, view), or set poison = Poison(...)")
    return attacks[0] if attacks else None, build(Threat, shared, "attack option")


def _forges(attack: Attack | None) -> bool:
    return attack is not None and type(attack).forge is not Attack.forge


def _misreports(attack: Attack | None) -> bool:
    return attack is not None and type(attack).misreport is not Attack.misreport


class Adversary:
    """:param place: Gives the attackers' ids for a seed. They stay the same if the model is seeded anew."""

    def __init__(self, attack: Attack | None, threat: Threat, place: Callable[[int], Iterable[int]], seed: int) -> None:
        self.attack, self.threat, self._place, self._seed = attack, threat, place, seed
        self.byzantine = frozenset(place(seed))
        self.state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "state": self.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seed, self.state = int(state["seed"]), state["state"]
        self.byzantine = frozenset(self._place(self._seed))

    def attackers(self, round_: int) -> frozenset[int]:
        return self.byzantine if self.attack and self.threat.is_active(round_) else frozenset()

    def poisons(self, round_: int) -> dict[int, Poison]:
        poison = self.attack and self.attack.poison
        return dict.fromkeys(self.attackers(round_), poison) if poison else {}

    def misreport(self, inbox: Inbox) -> None:
        """Replace the returns and the summaries of observations that attackers have sent."""
        if not _misreports(self.attack):
            return
        assert self.attack is not None
        liars = np.isin(inbox.broadcast.agents, list(self.attackers(inbox.broadcast.round) - {*inbox.missing}))
        if liars.any():
            truth = Claims(inbox.returns[liars], inbox.moments[liars, 0], inbox.moments[liars, 1])
            lies = Claims(*self.attack.misreport(truth, inbox.broadcast.round))
            if (shapes := [np.shape(lie) for lie in lies]) != (wanted := [claim.shape for claim in truth]):
                raise ValueError(f"misreport must return Claims of shapes {wanted}, not {shapes}")
            inbox.returns[liars], inbox.moments[liars, 0], inbox.moments[liars, 1] = lies

    def rewrite(self, targets: Sequence[Target], seed: int) -> list[dict[str, float]]:
        """Replace the attackers' rows, and return the attack's notes for each group."""
        if not _forges(self.attack) or not any(target.forgeable.any() for target in targets):
            return [{} for _ in targets]
        assert self.attack is not None
        views: list[View] = []
        views += [self._view(target, views, seed) for target in targets]
        for target, view in zip(targets, views, strict=True):
            if len(view.own):
                rows = np.asarray(self.attack.forge(view), np.float64)
                if rows.shape not in (view.own.shape, view.own.shape[1:]):
                    raise ValueError(
                        f"The attack must return shape {view.own.shape[1:]} or {view.own.shape}, not {rows.shape}"
                    )
                target.rows[target.forgeable] = rows
        return [view.notes for view in views]

    def _view(self, target: Target, groups: Sequence[View], seed: int) -> View:
        rows, bad, round_ = target.rows, target.forgeable, target.round
        assert round_.parameters is not None and round_.agents is not None and round_.ages is not None
        sound = screen(geometry.norms(rows))
        usable = rows if sound is None else np.where(sound[:, None], rows, 0.0)
        partial, own, fresh = self.threat.knowledge == "partial", usable[bad], round_.ages == 0
        honest = own if partial else usable[fresh & ~bad]
        # With partial knowledge, copies of the attackers' own rows take the place of the rows that they cannot see.
        imagined = np.resize(own, rows.shape) if partial else usable.copy()
        known, attackers = own if partial else usable[fresh], round_.agents[bad]
        places, key = np.flatnonzero(bad), rng.key(seed, "attack", round_.group, round_.number)

        # The attacker knows the rule and its state, but neither the server's random draws nor its episodes.
        guess = None if round_.server_update is None or not len(known) else geometry.mean(known)
        probing = dataclasses.replace(round_, key=rng.key(key, "oracle"), server_update=guess, play=target.play)

        def oracle(forged: np.ndarray | None) -> np.ndarray:
            if forged is None and partial:
                alone = dataclasses.replace(probing, agents=attackers, ages=None)
                return target.pipeline(own, alone, target.states, probe=True).update
            imagined[places] = own if forged is None else forged
            return target.pipeline(imagined, probing, target.states, probe=True).update

        return View(
            own=own,
            known=known,
            honest=honest if len(honest) else own,
            n=len(rows),
            oracle=oracle,
            parameters=round_.parameters.copy(),
            round=round_.number,
            group=round_.group,
            attackers=attackers,
            groups=groups,
            state=self.state,
            key=key,
            lasting_key=rng.key(seed, "attack", round_.group),
            partial=partial,
            _replicate=target.replicate,
        )
