"""Models from files and to files: configs, ``save`` and ``load``."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import VecNormalize

from sb3_frl import registry
from sb3_frl.agents.sharing import observation_statistics
from sb3_frl.algorithms import configs
from sb3_frl.algorithms.base import SERVER_ENV_NOT_SAVED
from sb3_frl.algorithms.budget import Budget
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.algorithms.training import TrainingLoop
from sb3_frl.rollouts.sites import SpacesOnly
from sb3_frl.storage import archive, codec
from sb3_frl.storage.literals import interpret

#: Settings that describe a machine and not a model. A file must not choose where this process connects to.
_NOT_SAVED = ("device", "n_workers", "cluster", "resources", "deadline")
#: Attributes that are saved as they are.
_PROGRESS = ["num_timesteps", "default_timesteps", "_first_entropy", "_scheduled_rounds", "_group_steps"]
_PROGRESS += ["_learning_began", "_n_updates", "_run_folder"]


def _running_statistics(normalizer: VecNormalize | None) -> list[Any]:
    return [] if normalizer is None else [normalizer.ret_rms, *observation_statistics(normalizer)]


def _assign(normalizer: VecNormalize, statistics: Iterable[Any]) -> None:
    for target, (count, mean, variance) in zip(_running_statistics(normalizer), statistics, strict=False):
        target.count, target.mean, target.var = float(count), mean.numpy().copy(), variance.numpy().copy()


class Shell(TrainingLoop):
    #: The class's name in saved files.
    kind: ClassVar[str]
    #: The ``VecNormalize`` statistics of the file that the model came from: count, mean and variance of each.
    _saved_statistics: Any = ()

    @classmethod
    def from_config(cls, name_or_path: str | os.PathLike | None, env_id: str, **overrides: Any) -> Self:
        """Build a model from a file in RL Zoo's format, or from a shipped one by its name, such as ``"fang2025"``.

        :param overrides: Replace the file's settings. The ``*_kwargs`` merge with the file's, key by key.
        """
        return cls.from_entry(env_id, configs.merged(configs.entry(name_or_path, env_id), overrides.items()))

    @classmethod
    def from_entry(cls, env_id: str, entry: Mapping[str, Any]) -> Self:
        """Build a model from one env's entry of a config."""
        env_keys = registry.keywords(EnvRecipe)[1:]
        known = [*registry.keywords(cls.settings_class), *env_keys, "policy", "n_timesteps"]
        if "algorithm" in entry and "algorithm" not in known:
            raise ValueError("This config names an algorithm, so it is one for Federated: use Federated.from_config")
        registry.check_keys("setting", entry, known)
        arguments = dict(entry)
        described = {key: interpret(key, arguments.pop(key)) for key in env_keys if key in arguments}
        recipe = registry.build(
            EnvRecipe, {"env_id": env_id} | {k: v for k, v in described.items() if v is not None}, "setting"
        )
        steps = interpret("n_timesteps", arguments.pop("n_timesteps", None))
        if steps is not None and not (isinstance(steps, int | float) and 1 <= steps < np.inf):
            raise ValueError(f"Bad setting n_timesteps={steps!r}: it must be a positive number, such as 1e6")
        env = recipe.make(interpret("gamma", arguments.get("gamma")))
        model = cls(arguments.pop("policy", "MlpPolicy"), env, **arguments)
        model.env_recipe = None if ":" in env_id else recipe
        # RL Zoo insists on n_timesteps. Beside n_rounds it is only the Zoo's upper bound.
        model.default_timesteps = None if steps is None or model.n_rounds else int(steps)
        return model

    def _saved_settings(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in vars(self.settings) if name not in _NOT_SAVED}
        values["n_byzantine"] = self.settings.n_byzantine
        server_env = values["server_env"]
        if server_env is not None and not (isinstance(server_env, str) and ":" not in server_env):
            values["server_env"] = SERVER_ENV_NOT_SAVED
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {"policy": self._policy_argument, **spaces, **values}

    def _extra_tensors(self) -> list[th.Tensor]:
        """What learns but is not in `get_parameters`."""
        return []

    def save(
        self, path: archive.File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the model to a zip, atomically. Envs are not saved; all that the next round depends on is.

        :param exclude: Settings to leave out, which then have their defaults after loading.
        :param include: Attributes of your own to save with the model.
        """
        settings = {name: value for name, value in self._saved_settings().items() if name not in set(exclude or ())}
        attributes = {name: getattr(self, name) for name in include or () if name not in (*settings, "env")}
        progress = {name: getattr(self, name) for name in _PROGRESS} | {
            "entropy": self._entropy,
            "round": self.num_rounds,
            "budget": dataclasses.asdict(self._budget),
            "counts": dict(self.counts),
        }
        data = {
            "settings": codec.encode_entries(settings),
            "attributes": codec.encode_entries(attributes),
            "env": codec.encode_entries(vars(self.env_recipe) if self.env_recipe else {}),
            "progress": progress,
        }
        variables = {
            "momentum": th.from_numpy(self._momentum.last),
            "rule_states": {
                group: th.from_numpy(state) for group, state in self._federation.states.items() if state is not None
            },
            "statistics": self._statistics(),
            "extra": [tensor.detach() for tensor in self._extra_tensors()],
        }
        archive.write(path, self.kind, data, {**self.get_parameters(), "pytorch_variables": variables})

    @classmethod
    def load(
        cls,
        path: archive.File,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: Mapping[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        allow_pickle: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load what `save` wrote. This runs no code from the file unless `allow_pickle` is set.

        :param env: The env to go on training in. A model made from an id or a config builds that env if it needs one.
        :param custom_objects: Replacements for saved settings, by name. Names that the file lacks are ignored.
        :param allow_pickle: Unpickle custom objects, such as a schedule or a rule of your own. Trusted files only.
        :param kwargs: Settings to change.
        """
        if print_system_info:
            get_system_info()
        data, tensors = archive.read(path, cls.kind)
        replacements = {**(custom_objects or {}), **kwargs}
        try:
            saved = codec.decode_entries(data["settings"], replacements, allow_pickle)
            spaces = SpacesOnly(saved.pop("observation_space"), saved.pop("action_space"))
            saved = {name: value for name, value in saved.items() if name not in _NOT_SAVED}
            if ":" in str(data["settings"].get("server_env")) and "server_env" not in replacements:
                saved["server_env"] = SERVER_ENV_NOT_SAVED  # making "module:Env" would import that module
            arguments: dict[str, Any] = {**saved, **kwargs, "device": device}
            model = cls(arguments.pop("policy"), spaces, **arguments)
            model._restore(
                data["progress"], tensors, reseeded=kwargs.get("seed") not in (None, data["settings"].get("seed"))
            )
            for name, value in codec.decode_entries(data["attributes"], replacements, allow_pickle).items():
                if hasattr(model, name):
                    raise ValueError(f"{path} would replace the model's own {name!r}: do not trust it")
                setattr(model, name, value)
            recipe = codec.decode_entries(data["env"], replacements, allow_pickle) if env is None else None
        except (KeyError, AttributeError, IndexError) as error:
            raise ValueError(f"{path} is damaged ({error!r}): copy it again") from None
        if env is not None:
            model.set_env(env)
        elif recipe and ":" not in recipe["env_id"]:
            model.env_recipe = registry.build(EnvRecipe, recipe, "saved setting")
        return model

    def _restore(self, progress: Mapping[str, Any], tensors: dict[str, Any], reseeded: bool) -> None:
        variables = tensors.pop("pytorch_variables")
        try:
            self.set_parameters(tensors)
        except (RuntimeError, ValueError):
            raise ValueError(
                "The saved networks do not fit: n_groups and policy_kwargs cannot change on loading"
            ) from None
        for name in _PROGRESS:
            setattr(self, name, progress[name])
        if not reseeded:
            self._entropy = self._federation.seed = progress["entropy"]
        self._place_attackers()
        self._federation.round, self._budget = progress["round"], Budget(**progress["budget"])
        self.counts = Counter(progress["counts"])
        self._saved_statistics = variables["statistics"]
        self._federation.states = {group: state.numpy() for group, state in variables["rule_states"].items()}
        if len(variables["momentum"]) == len(self._momentum.last):
            self._momentum.last = np.ascontiguousarray(variables["momentum"].numpy(), np.float32)
        for tensor, value in zip(self._extra_tensors(), variables["extra"], strict=False):
            tensor.detach().copy_(value)

    def _statistics(self) -> list[Any]:
        """The count, mean and variance of each running statistic that the model was trained with."""
        live = _running_statistics(self._vec_normalize_env)
        return [[th.tensor(np.asarray(x)) for x in (s.count, s.mean, s.var)] for s in live] or self._saved_statistics

    def copy_statistics_to(self, normalizer: VecNormalize) -> None:
        """Give a ``VecNormalize`` the statistics that the model was trained with."""
        _assign(normalizer, self._statistics())

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on other envs from now on. A new ``VecNormalize`` takes over the model's statistics."""
        statistics = self._statistics()
        super().set_env(env, force_reset)
        normalizer = self._vec_normalize_env
        if normalizer is not None and all(s.count < 1 for s in _running_statistics(normalizer)):
            _assign(normalizer, statistics)

    def _require_env(self) -> None:
        if not self._sites and (recipe := self.env_recipe) is not None:
            self.set_env(recipe.make(self.gamma))
            self.env_recipe = recipe
        super()._require_env()
