"""`serve`: a model's folder, its HTTPS service on a thread of its own, and the end of a run."""

import asyncio
import contextlib
import logging
import os
import reprlib
import socket
import threading
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sb3_frl.algorithms import interrupts, remote
from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.experiments.single import MODEL
from sb3_frl.network import certificates, listener, status
from sb3_frl.network.app import make_app
from sb3_frl.network.checkpoints import Checkpoints, check_folder
from sb3_frl.network.hub import Hub
from sb3_frl.network.invitations import write_private
from sb3_frl.network.roster import RosterFile
from sb3_frl.network.transport import NetworkTransport
from sb3_frl.storage.files import claimed

DEFAULT_PORT = 8443


class Service:
    """What `serve` gives its block."""

    def __init__(self, model: FederatedAlgorithm, roster: RosterFile, loop: asyncio.AbstractEventLoop) -> None:
        self._model, self._roster, self._checkpoints = model, roster, Checkpoints(roster.folder / MODEL)
        self._curve = status.Curve(roster.folder / "curve.json", model.num_rounds)
        self.transport = NetworkTransport(model, roster, loop, self.checkpoint)
        self.checkpoint()
        self._checkpoints.wait()

    @property
    def address(self) -> str:
        """Of the service for the sites, and of the status page."""
        return self._roster.current().address

    @property
    def invitations(self) -> list[Path]:
        """The file of each agent id. It is gone if it was moved, or revoked."""
        return [self._roster.invitation(agent) for agent in range(len(self._roster.current().seats))]

    @property
    def operator_secret(self) -> Path:
        """The file with the status page's password."""
        return self._roster.operator_secret

    def status(self) -> status.Status:
        """What the status page shows. Any thread may ask."""
        return status.describe(self._progress, self.transport.hub)

    def checkpoint(self, is_finished: bool = False) -> None:
        """Save the model, and bring the status up to date."""
        model = self._model
        self._checkpoints.begin(model)
        if report := model.last_report:
            self._curve.add(report.round, float(np.mean([group.mean_return for group in report.groups])))
        self._progress = status.Progress(
            rounds=model.num_rounds,
            steps=model.num_timesteps,
            share_done=1 - model.server.progress_remaining,
            health=model.health(),
            curve=self._curve.points,
            is_finished=is_finished,
        )

    def stop(self, is_finished: bool) -> None:
        with interrupts.postponed():
            self.checkpoint(is_finished)
            self._checkpoints.wait()
            self._curve.save()

    def hand_out_model(self, seconds: float) -> None:
        def lacking() -> list[int]:
            return [site.agent for site in self.status().sites if site.state == "absent"]

        self.transport.hand_out_model()
        give_up = time.monotonic() + seconds
        while lacking() and time.monotonic() < give_up:
            time.sleep(0.05)
        with self._roster.editing() as roster:
            for agent, seat in enumerate(roster.seats):
                if self.transport.hub.contact(roster, agent).has_model:
                    seat.has_model = self._model.num_rounds
        if agents := lacking():
            logging.getLogger("sb3_frl").warning(
                "Agents %s do not have the finished model. Serve this folder again when they are back",
                reprlib.repr(agents),
            )


def _address(given: str | None, host: str, port: int) -> str:
    """``name``, ``name:port`` and ``https://name:port`` are all understood."""
    if given is None:
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        given = f"[{name}]" if ":" in name else name
    try:
        parts = urllib.parse.urlsplit(given if "://" in given else f"https://{given}")
        if parts.scheme == "https" and parts.hostname and not parts.path.strip("/"):
            return f"https://{parts.netloc}" + ("" if parts.port else f":{port}")
    except ValueError:
        pass
    raise ValueError(f"The address {given!r} must be the server's name as the sites know it, such as example.org:8443")


@contextlib.contextmanager
def _running(loop: asyncio.AbstractEventLoop, accepting: listener.Listener, hub: Hub) -> Iterator[None]:
    stop = asyncio.Event()

    async def main() -> None:
        task = asyncio.create_task(accepting.run())
        await stop.wait()
        task.cancel()
        hub.release()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()} | {task}, timeout=1)

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(main())

    thread = threading.Thread(target=run, name="sb3-frl server", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


@contextlib.contextmanager
def serve(
    model: FederatedAlgorithm,
    folder: str | os.PathLike,
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    address: str | None = None,
    certificate: str | os.PathLike | None = None,
    key: str | os.PathLike | None = None,
    linger: float = 30.0,
) -> Iterator[Service]:
    """Within this block the model's agents are real sites, and ``learn()`` and ``resume()`` train with them.

    The folder gets an invitation for each agent, and ``model.zip`` after every round. If the block ends without an
    error, the sites get the model and stop.

    :param host: The interface to listen on: ``"0.0.0.0"`` for all.
    :param port: By default the folder's last one, or 8443. With 0, a free one.
    :param address: The server's name as the sites know it, with the port if that differs. It goes into invitations.
    :param certificate: A PEM file, with `key` if that is not in it. By default the server makes its own.
    :param linger: The most seconds to wait, at the end, for sites that do not have the model yet.
    """
    if key is not None and certificate is None:
        raise ValueError("A key needs its certificate: give both, or neither")
    roster = RosterFile(folder)
    with contextlib.ExitStack() as stack:
        stack.enter_context(claimed(roster.private, "server"))
        remote.check(model)
        check_folder(model, roster.folder / MODEL)
        pem = roster.private / "server.pem" if certificate is None else Path(certificate)
        if certificate is None and not pem.exists():
            write_private(pem, certificates.self_signed())
        context, public = certificates.server_context(pem, None if key is None else Path(key))
        if port is None:
            port = roster.current().port if roster.path.exists() else DEFAULT_PORT
        sock = stack.enter_context(listener.bind(host, port))
        port = sock.getsockname()[1]
        roster.prepare(model.n_agents, port, _address(address, host, port), public, remote.why_no_more_agents(model))

        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        service = Service(model, roster, loop)
        hub = service.transport.hub
        accepting = listener.Listener(make_app(hub, service.status), sock, context, model.n_agents)
        stack.enter_context(_running(loop, accepting, hub))
        stack.enter_context(remote.training_at(model, service.transport))
        try:
            yield service
        except BaseException:
            service.stop(is_finished=False)
            raise
        service.stop(is_finished=True)
        service.hand_out_model(linger)
