"""One env's entry of a config, split into what the constructor takes and what RL Zoo keeps for itself."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sb3_frl import registry
from sb3_frl.algorithms import configs
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.methods.sb3_algorithms import algorithm_arguments, find_algorithm
from sb3_frl.storage.literals import interpret

#: RL Zoo's keys that name code to run.
_LAUNCHER_ONLY = ("callback", "vec_env_wrapper", "monitor_kwargs")


def with_algorithm_kwargs(entry: Mapping[str, Any], settings: Collection[str]) -> dict[str, Any]:
    """RL Zoo has the algorithm's arguments at the top level. Move those that are no `settings` of ours."""
    inner = algorithm_arguments(find_algorithm(entry["algorithm"])) - set(settings)
    moved = {name: value for name, value in entry.items() if name in inner}
    rest = {name: value for name, value in entry.items() if name not in inner}
    if moved:
        rest |= configs.merged({"algorithm_kwargs": rest.get("algorithm_kwargs")}, [("algorithm_kwargs", moved)])
    return rest


def _check_keys(entry: Mapping[str, Any], known: Collection[str]) -> None:
    if "algorithm" in entry and "algorithm" not in known:
        raise ValueError(
            "This config is for an algorithm of SB3, so it is one for Federated: use Federated.from_config"
        )
    for name in [name for name in entry if name not in known]:
        if name in _LAUNCHER_ONLY:
            raise ValueError(f"Only RL Zoo's own loader reads {name}: leave it out, or use python -m sb3_frl.zoo")
        if "algorithm" not in known and any(name in algorithm_arguments(find_algorithm(a)) for a in ("PPO", "SAC")):
            raise ValueError(f"FedPG has no setting {name!r}. If the entry is for SB3, set algorithm, such as to PPO")
    inner = algorithm_arguments(find_algorithm(entry["algorithm"])) if "algorithm" in entry else ()
    registry.check_keys("setting", entry, [*known, *inner])


def split(
    env_id: str, entry: Mapping[str, Any], settings: Sequence[str]
) -> tuple[dict[str, Any], EnvRecipe, int | None]:
    """The constructor's arguments, the env's recipe and the steps of all agents."""
    env_keys = registry.keywords(EnvRecipe)[1:]
    _check_keys(entry, [*settings, *env_keys, "policy", *configs.STEP_BUDGETS])
    arguments = with_algorithm_kwargs(entry, settings) if "algorithm" in entry else dict(entry)
    described = {key: interpret(key, arguments.pop(key)) for key in env_keys if key in arguments}
    recipe = registry.build(
        EnvRecipe, {"env_id": env_id} | {k: v for k, v in described.items() if v is not None}, "setting"
    )
    if isinstance(recipe.normalize, dict) and recipe.normalize.get("norm_obs") is False:
        arguments.setdefault("normalize_observations", False)
    elif recipe.normalize:  # it takes the place of what a shipped config says
        arguments.pop("normalize_observations", None)
    steps = configs.pop_budget(arguments, arguments.get("n_agents") or sum(count for count, _ in recipe.kinds()))
    return arguments, recipe, steps
