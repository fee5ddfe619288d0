"""A sweep file, expanded into runs."""

import datetime
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from pydantic import NonNegativeInt, PositiveInt

from sb3_frl import limits, registry
from sb3_frl.algorithms import configs
from sb3_frl.experiments import metrics
from sb3_frl.experiments.run import Run
from sb3_frl.experiments.table import COLUMNS
from sb3_frl.registry import canonical, options
from sb3_frl.settings import DEFAULT_AGENTS, Mark, marked, usual_attackers
from sb3_frl.storage import yaml_files
from sb3_frl.storage.literals import interpret

SWEEPS = configs.FOLDER / "sweeps"

BASELINES = ("no_attack", "single_agent", "honest_only")
#: What a run has of these settings if nobody attacks.
_NO_ATTACK = {"attack": None, "attack_kwargs": None, "n_byzantine": None, "placement": "random"}
_ENV_KEYS = ("env_kwargs", "env_wrapper", "sites")

Settings = dict[str, Any]


class _Choice(NamedTuple):
    """One value of a grid key."""

    key: str
    label: str
    overrides: list[tuple[str, Any]]


class _Cell(NamedTuple):
    labels: dict[str, str]
    settings: Settings


@options
class SweepFile:
    env: str | list[str]
    config: str | None = None
    title: str | int | float | datetime.date | None = None
    #: A count (seeds 0, 1, ...) or a list.
    seeds: PositiveInt | list[NonNegativeInt] = 1
    set: dict[str, Any] | None = None
    #: Each key's values, all combined. A list of grids runs each of them.
    grid: dict[str, Any] | list[dict[str, Any]] | None = None
    baselines: list[str] | None = None
    test_episodes: PositiveInt = 10
    #: Tests after the one at round 0, for a run's learning curve. The last is the result.
    curve_points: PositiveInt = 10
    #: Names, or names with their options.
    metrics: object = None
    keep_models: bool = False


def _meaning(name: str, value: Any) -> Any:
    value = value if name in marked(Mark.VERBATIM) else interpret(name, value)
    if name in marked(Mark.NAME) and isinstance(value, list | tuple):
        return [_meaning(name, item) for item in value]
    return canonical(value) if name in marked(Mark.NAME) and isinstance(value, str) else value


def label(name: str, value: object) -> str:
    meaning = _meaning(name, value)
    if isinstance(value, list | tuple):
        return "+".join(label(name, item) for item in value)
    if isinstance(value, Mapping):
        return " ".join(
            f"{key}={label(f'{name}.{key}' if name.startswith('env_kwargs') else str(key), item)}"
            for key, item in value.items()
        )
    if isinstance(meaning, float):
        return f"{meaning:.12g}"
    return "none" if meaning is None else str(meaning if isinstance(meaning, str | int) else value).strip()


def _axis(name: str, values: object) -> list[_Choice]:
    """A mapping names its choices, and each is a set of overrides."""
    if isinstance(values, Mapping):
        if not all(isinstance(overrides, Mapping | None) for overrides in values.values()):
            raise ValueError(f"grid: {name} must list values, or map each label to the settings that it changes")
        choices = [
            _Choice(name, "none" if key is None else str(key), list((each or {}).items()))
            for key, each in values.items()
        ]
    else:
        listed = values if isinstance(values, list | range) else [values]
        choices = [_Choice(name, label(name, value), [(name, value)]) for value in listed]
    if not choices or len({choice.label for choice in choices}) < len(choices):
        raise ValueError(f"grid: {name} must have at least one value, and none twice")
    return choices


@dataclass
class Plan:
    title: str
    #: The grid's keys, in the file's order.
    keys: list[str]
    runs: list[Run]
    #: By their columns in ``results.csv``.
    metrics: dict[str, metrics.Choice]
    keep_models: bool


def load(source: str | os.PathLike | Mapping[str, Any]) -> Plan:
    """Read a sweep file, a shipped one by its name, or the same keys in a dict."""
    path = None if isinstance(source, Mapping) else configs.locate(source, SWEEPS, "sweep")
    document = source if isinstance(source, Mapping) else yaml_files.read(cast(Path, path))
    verbatim = ("set", "grid", "title", "env", "config", "metrics")
    spec = registry.build(
        SweepFile, {k: v if k in verbatim else interpret(k, v) for k, v in document.items()}, "sweep key"
    )
    config: str | os.PathLike | None = spec.config
    if path is not None and config is not None and (path.parent / config).is_file() and path.parent / config != path:
        config = path.parent / config
    named = spec.env if isinstance(spec.env, list) else [spec.env]
    envs = list(dict.fromkeys(configs.plain_id(env, path) if path else configs.imported(env) for env in named))
    seeds = range(spec.seeds) if isinstance(spec.seeds, int) else list(dict.fromkeys(spec.seeds))
    grids = [
        [_axis(*item) for item in grid.items()]
        for grid in (spec.grid if isinstance(spec.grid, list) else [spec.grid or {}])
    ]
    limits.SWEEP_RUNS.check(len(envs) * len(seeds) * sum(math.prod(map(len, axes)) for axes in grids))
    baselines = list(dict.fromkeys(map(canonical, spec.baselines or [])))
    registry.check_keys("baseline", baselines, BASELINES)
    keys = list(dict.fromkeys([axis[0].key for axes in grids for axis in axes] + ["baseline"] * bool(baselines)))
    if clash := {"seed", "env"} & {*keys, *(spec.set or {})}:
        raise ValueError(f"{clash.pop()!r} cannot be set or swept here: list seeds and env at the top of the file")
    columns = metrics.columns(spec.metrics if isinstance(spec.metrics, list) else [spec.metrics or {}])
    if taken := columns.keys() & {*keys, *COLUMNS}:
        raise ValueError(f"metrics: results.csv has a column {taken.pop()!r} already: give the metric a column: NAME")

    cells = []
    for env in envs:
        entry = configs.entry(config, env)

        def settle(choices: Iterable[_Choice], entry: Settings = entry) -> Settings:
            overrides = [*(spec.set or {}).items(), *(override for choice in choices for override in choice.overrides)]
            settings = configs.merged(entry, overrides)
            if path is not None:
                settings = configs.from_file(settings, path)
            elif isinstance(settings.get("server_env"), str):
                settings["server_env"] = configs.imported(settings["server_env"])
            return {name: _meaning(name, value) for name, value in settings.items() if name != "seed"}

        combinations = itertools.chain.from_iterable(itertools.product(*axes) for axes in grids)
        own = [_Cell({choice.key: choice.label for choice in choices}, settle(choices)) for choices in combinations]
        extra = [cell for name in baselines for cell in _baselines(name, settle([]), own)]
        if baselines or any("attack" in cell.settings or "attack" in cell.labels for cell in own):
            own = [
                cell if cell.settings.get("attack") else _Cell(cell.labels, cell.settings | _NO_ATTACK) for cell in own
            ]
        cells += [(env, cell) for cell in _distinct([*own, *extra], keys)]
    runs = [
        Run(env, cell.labels, seed, cell.settings, spec.test_episodes, spec.curve_points)
        for seed in seeds
        for env, cell in cells
    ]
    if not runs:
        raise ValueError("The sweep has no runs: give it at least one env, seed and grid")
    return Plan(str(spec.title or (path.stem if path else "Sweep")), keys, runs, columns, spec.keep_models)


def _distinct(cells: Iterable[_Cell], keys: Sequence[str]) -> list[_Cell]:
    """Grids may overlap. A cell that several of them hold is one cell, whatever the order of their keys."""
    found: dict[tuple[tuple[str, str], ...], _Cell] = {}
    for labels, settings in cells:
        ordered = {key: labels[key] for key in keys if key in labels}
        first = found.setdefault(tuple(ordered.items()), _Cell(ordered, settings))
        if repr(sorted(first.settings.items())) != repr(sorted(settings.items())):
            raise ValueError(f"Two grids give the cell {ordered} different settings: rename a label in one of them")
    return list(found.values())


def _head_count(settings: Settings, honest_only: bool) -> int:
    n_agents, placement = settings.get("n_agents") or DEFAULT_AGENTS, settings.get("placement")
    attackers = len(placement) if isinstance(placement, list | tuple) else settings.get("n_byzantine")
    if not isinstance(n_agents, int | float) or not isinstance(attackers, int | float | None):
        raise ValueError(f"n_agents={n_agents!r} and n_byzantine={attackers!r} must be whole numbers")
    attackers = usual_attackers(int(n_agents)) if attackers is None else attackers
    return int(n_agents - attackers if honest_only else n_agents)


def _envs(name: str, settings: Settings) -> list[tuple[str, Settings]]:
    """The settings of each env that a baseline trains in, for one cell, with a note that tells them apart."""
    env = {key: settings.get(key) for key in _ENV_KEYS}
    if not isinstance(env["sites"], list) or name == "no_attack":
        return [("", env)]
    if name == "honest_only":
        raise ValueError(
            "The baseline honest_only cannot know which sites to keep: add a cell with fedavg and sites of its own"
        )
    alone = (
        {key: value for key, value in site.items() if key != "count"} for site in env["sites"] if isinstance(site, dict)
    )
    return [(f"sites entry {number}", env | {"sites": [site]}) for number, site in enumerate(alone)]


def _baselines(name: str, base: Settings, cells: Sequence[_Cell]) -> list[_Cell]:
    """Plain averaging with no attack, by all agents, by one, or by as many as are honest under attack.

    If that number or the env differs between the cells, each case gets a baseline.
    """
    compared = [cell.settings for cell in cells if cell.settings.get("attack") or name == "no_attack"]
    compared = compared or [cell.settings for cell in cells]
    differing = [key for key in _ENV_KEYS if len({repr(settings.get(key)) for settings in compared}) > 1]
    cases = {}
    for settings in compared:
        count = 1 if name == "single_agent" else _head_count(settings, name == "honest_only")
        for note, env in _envs(name, settings):
            notes = (*(repr(settings.get(key)) for key in differing), note)
            cases[0 if env["sites"] else count, notes] = env | {"n_agents": None if env["sites"] else count}
    plain = base | _NO_ATTACK | {"aggregator": "fedavg", "aggregator_kwargs": None, "n_groups": 1}
    found = []
    for (count, notes), env in sorted(cases.items()):
        agents = f"{count} agents" if count and len({count for count, _ in cases}) > 1 else ""
        text = ", ".join(filter(None, [agents, *notes]))
        settings = {key: value for key, value in (plain | env).items() if value is not None or key not in env}
        found.append(_Cell({"baseline": f"{name} ({text})" if text else name}, settings))
    return found
