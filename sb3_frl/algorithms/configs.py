"""Config files in RL Zoo's format: for each env id, the constructor's arguments and how to build the env."""

import os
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


def merged(base: Mapping[str, Any], overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Apply overrides. The ``*_kwargs`` merge key by key, and ``a.b`` is short for ``a: {b: ...}``."""
    result = dict(base)
    for name, value in overrides:
        name, _, rest = str(name).partition(".")
        value = {rest: value} if rest else value
        if name.endswith("_kwargs") or isinstance(result.get(name), Mapping):
            old, value = interpret(name, result.get(name)), interpret(name, value)
            if isinstance(value, Mapping):
                value = merged(old if isinstance(old, Mapping) else {}, value.items())
        result[name] = value
    return result


def entry(name_or_path: str | os.PathLike | None, env_id: str) -> dict[str, Any]:
    """The config's settings for one env, or its ``default`` ones. With no config, none."""
    if name_or_path is None:
        return {}
    path = locate(name_or_path)
    document = yaml_files.read(path)
    if env_id not in document and "default" not in document:
        raise unknown(f"env in {path.name}", env_id, map(str, document))
    settings = document[env_id if env_id in document else "default"] or {}
    if not isinstance(settings, dict):
        raise ValueError(f"{path}: {env_id} must be followed by indented lines of the form 'key: value'")
    return settings
