"""One env's entry of a config, split into what the constructor takes and what RL Zoo keeps for itself."""

from collections.abc import Mapping, Sequence
from typing import Any

from sb3_frl import registry
from sb3_frl.algorithms import configs
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.storage.literals import interpret


def split(
    env_id: str, entry: Mapping[str, Any], settings: Sequence[str]
) -> tuple[dict[str, Any], EnvRecipe, int | None]:
    """The constructor's arguments, the env's recipe and ``n_timesteps``."""
    env_keys = registry.keywords(EnvRecipe)[1:]
    known = [*settings, *env_keys, "policy", "n_timesteps"]
    if "algorithm" in entry and "algorithm" not in known:
        raise ValueError("This config names an algorithm, so it is one for Federated: use Federated.from_config")
    registry.check_keys("setting", entry, known)
    arguments = dict(entry)
    described = {key: interpret(key, arguments.pop(key)) for key in env_keys if key in arguments}
    recipe = registry.build(
        EnvRecipe, {"env_id": env_id} | {k: v for k, v in described.items() if v is not None}, "setting"
    )
    if recipe.normalize:  # it takes the place of what a shipped config says
        arguments.pop("normalize_observations", None)
    steps = configs.timesteps(arguments.pop("n_timesteps", None))
    return arguments, recipe, steps
