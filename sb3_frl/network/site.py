"""`join`: a site's side of the conversation, from hello to the finished model."""

import contextlib
import logging
import math
import os
import random
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.federated import Federated
from sb3_frl.algorithms.fedpg import FedPG
from sb3_frl.errors import AgentError
from sb3_frl.experiments.single import MODEL
from sb3_frl.network.client import Client, RefusedError, WrongCertificateError
from sb3_frl.network.invitations import Invitation
from sb3_frl.network.protocol import (
    Failure,
    Finished,
    FromSite,
    Goodbye,
    Hello,
    MalformedError,
    Ready,
    Task,
    Terms,
    printable,
)
from sb3_frl.network.terms import Limits
from sb3_frl.network.worker import JOURNAL, Worker
from sb3_frl.sources.base import SiteEnv
from sb3_frl.storage.files import claimed, write_atomically

_LOG = logging.getLogger("sb3_frl.site")
#: How long a site that has the finished model looks for a server with more rounds.
LOOK_AGAIN_SECONDS = 15.0
_REPORT_SECONDS = 10.0


class _State(pydantic.BaseModel):
    """Whose folder this is, and the class of the finished model in it, unless training has gone on since."""

    run: str
    agent: int
    finished: str | None = None


class _BackOff:
    """Waits that double from 0.1 s to 5 s, and are spread at random so that sites do not all return at once."""

    def __init__(self) -> None:
        self.count, self.since, self._random = 0, 0.0, random.Random()

    def wait(self) -> None:
        self.since = self.since if self.count else time.monotonic()
        time.sleep(min(0.1 * 2 ** min(self.count, 6), 5.0) * self._random.uniform(0.5, 1))
        self.count += 1


class _Conversation:
    def __init__(self, client: Client, worker: Worker, folder: Path, state: _State, name: str, share: bool) -> None:
        self._client, self._worker, self._folder, self._state = client, worker, folder, state
        self._agent, self._name, self._share_errors = state.agent, name, share
        self._outage, self._faults = _BackOff(), _BackOff()
        self._has_met, self._reported = False, -math.inf

    def run(self, patience: float) -> FederatedAlgorithm | None:
        """The finished model, or None if the folder has it and the server is gone."""
        while True:
            try:
                return self._talk()
            except (ConnectionError, WrongCertificateError) as error:
                if isinstance(error, WrongCertificateError) and not self._has_met:
                    raise
                lasted = time.monotonic() - self._outage.since if self._outage.count else 0.0
                if self._state.finished and lasted >= min(patience, LOOK_AGAIN_SECONDS):
                    return None
                if lasted >= patience:
                    raise ConnectionError(f"The server could not be reached for {patience:g} s ({error})") from None
                if self._outage.count == 1 and not self._state.finished:
                    _LOG.warning("Cannot reach the server (%s). Trying again", error)
                self._outage.wait()
            except MalformedError as error:
                raise RefusedError(f"The server sent no valid message ({error}): use its version of sb3-frl") from None

    def _tell(self, message: FromSite) -> None:
        with contextlib.suppress(ConnectionError):
            self._client.send(message)

    def _greet(self) -> None:
        offered, _ = self._client.send(Hello(agent=self._agent, name=self._name))
        if not isinstance(offered, Terms):
            raise MalformedError("it did not answer with its terms")
        try:
            self._worker.accept(offered)
        except ValueError as error:
            detail = f": {error}" if self._share_errors else ""
            self._tell(Failure(agent=self._agent, cause=f"cannot use the settings or the spaces{detail}"))
            raise RefusedError(printable(str(error), 1000)) from None
        if self._outage.count > 1 or not self._has_met:
            _LOG.info("Joined as agent %d", self._agent)
        self._client.payload_bytes, self._has_met = self._worker.payload_bytes, True

    def _talk(self) -> FederatedAlgorithm:
        """Each connection starts with a hello, since the server may have restarted with other settings."""
        self._greet()
        ready = Ready(agent=self._agent), b""
        outgoing: tuple[FromSite, bytes] = ready
        while True:
            news, payload = self._client.send(*outgoing)
            outgoing, self._outage.count = ready, 0
            if isinstance(news, Task | Finished) and news.terms != self._worker.terms.digest:
                self._greet()
            elif isinstance(news, Task):
                outgoing = self._work(news, payload) or ready
            elif isinstance(news, Finished):
                model = self._worker.finished_model(news.rounds, payload)
                model.save(self._folder / MODEL)
                self._note(model.kind)
                self._tell(Goodbye(agent=self._agent))
                return model

    def _work(self, task: Task, payload: bytes) -> tuple[FromSite, bytes] | None:
        self._note(None)
        try:
            result, arrays = self._worker.work(task, payload)
        except AgentError as error:
            cause = error.cause
            _LOG.warning("Round %d: %s", task.round, f"the env {cause}" if self._faults.count else error)
            self._tell(Failure(agent=self._agent, cause=cause if self._share_errors else cause.partition(":")[0]))
            self._faults.wait()
            return None
        self._faults.count = 0
        if result.n_episodes and time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            _LOG.info("Round %d: mean return %.5g", task.round, result.mean_return)
        return result, arrays

    def _note(self, finished: str | None) -> None:
        if self._state.finished != finished:
            self._state.finished = finished
            _write(self._folder, self._state)


def _write(folder: Path, state: _State) -> None:
    write_atomically(folder / "site.json", state.model_dump_json().encode())


def _own_state(folder: Path, invitation: Invitation) -> _State:
    path, state = folder / "site.json", _State(run=invitation.run, agent=invitation.agent)
    saved = _State.model_validate_json(path.read_bytes()) if path.exists() else None
    if saved is not None and (saved.run, saved.agent) == (state.run, state.agent):
        return saved if (folder / MODEL).exists() else state
    if (folder / MODEL).exists():
        raise ValueError(f"{folder} holds the model of another run or agent: choose another folder")
    (folder / JOURNAL).unlink(missing_ok=True)
    _write(folder, state)
    return state


def join(
    invitation: str | os.PathLike,
    env: SiteEnv,
    folder: str | os.PathLike,
    *,
    name: str = "",
    address: str | None = None,
    limits: Limits | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    share_errors: bool = False,
    patience: float = math.inf,
    device: str = "auto",
) -> FederatedAlgorithm:
    """Train as one site until the server has finished. Returns the model, which is also saved as ``model.zip``.

    Called again with the same folder, it carries on.

    :param env: An id, a factory or a Gymnasium env.
    :param name: What the operator sees beside the agent's id.
    :param address: Where the server is, such as ``https://host:8443``, if not where the invitation says.
    :param custom_objects: By name, the settings that hold the operator's own code, such as a policy class.
    :param share_errors: Tell the server the text of an error, and not only its type.
    :param patience: Raise ConnectionError after this many seconds without the server. By default, never.
    """
    invited, out, custom_objects = Invitation.read(invitation), Path(folder), custom_objects or {}
    client = Client(invited.model_copy(update={"address": address or invited.address}))
    with contextlib.closing(client), claimed(out, "site"):
        state = _own_state(out, invited)
        worker = Worker(invited.agent, env, out, limits or Limits(), custom_objects, device)
        if state.finished:
            _LOG.info("This site has the finished model. Looking whether the server has more rounds")
        with contextlib.closing(worker):
            model = _Conversation(client, worker, out, state, name, share_errors).run(patience)
        if model is None:
            cls = FedPG if state.finished == FedPG.kind else Federated
            model = cls.load(out / MODEL, custom_objects=custom_objects, device=device)
    with contextlib.suppress(ValueError):  # an ensemble takes no env that cannot be copied
        model.set_env(env)
    return model
