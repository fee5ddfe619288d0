"""Sites on threads, and a client that says whatever a test wants. All of it stays on loopback."""

import contextlib
import socket
import threading
from concurrent.futures import Future

import httpx
import numpy as np
import pytest

from sb3_frl.network import join, protocol
from sb3_frl.network.certificates import site_context
from sb3_frl.network.invitations import Invitation


@pytest.fixture
def background():
    """Calls a function on a thread, and returns its future."""

    def start(function, *arguments, **keywords):
        future = Future()

        def run():
            try:
                future.set_result(function(*arguments, **keywords))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    return start


@pytest.fixture
def site(background, tmp_path):
    def start(invitation, env="CartPole-v1", **keywords):
        keywords = {"patience": 5, "device": "cpu"} | keywords
        return background(join, tmp_path / invitation, env, tmp_path / invitation.stem, **keywords)

    return start


class ByHand:
    def __init__(self, path):
        self.invitation = Invitation.read(path)
        self.agent, self.context = self.invitation.agent, site_context(self.invitation.certificate)
        self.http = httpx.Client(base_url=self.invitation.address, verify=self.context, trust_env=False, timeout=60)
        self.http.headers["authorization"] = f"Bearer {self.invitation.secret}"

    def post(self, body, **keywords):
        return self.http.post(protocol.PATH, content=body, **keywords)

    def say(self, kind, **fields):
        answer = self.post(protocol.pack(kind(agent=self.agent, **fields)))
        return protocol.unpack(answer.content, protocol.FROM_SERVER, 10**6)[0]

    def result(self, task, model, **fields):
        layout = protocol.result_layout(model.learners[0].flat.size, model.learners[0].scaling()[0].shape[-1])
        arrays = protocol.pack_arrays({name: np.zeros(shape, dtype) for name, (dtype, shape) in layout.items()})
        fields = {"agent": self.agent, "ticket": task.ticket, "n_steps": 10} | fields
        return protocol.pack(protocol.Result(**fields), arrays)

    def connect(self):
        return socket.create_connection((self.http.base_url.host, self.http.base_url.port), timeout=30)

    def begin(self, *headers):
        """A request that has got as far as its body."""
        lines = [f"POST {protocol.PATH} HTTP/1.1", "host: x", f"authorization: Bearer {self.invitation.secret}"]
        stream = self.context.wrap_socket(self.connect())
        stream.sendall("\r\n".join([*lines, *headers, "", ""]).encode())
        return stream


@pytest.fixture
def by_hand():
    with contextlib.ExitStack() as stack:

        def make(path):
            client = ByHand(path)
            stack.callback(client.http.close)
            return client

        yield make
