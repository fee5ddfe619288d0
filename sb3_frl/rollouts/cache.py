"""The copies of envs that one process keeps between rounds."""

from collections.abc import Sequence

import gymnasium as gym

from sb3_frl.rollouts.episodes import EnvError
from sb3_frl.sources.base import EnvSource
from sb3_frl.sources.factory import close_quietly


class EnvCache:
    """Agents share the copies of a shareable source, and own all others."""

    def __init__(self) -> None:
        self._copies: dict[object, list[gym.Env]] = {}
        self._exclusive: object = None

    @staticmethod
    def _key(source: EnvSource, owner: int) -> object:
        return source.origin if source.info.shareable else owner

    def _copy(self, key: object, index: int, source: EnvSource, owner: int) -> gym.Env:
        copies = self._copies.setdefault(key, [])
        if index == len(copies):
            try:
                copies.append(source.make())
            except Exception as error:
                raise EnvError(owner) from error
        return copies[index]

    def lend(self, sources: Sequence[EnvSource], owners: Sequence[int]) -> list[gym.Env]:
        """A different env for each entry."""
        envs, used = [], dict.fromkeys(map(self._key, sources, owners, strict=True), 0)
        for source, owner in zip(sources, owners, strict=True):
            key = self._key(source, owner)
            envs.append(self._copy(key, used[key], source, owner))
            used[key] += 1
        return envs

    def lend_exclusively(self, source: EnvSource, owner: int) -> gym.Env:
        """An env of which a process can hold only one. The last such env is closed, unless it can serve again."""
        key = source.origin if source.behaviour.repeats else owner
        if key != self._exclusive:
            self._close(self._exclusive)
        self._exclusive = key
        return self._copy(key, 0, source, owner)

    def discard(self, source: EnvSource, owner: int) -> None:
        """Close the copies that this agent uses, so that it gets new ones."""
        self._close(self._key(source, owner))
        self._close(self._exclusive)

    def close(self) -> None:
        for key in list(self._copies):
            self._close(key)

    def _close(self, key: object) -> None:
        for env in self._copies.pop(key, []):
            close_quietly(env)
