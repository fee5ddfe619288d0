"""Config files in RL Zoo's format: for each env id, the constructor's arguments and how to build the env."""

import importlib
import math
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sb3_frl.registry import canonical, unknown
from sb3_frl.storage import yaml_files
from sb3_frl.storage.literals import interpret

_PACKAGE = Path(__file__).parent.parent
#: Inside the package in a wheel, and beside it in a checkout.
FOLDER = next(path for path in (_PACKAGE / "zoo_configs", _PACKAGE.parent / "zoo_configs") if path.is_dir())


def names(folder: Path = FOLDER) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yml"))


def locate(name_or_path: str | os.PathLike, folder: Path = FOLDER, kind: str = "config") -> Path:
    """A file, or else the shipped file of that name."""
    if Path(name_or_path).is_file():
        return Path(name_or_path)
    name = canonical(str(name_or_path)).removesuffix(".yml")
    if name not in names(folder):
        raise unknown(f"{kind} (it is no file either)", str(name_or_path), names(folder))
    return folder / f"{name}.yml"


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


def merged(config: Mapping[str, Any], overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A config's entry with overrides. The ``*_kwargs`` merge key by key, and ``a.b`` is short for ``a: {b: ...}``.

    An overriding ``n_rounds`` or ``n_timesteps`` replaces the config's budget of either kind. A config's own
    ``n_timesteps`` counts for nothing beside ``n_rounds``: it is there because RL Zoo insists on it.
    """
    overrides = [(str(name), value) for name, value in overrides]
    result, named = _merged(config, overrides), {name for name, _ in overrides}
    rounds, steps = (interpret(name, result.get(name)) for name in ("n_rounds", "n_timesteps"))
    if rounds is not None and "n_timesteps" not in named:
        result.pop("n_timesteps", None)
    elif rounds is not None and steps is not None and "n_rounds" not in named:
        del result["n_rounds"]
    return result


def timesteps(value: object) -> int | None:
    """What the setting ``n_timesteps`` means."""
    steps = interpret("n_timesteps", value)
    if steps is not None and not (type(steps) in (int, float) and 1 <= steps < math.inf):
        raise ValueError(f"Bad setting n_timesteps={steps!r}: it must be a positive number, such as 1e6")
    return None if steps is None else int(steps)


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
    """The config's settings for one env, or its ``default`` ones. With no config, none."""
    if name_or_path is None:
        return {}
    path = locate(name_or_path)
    document = yaml_files.read(path)
    misspelt = any(canonical(str(name)) == canonical(env_id) for name in document)
    if env_id not in document and (misspelt or "default" not in document):
        raise unknown(f"env in {path.name}", env_id, map(str, document))
    settings = document[env_id if env_id in document else "default"] or {}
    not_indented = not settings and not all(isinstance(value, dict | None) for value in document.values())
    if not_indented or not isinstance(settings, dict):
        raise ValueError(f"{path}: {env_id} must be followed by indented lines of the form 'key: value'")
    return from_file(settings, path)
