"""A single run in a folder, as the command line makes it: start, checkpoint, resume, assess."""

import contextlib
import dataclasses
import itertools
import re
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import BaseCallback

from sb3_frl.algorithms import configs, interrupts
from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.choice import algorithm_for, load_any
from sb3_frl.algorithms.federated import Federated
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.registry import build, keywords
from sb3_frl.settings import Mark, marked
from sb3_frl.storage import yaml_files
from sb3_frl.storage.files import claimed
from sb3_frl.storage.literals import interpret

MODEL, BUFFERS = "model.zip", "replay_buffer.pkl"


def parse_overrides(pairs: Sequence[str]) -> dict[str, Any]:
    """``KEY=VALUE``, where the value is YAML."""
    overrides = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"--set {pair} must have the form KEY=VALUE, such as attack=normalized")
        name = name.strip()
        verbatim = name in ("tensorboard_log", "cluster") or text.lstrip().startswith("dict(")
        overrides[name] = text if verbatim else yaml_files.parse(text, f"--set {name}")
    return overrides


class Training(NamedTuple):
    model: FederatedAlgorithm
    path: Path
    #: A resumed run got another ``n_rounds`` or ``n_timesteps``, which count from its start.
    new_budget: bool = False


def _new_folder(env_id: str) -> Path:
    """Making the folder is what reserves its name, so runs that start together get one each."""
    Path("runs").mkdir(exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", env_id)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{stem}_{number}")).mkdir()
            break
    return folder


@contextlib.contextmanager
def start(out: Path | None, env_id: str | None, config: str | None, overrides: dict[str, Any]) -> Iterator[Training]:
    """A new run, which has its folder to itself for the length of the block."""
    if env_id is None:
        raise ValueError("Name an env, as in: sb3-frl train CartPole-v1")
    entry = configs.merged(configs.entry(config, env_id), overrides.items())
    model = algorithm_for(entry).from_entry(env_id, entry)
    out = out or _new_folder(env_id)
    with claimed(out, "training"):
        if (out / MODEL).exists():
            raise ValueError(f"{out / MODEL} exists: add --resume to go on from it, or choose another --out")
        yield Training(model, out / MODEL)


@contextlib.contextmanager
def reopen(
    out: Path | None, env_id: str | None, config: str | None, overrides: dict[str, Any], allow_pickle: bool
) -> Iterator[Training]:
    """An earlier run. The first command with ``--resume`` added works too: what it sets is set again."""
    if out is None or not (out / MODEL).is_file():
        raise ValueError(f"--resume needs --out with the folder of an earlier run, which holds {MODEL}")
    with claimed(out, "training"):
        yield _load(out / MODEL, env_id, config, overrides, allow_pickle)


def _load(
    path: Path, env_id: str | None, config: str | None, overrides: dict[str, Any], allow_pickle: bool
) -> Training:
    saved = load_any(path, allow_pickle=allow_pickle)
    if not isinstance(saved, FederatedAlgorithm):
        raise ValueError(f"{path} holds an ensemble, which cannot be trained")
    recipe = vars(saved.env_recipe) if saved.env_recipe else {}
    if env_id not in (None, recipe.get("env_id", env_id)):
        raise ValueError(f"The run in {path.parent} is on {recipe['env_id']}, not {env_id}: choose another --out")
    current = {name: value for name, value in (vars(saved.settings) | recipe).items() if name.endswith("_kwargs")}
    entry = configs.merged(current | configs.entry(config, env_id or recipe.get("env_id", "")), overrides.items())
    steps = configs.pop_budget(entry, entry.get("n_agents") or saved.n_agents)
    has_budget = steps is not None or interpret("n_rounds", entry.get("n_rounds")) is not None
    if has_budget:
        entry.setdefault("n_rounds", None)
    env_settings = {name: interpret(name, entry.pop(name)) for name in list(entry) if name in keywords(EnvRecipe)}
    model = type(saved).load(path, allow_pickle=allow_pickle, **entry)
    if env_id or recipe:
        model.env_recipe = build(EnvRecipe, {"env_id": env_id} | recipe | env_settings, "setting")
    if has_budget:
        model.default_timesteps = steps
    changed = (model.n_rounds, model.default_timesteps) != (saved.n_rounds, saved.default_timesteps)
    return Training(model, path, changed or not overrides.keys().isdisjoint({"n_rounds", "n_timesteps"}))


class _Checkpoints(BaseCallback):
    def __init__(self, save: Callable[[], None], seconds: float) -> None:
        super().__init__()
        self._save, self._seconds, self._last = save, seconds, time.monotonic()

    def _on_step(self) -> bool:
        if time.monotonic() - self._last >= self._seconds:
            self._save()
            self._last = time.monotonic()
        return True


def _buffer_saver(training: Training, wanted: bool) -> Callable[[], None]:
    """A run that has saved its sites' buffers before gets them back, and goes on saving them."""
    model, path = training.model, training.path.with_name(BUFFERS)
    has_saved = training.path.exists() and path.exists()
    if not (wanted or has_saved):
        return lambda: None
    if not isinstance(model, Federated) or model.settings.cluster is not None:
        advice = f"remove {path}" if has_saved else "leave out --save-replay-buffer"
        raise ValueError(f"Only a Federated run on this machine has buffers to save: {advice}")
    if has_saved:
        model.load_replay_buffer(path)
    first = model.num_rounds
    return lambda: model.save_replay_buffer(path) if model.num_rounds > first else None


def train(training: Training, checkpoint_seconds: float, progress_bar: bool, with_buffers: bool = False) -> bool:
    """Train to the end of the model's budget and save it, however training ends. False if it was interrupted."""
    model, path, new_budget = training
    save_buffers = _buffer_saver(training, with_buffers)

    def checkpoint() -> None:
        model.save(path)
        save_buffers()

    handler = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        model.resume(_Checkpoints(checkpoint, checkpoint_seconds), progress_bar=progress_bar, new_budget=new_budget)
        save_buffers()  # not after an interruption, which leaves the sites in the middle of a round
    except KeyboardInterrupt:
        return False
    finally:
        with interrupts.postponed():
            model.save(path)
        model.close()
        signal.signal(signal.SIGTERM, handler)
    return True


def resume_command(path: Path, modules: Sequence[str], allow_pickle: bool, overrides: Sequence[str]) -> str:
    """It repeats what a saved model does not hold: the modules to import, and the settings that describe a machine."""
    words = ["sb3-frl", "train", "--resume", "--out", str(path.parent), *["--allow-pickle"] * allow_pickle]
    words += [word for module in modules for word in ("--import", module)]
    unsaved = [
        pair for pair in overrides if pair.partition("=")[0].strip() in {*marked(Mark.MACHINE), "tensorboard_log"}
    ]
    return shlex.join(words + [word for pair in unsaved for word in ("--set", pair)])


def to_assess(
    path: Path, env_id: str | None, allow_pickle: bool
) -> tuple[FederatedAlgorithm | EnsembleVotingPolicy, str | None]:
    """A saved model, and the env to test it on unless that is its own. Another env gets the model's own wrappers."""
    model = load_any(path / MODEL if path.is_dir() else path, allow_pickle=allow_pickle)
    if isinstance(model, FederatedAlgorithm) and model.env_recipe and env_id:
        model.env_recipe, env_id = dataclasses.replace(model.env_recipe, env_id=env_id), None
    return model, env_id
