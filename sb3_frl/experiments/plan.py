"""A sweep file, expanded into runs."""

import itertools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from sb3_frl import limits, registry
from sb3_frl.algorithms import configs
from sb3_frl.experiments.run import Run
from sb3_frl.registry import canonical, options
from sb3_frl.settings import DEFAULT_AGENTS, usual_attackers
from sb3_frl.storage import yaml_files
from sb3_frl.storage.literals import interpret

SWEEPS = configs.FOLDER / "sweeps"
_NAMED = ("aggregator", "attack", "estimator", "server_step", "placement", "vote", "engine")

#: Baselines by name: what each changes, given the number of honest agents.
BASELINES = {
    "no_attack": lambda honest: {},
    "single_agent": lambda honest: {"n_agents": 1},
    "honest_only": lambda honest: {"n_agents": honest},
}


@options
class SweepFile:
    env: str | list[str]
    config: str | None = None
    title: str | None = None
    #: A count (seeds 0, 1, ...) or a list.
    seeds: PositiveInt | list[NonNegativeInt] = 1
    set: dict[str, Any] | None = None
    #: Each key's values, all combined. A list of grids runs each of them.
    grid: dict[str, Any] | list[dict[str, Any]] | None = None
    baselines: list[str] | None = None
    test_episodes: PositiveInt = 10
    #: Tests during a run, for its learning curve. The last is the result.
    curve_points: PositiveInt = 10


def _meaning(name: str, value: Any) -> Any:
    value = value if name in ("tensorboard_log", "cluster", "server_env") else interpret(name, value)
    if name in _NAMED and isinstance(value, list | tuple):
        return [_meaning(name, item) for item in value]
    return canonical(value) if name in _NAMED and isinstance(value, str) else value


def label(name: str, value: Any) -> str:
    meaning = _meaning(name, value)
    if isinstance(value, list | tuple):
        return "+".join(label(name, item) for item in value)
    if isinstance(value, Mapping):
        return " ".join(f"{key}={label(str(key), item)}" for key, item in value.items())
    if isinstance(meaning, float):
        return f"{meaning:.12g}"
    return "none" if meaning is None else str(meaning if isinstance(meaning, str | int) else value).strip()


def _axis(name: str, values: Any) -> list[tuple[str, str, list[tuple[str, Any]]]]:
    """Each choice's key, label and overrides. A mapping names its choices, and each is a set of overrides."""
    if isinstance(values, Mapping):
        if not all(isinstance(overrides, Mapping | None) for overrides in values.values()):
            raise ValueError(f"grid: {name} must list values, or map each label to the settings that it changes")
        choices = [
            (name, "none" if key is None else str(key), list((each or {}).items())) for key, each in values.items()
        ]
    else:
        choices = [(name, label(name, v), [(name, v)]) for v in (values if isinstance(values, list) else [values])]
    if not choices or len({choice[1] for choice in choices}) < len(choices):
        raise ValueError(f"grid: {name} must have at least one value, and none twice")
    return choices


@dataclass
class Plan:
    title: str
    #: The grid's keys, in the file's order.
    keys: list[str]
    runs: list[Run]


def load(source: str | os.PathLike | Mapping[str, Any]) -> Plan:
    """Read a sweep file, a shipped one by its name, or the same keys in a dict."""
    path = None if isinstance(source, Mapping) else configs.locate(source, SWEEPS, "sweep")
    document: Any = source if path is None else yaml_files.read(path)
    spec = registry.build(
        SweepFile,
        {k: v if k in ("set", "grid", "title") else interpret(k, v) for k, v in document.items()},
        "sweep key",
    )
    config: Any = spec.config
    if path is not None and config is not None and (path.parent / config).is_file() and path.parent / config != path:
        config = path.parent / config
    envs = spec.env if isinstance(spec.env, list) else [spec.env]
    seeds: Any = range(spec.seeds) if isinstance(spec.seeds, int) else list(dict.fromkeys(spec.seeds))
    grids = [
        [_axis(*item) for item in grid.items()]
        for grid in (spec.grid if isinstance(spec.grid, list) else [spec.grid or {}])
    ]
    limits.SWEEP_RUNS.check(len(envs) * len(seeds) * sum(math.prod(map(len, axes)) for axes in grids))
    baselines = [canonical(name) for name in spec.baselines or []]
    registry.check_keys("baseline", baselines, BASELINES)

    cells = []
    for env in envs:
        base = configs.merged(configs.entry(config, env), (spec.set or {}).items())
        for choices in itertools.chain.from_iterable(itertools.product(*axes) for axes in grids):
            settings = configs.merged(base, [override for choice in choices for override in choice[2]])
            cells.append((env, {name: text for name, text, _ in choices}, settings))
        cells += [(env, {"baseline": name}, _baseline(name, base)) for name in baselines]
    keys = list(dict.fromkeys(name for _, labels, _ in cells for name in labels))
    if clash := {"seed", "env"} & {*keys, *(spec.set or {})}:
        raise ValueError(f"{clash.pop()!r} cannot be set or swept here: list seeds and env at the top of the file")
    runs = [
        Run(
            env,
            labels,
            seed,
            {k: _meaning(k, v) for k, v in settings.items() if k != "seed"},
            spec.test_episodes,
            spec.curve_points,
        )
        for seed in seeds
        for env, labels, settings in cells
    ]
    if not runs:
        raise ValueError("The sweep has no runs: give it at least one env, seed and grid")
    return Plan(spec.title or (path.stem if path else "Sweep"), keys, runs)


def _baseline(name: str, base: Mapping[str, Any]) -> dict[str, Any]:
    """Plain averaging with no attack, by all agents, by one, or by as many as are honest under attack."""
    n_agents = interpret("n_agents", base.get("n_agents")) or DEFAULT_AGENTS
    attackers = interpret("n_byzantine", base.get("n_byzantine"))
    honest = n_agents - (usual_attackers(n_agents) if attackers is None else attackers)
    clean = dict.fromkeys(("attack", "attack_kwargs", "n_byzantine", "aggregator_kwargs"))
    return {**base, **clean, "aggregator": "fedavg", "n_groups": 1, "placement": "random", **BASELINES[name](honest)}
