"""Accepting connections for uvicorn, which by itself keeps any number of them open for a stranger who says nothing."""

import asyncio
import contextlib
import socket
import ssl
import sys
from collections import Counter

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

#: The time that a connection has to show a secret.
STRANGER_SECONDS = 20.0
#: Connections that have shown none yet, besides one for each site. Each takes about 0.3 MB.
SPARE_STRANGERS = 64


def bind(host: str, port: int) -> socket.socket:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # often 1,024, and each site takes one
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise ValueError(f"Cannot listen on {host}, port {port} ({error}): choose another host or port") from None


class Connection:
    """A request finds its own in ``request.state.connection``."""

    def __init__(self, listener: Listener, sock: socket.socket, address: str) -> None:
        self._listener, self.socket, self.address = listener, sock, address
        self._group = listener.strangers
        self._group[self] = None
        self._timer = asyncio.get_running_loop().call_later(STRANGER_SECONDS, self.drop)

    def belongs_to(self, owner: str, most: int) -> None:
        """It has shown this owner's secret. The owner's oldest connections beyond `most` are dropped."""
        group = self._listener.owned.setdefault(owner, {})
        if self in self._group and group is not self._group:
            self.forget()
            self._group, group[self] = group, None
            for old in list(group)[:-most]:
                old.drop()

    def forget(self) -> None:
        self._timer.cancel()
        self._group.pop(self, None)

    def drop(self) -> None:
        self.forget()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class _Http(H11Protocol):
    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.conn.their_state is h11.DONE and self.conn.trailing_data[0]:
            self.transport.abort()  # requests that do not wait for their turn would pile up in memory

    def connection_lost(self, exc: Exception | None) -> None:
        self.app_state["connection"].forget()
        super().connection_lost(exc)


class Listener:
    """Lives on the event loop's thread. Its dicts are sets in order of age."""

    def __init__(self, app: ASGIApp, sock: socket.socket, context: ssl.SSLContext, n_sites: int) -> None:
        self._config = uvicorn.Config(
            app, ws="none", lifespan="off", log_config=None, log_level="error", access_log=False, proxy_headers=False
        )
        self._config.timeout_keep_alive = 60
        self._socket, self._context, self._most = sock, context, n_sites + SPARE_STRANGERS
        self._state = ServerState()
        self.strangers: dict[Connection, None] = {}
        self.owned: dict[str, dict[Connection, None]] = {}

    async def run(self) -> None:
        """Until it is cancelled."""
        loop = asyncio.get_running_loop()
        self._socket.setblocking(False)
        try:
            async with asyncio.TaskGroup() as handshakes:
                while True:
                    try:
                        sock, (address, *_) = await loop.sock_accept(self._socket)
                    except OSError:  # the peer has left, or this process may open no more files
                        await asyncio.sleep(0.01)
                        continue
                    handshakes.create_task(self._shake_hands(Connection(self, sock, address)))
                    if len(self.strangers) > self._most:
                        ((busiest, _),) = Counter(each.address for each in self.strangers).most_common(1)
                        next(each for each in self.strangers if each.address == busiest).drop()
                    await asyncio.sleep(0)
        finally:
            for protocol in list(self._state.connections):
                protocol.transport.abort()

    async def _shake_hands(self, connection: Connection) -> None:
        try:
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: _Http(self._config, self._state, {"connection": connection}),
                connection.socket,
                ssl=self._context,
                ssl_shutdown_timeout=1.0,
            )
        except OSError as error:
            error.__traceback__ = None  # it is in a cycle with the connection's buffers, which would stay for long
            connection.forget()
