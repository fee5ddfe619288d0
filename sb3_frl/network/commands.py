"""What ``sb3-frl serve`` and ``sb3-frl join`` do before they call `serve` and `join`: find the env, open the run."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sb3_frl import registry
from sb3_frl.algorithms import configs, entries
from sb3_frl.algorithms.choice import algorithm_for
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.experiments import single
from sb3_frl.network.roster import RosterFile, invite
from sb3_frl.sources.base import EnvFactory, SpacesOnly
from sb3_frl.storage.files import claimed
from sb3_frl.storage.literals import interpret


def _factory(name: str, arguments: dict[str, Any]) -> EnvFactory | None:
    """For ``module:function``, whose module has been imported. ``module:Env-v0`` and ``Env-v0`` are ids."""
    module, _, attribute = name.rpartition(":")
    function = getattr(sys.modules[module.removesuffix(".py")], attribute, None) if module else None
    if not callable(function):
        return None
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"Cannot call {name} with the env's arguments {arguments}: {error}") from None
    return functools.partial(function, **arguments)


def site_env(name: str, arguments: dict[str, Any]) -> str | EnvFactory:
    arguments = interpret("env_kwargs", arguments)
    if factory := _factory(name, arguments):
        return factory
    recipe = EnvRecipe(env_id=name.rpartition(":")[2], env_kwargs=arguments or None)
    return recipe.factory() if arguments else recipe.env_id


@contextlib.contextmanager
def open_run(
    out: Path, name: str, n_sites: int | None, config: str | None, overrides: dict[str, Any], allow_pickle: bool
) -> Iterator[single.Training]:
    """The run in the folder, or else a new one. A run keeps the agents that it has."""
    env_id = name.rpartition(":")[2]
    entry = configs.merged(configs.entry(config, env_id), overrides.items())
    n_agents = entry.pop("n_agents", None)
    n_sites = n_sites or n_agents
    factory = _factory(name, interpret("env_kwargs", entry.get("env_kwargs")) or {})
    env = None if factory is None else _spaces_or(factory)
    if (out / single.MODEL).exists():
        with single.reopen(out, None if factory else env_id, None, entry, allow_pickle) as training:
            if env is not None and not isinstance(env, SpacesOnly):
                training.model.set_env(env)
            yield training
    elif n_sites is None:
        raise ValueError("Say how many sites there are, as in --sites 3")
    elif env is None:
        with single.start(out, env_id, None, entry | {"n_agents": n_sites}) as training:
            yield training
    else:
        cls = algorithm_for(entry)
        entry |= {"n_agents": n_sites}
        arguments, recipe, steps = entries.split(env_id, entry, registry.keywords(cls.settings_class))
        if recipe.env_wrapper or recipe.normalize or recipe.frame_stack:
            raise ValueError("env_wrapper, normalize and frame_stack need an env id: wrap the env in the factory")
        model = cls(arguments.pop("policy", "MlpPolicy"), env, **arguments)
        model.default_timesteps = None if model.n_rounds else steps
        with claimed(out, "training"):
            yield single.Training(model, out / single.MODEL)


def _spaces_or(factory: EnvFactory) -> EnvFactory | SpacesOnly:
    env = factory()
    if isinstance(env, SpacesOnly):
        return env
    getattr(env, "close", lambda: None)()
    return factory


def invite_up_to(out: Path, n_sites: int) -> None:
    """A larger ``--sites`` for an earlier run."""
    while len(RosterFile(out).current().seats) < n_sites:
        invite(out)
