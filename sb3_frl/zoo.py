"""RL Zoo with FedPG and Federated in it: ``python -m sb3_frl.zoo train|enjoy``, with the Zoo's own flags."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sb3_frl import extras
from sb3_frl.algorithms import configs
from sb3_frl.algorithms.federated import Federated
from sb3_frl.algorithms.fedpg import FedPG

if TYPE_CHECKING:
    import optuna

Hyperparameters = Mapping[str, float | None]

#: Each ``--algo``, and the config that it takes if ``--conf-file`` names none.
_ALGOS = {"fedpg": (FedPG, "fedpg"), "federated": (Federated, "federated_ppo")}


def _convert_fedpg(sampled: Mapping[str, float]) -> Hyperparameters:
    # The Zoo spaces a trial's evaluations by n_timesteps, so a trial must not end sooner, after n_rounds.
    converted = {name: value for name, value in sampled.items() if name != "one_minus_gamma"}
    return {**converted, "gamma": 1 - sampled["one_minus_gamma"], "n_rounds": None}


def _sample_fedpg(trial: optuna.Trial, *_: object) -> Hyperparameters:
    trial.suggest_float("learning_rate", 3e-4, 3e-2, log=True)
    trial.suggest_float("one_minus_gamma", 1e-3, 5e-2, log=True)
    trial.suggest_categorical("batch_size", [4, 8, 16, 32])
    trial.suggest_categorical("momentum", [0.0, 0.5, 0.8, 0.9])
    return _convert_fedpg(trial.params)


def _convert_federated(sampled: Mapping[str, float]) -> Hyperparameters:
    return {**sampled, "n_rounds": None}


def _sample_federated(trial: optuna.Trial, *_: object) -> Hyperparameters:
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_float("server_learning_rate", 0.5, 2.0)
    trial.suggest_categorical("local_steps", [128, 256, 512, 1024])
    return _convert_federated(trial.params)


def register() -> None:
    """Add both algorithms to RL Zoo's tables. The Zoo has no plug-in hook."""
    rl_zoo3 = extras.require("rl_zoo3", "RL Zoo", "zoo")
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    rl_zoo3.ALGOS.update({name: algorithm for name, (algorithm, _) in _ALGOS.items()})
    HYPERPARAMS_SAMPLER.update(fedpg=_sample_fedpg, federated=_sample_federated)
    HYPERPARAMS_CONVERTER.update(fedpg=_convert_fedpg, federated=_convert_federated)


def _with_defaults(command: str, flags: list[str]) -> list[str]:
    """Let ``--conf-file`` be left out, or name a shipped config or one of the Zoo's, and let it choose ``--algo``."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--algo")
    parser.add_argument("-conf", "--conf-file", "--conf")
    known, rest = parser.parse_known_args(flags)
    config = known.conf_file
    if config:
        with contextlib.suppress(ValueError):  # the Zoo also takes the name of a module
            config = str(configs.locate(config))
    algo = known.algo or ("federated" if config and "algorithm" in configs.with_algorithm({}, config) else "fedpg")
    if not config and command == "train" and algo in _ALGOS:
        config = str(configs.locate(_ALGOS[algo][1]))
    return [*rest, "--algo", algo, *(["--conf-file", config] if config else [])]


def main() -> None:
    command, *flags = sys.argv[1:] or [""]
    if command not in ("train", "enjoy"):
        sys.exit("Usage: python -m sb3_frl.zoo train|enjoy [the Zoo's flags]")
    register()
    from rl_zoo3.enjoy import enjoy

    from sb3_frl.algorithms.zoo_manager import Manager

    training: Any = importlib.import_module("rl_zoo3.train")
    training.ExperimentManager = Manager
    sys.argv[1:] = _with_defaults(command, flags)
    (training.train if command == "train" else enjoy)()


if __name__ == "__main__":
    main()
