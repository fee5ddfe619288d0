"""What stays on the sites of a local `Federated` run, to a file and back."""

import functools
import io
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sb3_frl.methods.training_program import TrainingProgram, TrainingServerAgent
from sb3_frl.storage import archive

if TYPE_CHECKING:
    from sb3_frl.algorithms.federated import Federated

KIND = "replay buffer"


def _named(path: archive.File) -> archive.File:
    """As in SB3, a path with no suffix gets ``.pkl``, though nothing here is unpickled."""
    return path if isinstance(path, io.IOBase) or Path(path).suffix else f"{os.fspath(path)}.pkl"


class SiteBuffers:
    """A model's ``replay_buffer``: the sites' buffers, optimisers, target networks and running episodes."""

    def __init__(self, model: Federated) -> None:
        self._model = model

    def _call(self, method: Callable[..., Any], arguments: Callable[[str], tuple[Any, ...]]) -> dict[str, Any]:
        """Call a method of `TrainingProgram` for each learner, by its name in the file."""
        model = self._model
        if model.remote_sites is not None or model.settings.cluster is not None:
            raise ValueError(
                "Buffers hold the sites' trajectories, which never leave another machine: only a local run can save or "
                "load them, so leave out save_replay_buffer"
            )
        environment = model.environment
        environment.follow_changes()
        calls = {
            agent: functools.partial(_call_for, method, agent, arguments(f"agent_{agent}"))
            for agent in environment.sites.sources
        }
        results = {f"agent_{agent}": result for agent, result in environment.sites.call(calls).items()}
        for group in range(model.settings.n_groups) if model.server.needs_env else ():
            program = cast(TrainingServerAgent, environment.server_agent()).program
            results[f"server_{group}"] = method(program, group, *arguments(f"server_{group}"))
        return results

    def _shape(self) -> dict[str, Any]:
        settings = self._model.saved_settings()
        algorithm = getattr(settings["algorithm"], "__name__", settings["algorithm"])
        return {"algorithm": algorithm} | {name: settings[name] for name in ("n_agents", "n_groups", "envs_per_site")}

    def save(self, path: archive.File) -> None:
        states = self._call(TrainingProgram.site_state, lambda _: ())
        states = {name: state for name, state in states.items() if state is not None}
        if self._model.num_rounds and not states:
            raise ValueError(
                "The sites hold nothing to save: they start afresh after close() and load. Call save_replay_buffer "
                "before close(), and load_replay_buffer after load"
            )
        archive.write(_named(path), KIND, {"shape": self._shape()}, states)

    def load(self, path: archive.File) -> None:
        data, states = archive.read(_named(path), KIND)
        saved: Mapping[str, Any] = data.get("shape") or {}
        for name, value in self._shape().items():
            if saved.get(name) != value:
                raise ValueError(f"{path} is from a run with {name}={saved.get(name)}, but this model has {value}")
        results = self._call(TrainingProgram.restore_site, lambda name: (states.get(name),))
        if anew := [name.replace("_", " ") for name, is_exact in results.items() if not is_exact]:
            warnings.warn(
                f"The running episodes of {', '.join(anew)} could not be played again to where they were. Buffers and "
                "optimisers are restored, but new episodes begin, so the run will differ from an uninterrupted one",
                stacklevel=3,
            )


def _call_for(method: Callable[..., Any], agent: int, arguments: tuple[Any, ...], program: object) -> Any:
    return method(program, agent, *arguments)
