"""A model to a file and back.

``data`` holds the settings, the user's attributes and the env's recipe. ``pytorch_variables`` holds the state: the keys
that `_state` names, and those of each part's ``state_dict``. Networks and optimisers are stored as SB3 stores them.
"""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th

from sb3_frl import registry
from sb3_frl.algorithms import migrations
from sb3_frl.algorithms.environment import SERVER_ENV_NOT_SAVED
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.policies.actors import note_masks
from sb3_frl.policies.masks import needs_masks
from sb3_frl.policies.stock import meaning_of_weights, require_meaning
from sb3_frl.settings import Mark, marked
from sb3_frl.sources.base import EnvLike, SpacesOnly
from sb3_frl.sources.normalizers import FixedStatistics
from sb3_frl.storage import archive, codec, trees

if TYPE_CHECKING:
    from sb3_frl.algorithms.base import FederatedAlgorithm


#: SB3's tools pass these as custom objects for any algorithm, only so that the saved ones are not unpickled.
_SB3_SCHEDULES = ("lr_schedule", "clip_range", "exploration_schedule")
_OF_THE_NETWORK = {"policy", "policy_kwargs", "algorithm", "algorithm_kwargs"}


def _state(model: FederatedAlgorithm) -> dict[str, Any]:
    messages = model.agent_momentum.last
    return {
        "num_timesteps": int(model.num_timesteps),
        "default_timesteps": model.default_timesteps,
        "log_folder": model.run_log.folder,
        "server": model.server.state_dict(),
        "momentum": {"agents": list(messages), "messages": np.array(list(messages.values()), np.float32)},
        "learners": [
            {name: tensor.numpy(force=True) for name, tensor in learner.other_tensors.items()}
            for learner in model.learners
        ],
        "reward_scaling": model.reward_scaling,
        "masked": needs_masks(model.policy),
        "fixed_statistics": model.fixed_statistics and dataclasses.asdict(model.fixed_statistics),
    }


def _restore(model: FederatedAlgorithm, state: Mapping[str, Any]) -> None:
    model.num_timesteps, model.default_timesteps = state["num_timesteps"], state["default_timesteps"]
    model.run_log.folder, model._n_updates = state["log_folder"], state["server"]["round"]
    model.server.load_state_dict(state["server"])
    size, momentum = model.learners[0].flat.size, state["momentum"]
    messages = np.ascontiguousarray(momentum["messages"], np.float32).reshape(len(momentum["agents"]), size)
    model.agent_momentum.last = dict(zip(momentum["agents"], messages, strict=True))
    for learner, saved in zip(model.learners, state["learners"], strict=True):
        for name in learner.other_tensors.keys() & saved.keys():
            learner.other_tensors[name].detach().copy_(th.as_tensor(saved[name]))
    model.reward_scaling = state.get("reward_scaling")
    if state.get("masked"):
        note_masks(model.policies)
    model.fixed_statistics = state["fixed_statistics"] and FixedStatistics(**state["fixed_statistics"])


def save(model: FederatedAlgorithm, path: archive.File, exclude: set[str], include: Iterable[str]) -> None:
    settings = {name: value for name, value in model.saved_settings().items() if name not in exclude}
    attributes = {name: getattr(model, name) for name in include if name not in (*settings, "env")}
    data = {
        "settings": codec.encode_entries(settings),
        "network": meaning_of_weights(model.policies[0]),
        "attributes": codec.encode_entries(attributes),
        "env": codec.encode_entries(vars(model.env_recipe) if model.env_recipe else {}),
    }
    archive.write(
        path, model.kind, data, {**model.get_parameters(), "pytorch_variables": trees.to_tensors(_state(model))}
    )


def _forget_what_changed(state: dict[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """State that belongs to another seed, attack, rule or set of agents must not pass for the new one's."""

    def differs(name: str) -> bool:
        return name in new and _comparable(new[name]) != _comparable(old.get(name))

    server = state["server"]
    if new.get("seed") is not None and differs("seed"):
        server["seed"] = new["seed"]
    if differs("attack"):
        server["adversary"]["state"] = {}
    if differs("n_agents"):
        state["momentum"] = {"agents": [], "messages": np.zeros(0)}
    for group in server["groups"]:
        if differs("aggregator") or differs("n_agents"):
            group["rule_states"], group["trust"] = [], {}
        if differs("n_agents"):
            group["records"], group["statistics"], group["fallback"] = {}, {}, {}


def _comparable(value: object) -> object:
    """Names as they are meant. A pickled object that the user replaces is taken to be the same again."""
    if isinstance(value, list | tuple):
        return [part for item in value for part in _comparable(item)]  # type: ignore[attr-defined]
    return [registry.canonical(value) if isinstance(value, str) else value]


def _load_networks(model: FederatedAlgorithm, tensors: dict[str, Any], same_optimizer: bool) -> None:
    """An optimiser takes its state from the file, and its options from the settings."""
    parameters = model.get_parameters()
    for name, own in parameters.items():
        if name == "policy":
            parameters[name] = tensors[name]
        elif same_optimizer and name.endswith("optimizer") and name in tensors:
            own["state"] = tensors[name]["state"]
    try:
        model.policy.load_state_dict(parameters["policy"])
        model.set_parameters(parameters)
    except RuntimeError, ValueError:
        raise ValueError(
            "The saved networks do not fit: n_groups, normalize_observations and the network cannot change on loading"
        ) from None


def _optimizer(settings: Mapping[str, Any]) -> tuple[object, ...]:
    """What decides which entries an optimiser's state has."""
    arguments = settings.get("policy_kwargs") or {}
    switches = [
        bool((arguments.get("optimizer_kwargs") or {}).get(name)) for name in ("amsgrad", "centered", "momentum")
    ]
    return arguments.get("optimizer_class", th.optim.Adam), *switches


def _own_log(path: archive.File, root: str | None) -> str | None:
    """A file has logs written only to its own folder, or below."""
    if root is None or (
        isinstance(path, str | os.PathLike) and Path(root).resolve().is_relative_to(Path(path).resolve().parent)
    ):
        return root
    warnings.warn(
        f"The model logged to {root}, outside its file's folder: pass tensorboard_log= to go on with that", stacklevel=4
    )
    return None


def load[Model: FederatedAlgorithm](
    cls: type[Model],
    path: archive.File,
    env: EnvLike | None,
    custom_objects: Mapping[str, Any],
    changes: Mapping[str, Any],
    allow_pickle: bool,
) -> Model:
    data, tensors = archive.read(path, cls.kind)
    replacements = {**custom_objects, **changes}
    try:
        pickled = {name: replacements[name] for name in codec.pickled(data["settings"]) & replacements.keys()}
        saved = migrations.upgrade_settings(data, codec.decode_entries(data["settings"], pickled, allow_pickle))
        saved = {name: value for name, value in saved.items() if name not in marked(Mark.MACHINE)}
        if ":" in str(data["settings"].get("server_env")) and "server_env" not in replacements:
            saved["server_env"] = SERVER_ENV_NOT_SAVED  # making "module:Env" would import that module
        known = {*saved, *registry.keywords(cls.settings_class), *cls.inner_arguments(saved)}
        registry.check_keys(
            "custom object", custom_objects, {*known, *data["attributes"], *data["env"], *_SB3_SCHEDULES}
        )
        changes = {name: value for name, value in custom_objects.items() if name in known} | dict(changes)
        if "lr_schedule" in custom_objects:
            changes = {"learning_rate": custom_objects["lr_schedule"], **changes}
        arguments = cls.changed_settings(saved, changes)
        spaces = SpacesOnly(arguments.pop("observation_space"), arguments.pop("action_space"))
        if "tensorboard_log" not in changes:
            arguments["tensorboard_log"] = _own_log(path, arguments.get("tensorboard_log"))
        with archive.networks_within(tensors):
            model = cls(arguments.pop("policy"), spaces, **arguments)
        if "network" in data:
            require_meaning(model.policies[0], data["network"])
        elif unnoted := {name: saved[name] for name in _OF_THE_NETWORK & changes.keys() & saved.keys()}:
            with archive.networks_within(tensors):
                original = cls(env=spaces, **{"policy": model.policy_argument, **arguments, **unnoted})
            require_meaning(model.policies[0], meaning_of_weights(original.policies[0]))
        settings = model.saved_settings()
        _load_networks(model, tensors, _optimizer(saved) == _optimizer(settings))
        variables = trees.to_arrays(tensors["pytorch_variables"])
        state = migrations.upgrade_state(data, saved, variables, model.learners[0].flat.size)
        _forget_what_changed(state, saved, {name: settings[name] for name in changes.keys() & settings.keys()})
        _restore(model, state)
        for name, value in codec.decode_entries(data["attributes"], replacements, allow_pickle).items():
            if hasattr(type(model), name) or hasattr(model, name):
                raise ValueError(f"{path} would replace the model's own {name!r}: do not trust it")
            vars(model)[name] = value
        recipe = codec.decode_entries(data["env"], replacements, allow_pickle) if env is None else None
    except (KeyError, AttributeError, IndexError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}): copy it again") from None
    if env is not None:
        model.set_env(env)
    elif recipe and ":" not in recipe["env_id"]:
        model.env_recipe = registry.build(EnvRecipe, recipe, "saved setting")
    return model
