"""Config files in RL Zoo's format: for each env id, the constructor's arguments and how to build the env."""

import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sb3_frl import extras
from sb3_frl.methods.sb3_algorithms import stock_name
from sb3_frl.registry import canonical, unknown
from sb3_frl.settings import DEFAULT_AGENTS
from sb3_frl.sources.ids import is_atari
from sb3_frl.storage import yaml_files
from sb3_frl.storage.literals import interpret

_PACKAGE = Path(__file__).parent.parent
#: Inside the package in a wheel, and beside it in a checkout.
FOLDER = next(path for path in (_PACKAGE / "zoo_configs", _PACKAGE.parent / "zoo_configs") if path.is_dir())
#: The steps of all agents, and of each.
STEP_BUDGETS = ("n_timesteps", "steps_per_site")


def names(folder: Path = FOLDER) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yml"))


def zoo_folder() -> Path:
    """Where the installed RL Zoo has its own files. This does not import it, which would patch Gymnasium."""
    spec = importlib.util.find_spec("rl_zoo3")
    if spec is None or spec.origin is None:
        raise extras.missing("A config of RL Zoo", "zoo")
    return Path(spec.origin).parent / "hyperparams"


def _algorithm_of(stem: str) -> str | None:
    """RL Zoo names each file after its algorithm."""
    return "ARS" if stem == "ars" else stock_name(stem)


def locate(name_or_path: str | os.PathLike, folder: Path = FOLDER, kind: str = "config") -> Path:
    """A file, or else the shipped file of that name, or else RL Zoo's config for the algorithm of that name."""
    if Path(name_or_path).is_file():
        return Path(name_or_path)
    name = canonical(str(name_or_path)).removesuffix(".yml")
    if name in names(folder):
        return folder / f"{name}.yml"
    if folder == FOLDER and (algorithm := _algorithm_of(name)):
        for stem in names(zoo_folder()):
            if _algorithm_of(stem) == algorithm:
                return zoo_folder() / f"{stem}.yml"
    has_zoo = folder == FOLDER and importlib.util.find_spec("rl_zoo3") is not None
    known = [*names(folder), *(filter(_algorithm_of, names(zoo_folder())) if has_zoo else ())]
    raise unknown(f"{kind} (it is no file either)", str(name_or_path), known)


def _merged(base: Mapping[Any, Any], overrides: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result = dict(base)
    for name, value in overrides:
        if isinstance(name, str) and "." in name:
            name, _, rest = name.partition(".")
            value = {rest: value}
        old = result.get(name)
        if str(name).endswith("_kwargs") or name == "normalize":
            old, value = interpret(name, old), interpret(name, value)
        if isinstance(value, Mapping) and (str(name).endswith("_kwargs") or isinstance(old, Mapping)):
            value = _merged(old if isinstance(old, Mapping) else {}, value.items())
        result[name] = value
    return result


def _for_each_site(entry: Mapping[str, Any]) -> dict[str, Any]:
    """An entry that says nothing of a federation was tuned for one learner, so each site gets its steps."""
    if entry.keys() & {"algorithm", "n_agents", "sites", "n_rounds", "steps_per_site"}:
        return dict(entry)
    return {"steps_per_site" if name == "n_timesteps" else name: value for name, value in entry.items()}


def with_algorithm(entry: Mapping[str, Any], path: str | os.PathLike) -> dict[str, Any]:
    """The entry, with the algorithm that its file is named after, unless it names one itself."""
    algorithm = _algorithm_of(Path(path).stem)
    return (
        dict(entry) if algorithm is None or "algorithm" in entry else _for_each_site(entry) | {"algorithm": algorithm}
    )


def no_algorithm(path: object) -> ValueError:
    return ValueError(
        f"{path} does not say which algorithm it is for: set algorithm, there or as an override, or name the file "
        "after it, as in sac.yml"
    )


def merged(config: Mapping[str, Any], overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A config's entry with overrides. The ``*_kwargs`` merge key by key, and ``a.b`` is short for ``a: {b: ...}``.

    An overriding ``n_rounds``, ``n_timesteps`` or ``steps_per_site`` replaces the config's budget of any kind. A
    config's own ``n_timesteps`` counts for nothing beside ``n_rounds``: it is there because RL Zoo insists on it.
    """
    overrides = [(str(name), value) for name, value in overrides]
    named = _merged({}, overrides)
    config = _for_each_site(config) if "algorithm" in named else config
    replaced = set(inner if isinstance(inner := named.get("algorithm_kwargs"), Mapping) else ())
    for same in (STEP_BUDGETS, ("n_envs", "envs_per_site")):
        replaced.update(same if named.keys() & same else ())
    result = _merged({name: value for name, value in config.items() if name not in replaced}, overrides)
    if "algorithm" in result and "n_envs" in result:
        result.setdefault("envs_per_site", result.pop("n_envs"))
    budget = "steps_per_site" if "steps_per_site" in result else "n_timesteps"
    rounds, steps = (interpret(name, result.get(name)) for name in ("n_rounds", budget))
    if rounds is not None and budget not in named:
        result.pop(budget, None)
    elif rounds is not None and steps is not None and "n_rounds" not in named:
        del result["n_rounds"]
    return result


def _positive(name: str, value: object) -> int | None:
    number = interpret(name, value)
    if number is not None and not (type(number) in (int, float) and 1 <= number < math.inf):
        raise ValueError(f"Bad setting {name}={number!r}: it must be a positive number")
    return None if number is None else int(number)


def pop_budget(entry: dict[str, Any], n_agents: object) -> int | None:
    """Take ``n_timesteps`` or ``steps_per_site`` out of an entry, and return the steps of all agents."""
    total, each = (_positive(name, entry.pop(name, None)) for name in STEP_BUDGETS)
    if total and each:
        raise ValueError("Both n_timesteps and steps_per_site are set: keep one")
    return total if each is None else each * (_positive("n_agents", n_agents or None) or DEFAULT_AGENTS)


def plain_id(env_id: str, origin: object) -> str:
    """An env id from a file. Gymnasium would import the module in ``module:Env``, which no file may ask for."""
    module, colon, name = env_id.strip().partition(":")
    if colon and module not in sys.modules:
        raise ValueError(
            f"{origin}: {env_id!r} would import {module!r}, and files never import anything: "
            f"if you trust it, pass --import {module}, or import it in Python"
        )
    return name.rpartition(":")[2] if colon else module


def imported(env_id: str) -> str:
    """An env id that the user gave directly. For ``module:Env`` the module is imported, as Gymnasium does."""
    if ":" in env_id:
        importlib.import_module(env_id.strip().partition(":")[0])
    return plain_id(env_id, "env")


def from_file(settings: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """Settings that a file gave. They may choose neither a module to import nor a machine to connect to."""
    if settings.get("cluster") is not None:
        raise ValueError(
            f"{origin}: a file cannot name a cluster, whose nodes can run code here: "
            "give it on the command line or in Python"
        )
    server_env = settings.get("server_env")
    if not isinstance(server_env, str | None):
        raise ValueError(f"{origin}: server_env must be one env id, not {server_env!r}")
    return {**settings, "server_env": plain_id(server_env, origin)} if server_env else dict(settings)


def entry(name_or_path: str | os.PathLike | None, env_id: str) -> dict[str, Any]:
    """The config's settings for one env, or its ``atari`` or ``default`` ones. With no config, none."""
    if name_or_path is None:
        return {}
    path = locate(name_or_path)
    document = yaml_files.read(path)
    misspelt = any(canonical(str(name)) == canonical(env_id) for name in document)
    key = (
        env_id if env_id in document or misspelt else "atari" if "atari" in document and is_atari(env_id) else "default"
    )
    if key not in document:
        raise unknown(f"env in {path.name}", env_id, map(str, document))
    settings = document[key] or {}
    not_indented = not settings and not all(isinstance(value, dict | None) for value in document.values())
    if not_indented or not isinstance(settings, dict):
        raise ValueError(f"{path}: {env_id} must be followed by indented lines of the form 'key: value'")
    inner = interpret("algorithm_kwargs", settings.get("algorithm_kwargs"))
    if isinstance(inner, dict) and (twice := sorted(inner.keys() & settings.keys())):
        raise ValueError(f"{path}: {twice[0]!r} is set both in algorithm_kwargs and beside it: keep one")
    return from_file(with_algorithm(settings, path), path)
