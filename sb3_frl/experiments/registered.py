"""The envs, wrappers, rules, attacks and metrics that a sweep names, as they were registered when it began."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from sb3_frl.aggregators import AGGREGATORS
from sb3_frl.algorithms.named_wrappers import WRAPPERS
from sb3_frl.attacks import ATTACKS
from sb3_frl.envs.compiled_env import CompiledEnv
from sb3_frl.experiments.fingerprints import Fingerprint
from sb3_frl.experiments.metrics import METRICS
from sb3_frl.registry import canonical
from sb3_frl.sources.ids import portable_spec

_REGISTRIES = (AGGREGATORS, ATTACKS, METRICS, WRAPPERS)
#: The packages that may provide the simulator behind a family of Gymnasium's envs.
_SIMULATORS = {"gymnasium.envs.mujoco": ("mujoco",), "gymnasium.envs.box2d": ("box2d", "box2d-py")}


def _spec(env_id: str) -> EnvSpec:
    """A spec that works in any process. Making the env here would change whatever state its class keeps."""
    with contextlib.suppress(gym.error.Error, ImportError):
        spec = gym.spec(env_id)
        creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        return dataclasses.replace(spec, entry_point=creator)  # type: ignore[arg-type]
    return portable_spec(env_id)  # it completes an id that has no version, or says what is wrong


def _strings(value: object, with_keys: bool = False) -> Iterator[str]:
    """A wrapper with arguments is named by a key. Other keys may name a part that is not chosen."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from [str(key)] * with_keys
            yield from _strings(item, with_keys or key == "env_wrapper")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item, with_keys)


def _fingerprint(name: str, value: object) -> Fingerprint:
    try:
        return Fingerprint(value)
    except Exception as error:
        raise ValueError(
            f"A sweep cannot send {name} to its workers ({error}): define it in a module, and import that"
        ) from None


class Registered:
    def __init__(self, env_ids: Iterable[str]) -> None:
        self._specs = {env_id: _spec(env_id) for env_id in dict.fromkeys(env_ids)}
        self._parts = {
            (registry.kind, name): part for registry in _REGISTRIES for name, part in registry.custom.items()
        }
        self._prints: dict[tuple[str, str], Fingerprint] = {}

    def simulators(self, env_ids: Iterable[str]) -> list[str]:
        """The packages that these envs may be built on. A user's env may be built on any."""
        modules = [getattr(self._specs[env_id].entry_point, "__module__", "") for env_id in env_ids]
        return [
            name
            for family, names in _SIMULATORS.items()
            if any(module.startswith(family) or not module.startswith("gymnasium.") for module in modules)
            for name in names
        ]

    def is_compiled_env(self, env_id: str) -> bool:
        """Whether the id stands for a `CompiledEnv`, which takes seconds to compile in each process."""
        creator: object = self._specs[env_id].entry_point
        return isinstance(creator, type) and issubclass(creator, CompiledEnv)

    def _used(self, env_ids: Iterable[str], settings: Mapping[str, object]) -> dict[tuple[str, str], Fingerprint]:
        """The envs, the registered parts that the settings name, and those that these name in turn."""
        used, wanted = {}, [("env", env_id) for env_id in env_ids] + self._named(_strings(settings))
        while wanted:
            if (key := wanted.pop()) not in used:
                if key not in self._prints:
                    value = self._specs[key[1]] if key[0] == "env" else self._parts[key]
                    self._prints[key] = _fingerprint(f"the {key[0]} {key[1]!r}", value)
                used[key] = self._prints[key]
                wanted += self._named(used[key].strings)
        return used

    def _named(self, strings: Iterable[str]) -> list[tuple[str, str]]:
        names = set(map(canonical, strings)) if self._parts else set()
        return [key for key in self._parts if key[1] in names and key[0] != METRICS.kind]

    def metric_digest(self, name: str) -> str | None:
        """None for a built-in one. A metric has no part in training, so it is none of what a run uses."""
        part = self._parts.get((METRICS.kind, name))
        return None if part is None else _fingerprint(f"the metric {name!r}", part).digest

    def digests(self, env_ids: Iterable[str], settings: Mapping[str, object]) -> dict[str, str]:
        return {" ".join(key): each.digest for key, each in self._used(env_ids, settings).items()}

    def has_users_code(self, env_ids: Iterable[str], settings: Mapping[str, object]) -> bool:
        """Whether a run needs more than this package and Gymnasium. Options may name a part that is not chosen."""
        sections = [name for value in settings.values() if isinstance(value, Mapping) for name in map(str, value)]
        used = self._used(env_ids, settings)
        return any(key[0] != "env" or each.has_users_code for key, each in used.items()) or bool(self._named(sections))

    def pickled(self, with_parts: bool) -> bytes:
        """What `install` takes. A part that no run names, and that cannot be pickled, stays behind."""
        parts = {}
        for key, part in self._parts.items() if with_parts else ():
            with contextlib.suppress(Exception):
                cloudpickle.dumps(part)
                parts[key] = part
        return cloudpickle.dumps((list(self._specs.values()), parts))


def install(pickled: bytes) -> None:
    """Register in this process what was registered in the sweep's."""
    specs, parts = cloudpickle.loads(pickled)
    gym.registry.update({spec.id: spec for spec in specs})
    for registry in _REGISTRIES:
        registry.custom |= {name: part for (kind, name), part in parts.items() if kind == registry.kind}
