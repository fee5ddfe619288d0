"""A single run in a folder, as the command line makes it: start, checkpoint, resume, assess."""

import dataclasses
import itertools
import re
import shlex
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_frl.algorithms import configs, interrupts
from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.choice import algorithm_for, load_any
from sb3_frl.algorithms.evaluation import play, site_to_test
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.ensemble.evaluation import Witness, shares
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.registry import build, keywords
from sb3_frl.storage import yaml_files
from sb3_frl.storage.literals import interpret

MODEL = "model.zip"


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


def start(
    out: Path | None, env_id: str | None, config: str | None, overrides: dict[str, Any]
) -> tuple[FederatedAlgorithm, Path]:
    if env_id is None:
        raise ValueError("Name an env, as in: sb3-frl train CartPole-v1")
    if out is None:
        stem = re.sub(r"[^\w.-]", "_", env_id)
        out = next(path for n in itertools.count(1) if not (path := Path("runs", f"{stem}_{n}")).exists())
    if (out / MODEL).exists():
        raise ValueError(f"{out / MODEL} exists: add --resume to go on from it, or choose another --out")
    entry = configs.merged(configs.entry(config, env_id), overrides.items())
    model = algorithm_for(entry).from_entry(env_id, entry)
    out.mkdir(parents=True, exist_ok=True)
    return model, out / MODEL


def reopen(
    out: Path | None, env_id: str | None, config: str | None, overrides: dict[str, Any], allow_pickle: bool
) -> tuple[FederatedAlgorithm, Path]:
    """Load a run. The first command with ``--resume`` added works too: what it sets is set again."""
    if out is None or not (out / MODEL).is_file():
        raise ValueError(f"--resume needs --out with the folder of an earlier run, which holds {MODEL}")
    saved = load_any(out / MODEL, allow_pickle=allow_pickle)
    if not isinstance(saved, FederatedAlgorithm):
        raise ValueError(f"{out / MODEL} holds an ensemble, which cannot be trained")
    recipe = vars(saved.env_recipe) if saved.env_recipe else {}
    if env_id not in (None, recipe.get("env_id", env_id)):
        raise ValueError(f"The run in {out} is on {recipe['env_id']}, not {env_id}: choose another --out")
    current = {name: value for name, value in vars(saved.settings).items() if name.endswith("_kwargs")}
    entry = configs.merged(current | configs.entry(config, env_id or recipe.get("env_id", "")), overrides.items())
    steps = interpret("n_timesteps", entry.pop("n_timesteps", None))
    env_settings = {name: interpret(name, entry.pop(name)) for name in list(entry) if name in keywords(EnvRecipe)}
    model = type(saved).load(out / MODEL, allow_pickle=allow_pickle, **entry)
    if env_id or recipe:
        model.env_recipe = build(EnvRecipe, {"env_id": env_id} | recipe | env_settings, "setting")
    if "n_timesteps" in overrides:
        model.default_timesteps = int(steps)
    return model, out / MODEL


class _Checkpoints(BaseCallback):
    def __init__(self, path: Path, seconds: float) -> None:
        super().__init__()
        self._path, self._seconds, self._last = path, seconds, time.monotonic()

    def _on_step(self) -> bool:
        if time.monotonic() - self._last >= self._seconds:
            self.model.save(self._path)
            self._last = time.monotonic()
        return True


def train(
    model: FederatedAlgorithm, path: Path, checkpoint_seconds: float, progress_bar: bool, new_budget: bool
) -> bool:
    """Train to the end of the model's budget and save it, however training ends. False if it was interrupted.

    :param new_budget: The user named ``n_rounds`` or ``n_timesteps``, which count from the start of the run.
    """
    handler = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        model.resume(_Checkpoints(path, checkpoint_seconds), progress_bar=progress_bar, new_budget=new_budget)
    except KeyboardInterrupt:
        return False
    finally:
        with interrupts.postponed():
            model.save(path)
        model.close()
        signal.signal(signal.SIGTERM, handler)
    return True


def resume_command(path: Path) -> str:
    return shlex.join(["sb3-frl", "train", "--resume", "--out", str(path.parent)])


def assess(path: Path, env_id: str | None, n_episodes: int, seed: int, allow_pickle: bool) -> dict[str, float]:
    model = load_any(path / MODEL if path.is_dir() else path, allow_pickle=allow_pickle)
    if isinstance(model, FederatedAlgorithm) and model.env_recipe and env_id:
        model.env_recipe, env_id = dataclasses.replace(model.env_recipe, env_id=env_id), None
    policy = getattr(model, "policy", model)
    witness = Witness(policy) if isinstance(policy, EnsembleVotingPolicy) else None
    returns, rows = play(model, site_to_test(model, env_id), n_episodes, seed, witness)
    return {"test_reward": float(returns.mean()), **(shares(rows) if rows else {})}
