"""Named numbers that sites report for logs and callbacks. Training never depends on them.

A single number, such as a loss, is named by its log tag. An array has an entry for each of the reply's episodes, and is
named by its key in the env's ``info``.
"""

import contextlib
import dataclasses
import itertools
import math
import numbers
import statistics
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sb3_frl.federation.messages import Metrics, Reply
from sb3_frl.federation.report import RoundReport

#: The most names of one site, and the most characters of a name.
MOST_NAMES, NAME_LENGTH = 32, 48
SUCCESS = "is_success"
_MONITORS_OWN = ("r", "l", "t")


def is_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= NAME_LENGTH and name.isprintable()


def _numbers(values: Mapping[Any, Any]) -> dict[str, float]:
    found = {}
    for name, value in values.items():
        if isinstance(value, numbers.Real | np.generic | np.ndarray) and is_name(name):
            array = np.asarray(value)
            if array.size == 1 and array.dtype.kind in "biuf" and math.isfinite(array.item()):
                found[name] = float(array.item())
    return found


def episode_values(info: Mapping[str, Any]) -> dict[str, float]:
    """From an episode's last ``info``: ``is_success``, and the numbers among a ``Monitor``'s ``info_keywords``."""
    episode = info.get("episode")
    named = {key: episode[key] for key in episode if key not in _MONITORS_OWN} if isinstance(episode, dict) else {}
    return _numbers({SUCCESS: info.get(SUCCESS), **named}) if named or SUCCESS in info else {}


def pack(latest: Mapping[str, Any], episodes: Sequence[Mapping[str, float]] = ()) -> Metrics:
    """A reply's `metrics`, from numbers by their tags and each episode's `episode_values`. NaN marks a gap."""
    keys = dict.fromkeys(key for episode in episodes for key in episode)
    columns = {key: np.array([episode.get(key, np.nan) for episode in episodes]) for key in keys}
    return dict(itertools.islice((columns | _numbers(latest)).items(), MOST_NAMES))


def _readable(reply: Reply) -> dict[str, np.ndarray]:
    """The well-formed entries. The others cost the reply nothing."""
    found = {}
    for name, value in itertools.islice(reply.metrics.items(), MOST_NAMES):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            if is_name(name) and (not isinstance(value, Collection) or _fits(value, len(reply.returns))):
                array = np.asarray(value)
                if array.ndim <= 1 and array.dtype.kind in "biuf":
                    found[name] = np.where(np.abs(array) < 1e100, array, np.nan)
    return found


def _fits(values: Collection[Any], most: int) -> bool:
    return getattr(values, "ndim", 1) == 0 or len(values) <= most


def _tag(key: str) -> str:
    return "rollout/success_rate" if key == SUCCESS else f"rollout/ep_{key}_mean"


class SiteMetrics:
    """Each agent's latest numbers, and its values of the last `window` episodes."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._received: dict[int, dict[str, np.ndarray]] = {}
        self._recent: dict[int, dict[str, deque[float]]] = {}

    def receive(self, reply: Reply) -> None:
        """Keep the metrics of a reply that the server has accepted, until its round ends."""
        if isinstance(reply.metrics, dict) and reply.metrics:
            self._received[int(reply.agent)] = _readable(reply)
        elif self._received:
            self._received.pop(int(reply.agent), None)

    def _note(self, agent: int, metrics: Mapping[str, np.ndarray]) -> None:
        recent = self._recent.setdefault(agent, {})
        for name, values in metrics.items():
            tag, length = (_tag(name), self._window) if values.ndim else (name, 1)
            if (known := values[~np.isnan(values)].tolist()) and (tag in recent or len(recent) < MOST_NAMES):
                recent.setdefault(tag, deque(maxlen=length)).extend(known)

    def _medians(self, agents: Collection[int]) -> dict[str, float]:
        """A minority can neither move a tag past the others' values nor make one up."""
        means: dict[str, list[float]] = {}
        for agent in agents:
            for tag, values in self._recent.get(agent, {}).items():
                means.setdefault(tag, []).append(statistics.fmean(values))
        return {tag: statistics.median(values) for tag, values in means.items() if 2 * len(values) > len(agents)}

    def add_to(self, report: RoundReport, members: Sequence[Sequence[int]], attackers: Collection[int]) -> RoundReport:
        """The report with this round's metrics, and their medians over each group's honest `members`."""
        groups = []
        for group in report.groups:
            sent = {agent: self._received[agent] for agent in group.replied.tolist() if agent in self._received}
            for agent, metrics in sent.items():
                self._note(agent, metrics)
            medians = self._medians([agent for agent in members[group.group] if agent not in attackers])
            groups.append(dataclasses.replace(group, metrics=sent, medians=medians))
        self._received = {}
        return dataclasses.replace(report, groups=groups)

    def __bool__(self) -> bool:
        return bool(self._received or self._recent)
