"""What a server refuses while it trains on, and what a site refuses of a server."""

import json
import stat
from pathlib import Path

import httpx
import pytest
from helpers import federated, small, wait_until
from rich.console import Console
from stable_baselines3 import DQN

from sb3_frl.network import Limits, RefusedError, app, certificates, listener, protocol, revoke, serve, terminal
from sb3_frl.network.invitations import Invitation
from sb3_frl.network.protocol import Failure, Hello, Ready
from sb3_frl.policies import MlpPolicy


@pytest.fixture
def run(site, by_hand, background):
    """Two rounds with two real sites, and a third that the test plays. Each round waits for it."""
    model = small(n_agents=3, deadline=100)
    with serve(model, "server", port=0, linger=0) as service:
        for path in service.invitations[:2]:
            site(path, patience=2)
        own, training = by_hand(service.invitations[2]), background(model.learn)
        yield model, service, own
        revoke("server", 2)
        training.result(60)
    assert [each["replies"] for each in model.health()][:2] == [2, 2]


def ends(stream):
    """All that the server sends until it closes the connection."""
    with stream:
        return b"".join(iter(lambda: stream.recv(4096), b""))


def test_secrets(run, by_hand):
    model, service, own = run
    body = own.result(own.say(Ready), model)
    operator, other = service.operator_secret.read_text().strip(), Invitation.read(service.invitations[0]).secret
    for header in ["", "Bearer", "Bearer wrong", "Basic !!", f"Bearer {operator}"]:
        assert own.post(body, headers={"authorization": header}).status_code == 401
    assert own.post(own.result(own.say(Ready), model, agent=0)).status_code == 403
    assert own.post(protocol.pack(Hello(agent=2)), headers={"authorization": f"Bearer {other}"}).status_code == 403
    assert own.http.get("/").status_code == own.http.get("/status.json").status_code == 401
    assert "protocol 1" in own.http.post("/v2/exchange").text
    revoke("server", 2)
    assert own.post(body).status_code == 401


def test_only_the_owner_reads_secrets_and_the_server_keeps_only_hashes(run):
    _, service, own = run
    for path in [*service.invitations, service.operator_secret, Path("server/private/server.pem")]:
        assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)
    kept = [path for path in Path("server").rglob("[!.]*") if path.is_file() and path not in service.invitations]
    assert not [path for path in kept if own.invitation.secret.encode() in path.read_bytes()]
    assert service.address.startswith("https://127.0.0.1:")


def test_bodies(run, monkeypatch):
    model, _, own = run
    body = own.result(own.say(Ready), model)
    assert own.post(body[:-1]).status_code == 400
    assert ends(own.begin(f"content-length: {10**12}")).startswith(b"HTTP/1.1 413")
    with own.begin("transfer-encoding: chunked") as endless, pytest.raises(OSError):
        for _ in range(2000):
            endless.sendall(b"10000\r\n" + bytes(0x10000) + b"\r\n")
    with monkeypatch.context() as patch:
        patch.setattr(app, "BODY_SECONDS", 0.0)
        assert ends(own.begin("content-length: 100")).startswith(b"HTTP/1.1 408")
    assert protocol.unpack(own.post(body).content, protocol.FROM_SERVER)[0].round == 1
    replay = own.post(body)
    assert replay.status_code == 409 and "late" in replay.text
    assert model.counts["malformed"] == 4 and model.health()[2]["replies"] == 1


def test_a_second_result_for_a_round_and_a_claim_of_many_steps_do_not_count(by_hand, background):
    model = small(n_agents=3, n_rounds=1)
    with serve(model, "server", port=0, linger=0) as service:
        clients, training = list(map(by_hand, service.invitations)), background(model.learn)
        body = clients[0].result(clients[0].say(Ready), model, n_steps=10**9, n_episodes=10**9, mean_length=1.0)
        background(clients[0].post, body)
        wait_until(lambda: service.status().sites[0].state == "waiting")
        assert "duplicate" in by_hand(service.invitations[0]).post(body).text
        for client in clients[1:]:
            background(client.post, client.result(client.say(Ready), model))
        training.result(60)
    assert model.num_timesteps == 30 and model.counts["duplicate"] == 1


def test_floods(run):
    _, _, own = run
    hello = protocol.pack(Hello(agent=2))
    first, second = own.begin("content-length: 9"), own.begin("content-length: 9")
    assert ends(first) == b""  # a site has one connection
    second.close()
    assert any(own.post(hello).status_code == 429 for _ in range(500))
    strangers = [own.connect() for _ in range(listener.SPARE_STRANGERS + 10)]
    assert ends(strangers[0]) == b""
    for stream in strangers:
        stream.close()


def test_what_sites_say_stays_text(run):
    _, service, own = run
    own.say(Hello, name="<script>[red]\x1b[2J")
    own.say(Failure, cause='"><img src=x>{{ 7 * 7 }}[/]')
    operator = httpx.BasicAuth("anyone", service.operator_secret.read_text().strip())
    page = own.http.get("/", auth=operator).text
    assert "&lt;script&gt;[red]" in page and "{{ 7 * 7 }}" in page and "<script" not in page and "<img" not in page
    assert own.http.get("/status.json", auth=operator).json()["sites"][2]["faults"] == 1
    with (console := Console(width=200)).capture() as shown:
        console.print(terminal.view(service.status(), 200, 50))
    assert "<script>[red]" in shown.get() and "[/]" in shown.get() and "\x1b[2J" not in shown.get()


def test_a_wrong_certificate_ends_a_site_before_it_sends_its_secret(site):
    Path("other.pem").write_bytes(certificates.self_signed())
    with (
        serve(small(), "server", port=0, linger=0) as service,
        serve(small(), "other", port=0, linger=0, certificate="other.pem") as other,
    ):
        with pytest.raises(RefusedError, match="certificate"):
            site(service.invitations[0], address=other.address).result(60)
        assert Invitation.read(other.invitations[0]).certificate in Path("other.pem").read_text()


class OwnPolicy(MlpPolicy):
    pass


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (small, {"env": "Acrobot-v1"}, r"observation space is Box.*\(6,\).*server's is Box.*\(4,\)"),
        (small, {"limits": Limits(max_steps=1999)}, "2,000 .* --max-steps"),
        (small, {"limits": Limits(max_parameters=10)}, "--max-parameters"),
        (lambda: federated(DQN), {"limits": Limits(max_buffer_bytes=15_000)}, "16,000 .* --max-buffer-bytes"),
        (lambda: small(policy=OwnPolicy), {}, "custom_objects"),
    ],
)
def test_a_site_is_told_what_does_not_match_and_so_is_the_operator(site, make, keywords, message):
    with serve(make(), "server", port=0, linger=0) as service:
        with pytest.raises(RefusedError, match=message):
            site(service.invitations[0], **keywords).result(60)
        assert service.status().sites[0].last_fault == "cannot use the settings or the spaces"


def test_a_policy_class_of_ones_own_is_brought_by_each_site(site):
    model = small(policy=OwnPolicy, n_agents=1)
    with serve(model, "server", port=0) as service:
        own = site(service.invitations[0], custom_objects={"policy": OwnPolicy})
        model.learn()
    assert type(own.result(60).policy) is OwnPolicy


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"server_env": "os:system"}, "does not take"),
        ({"tensorboard_log": "/"}, "does not take"),
        ({"policy": {":type:": "pickle", "base64": "gAROLg=="}}, "does not take"),
        ({"policy": {":type:": "class", "name": "os.system"}}, "damaged"),
        ({"policy_kwargs": "dict(activation_fn=os.system)"}, "Unknown class"),
        ({"policy_kwargs": {"net_arch": [10**8]}}, "larger|limit"),
        ({"batch_size": "1e12"}, "max_steps"),
        ({"batch_size": {"a": []}}, "no sense"),
        ({"gamma": "x" * 10**7}, "more than"),
    ],
)
def test_a_bad_servers_settings_are_refused(site, change, message):
    with serve(small(), "server", port=0, linger=0) as service:
        terms = json.loads(service.transport.hub.terms)
        terms["settings"] |= change
        service.transport.hub.terms = json.dumps(terms).encode()
        with pytest.raises(RefusedError, match=message):
            site(service.invitations[0]).result(60)


def test_mistakes_in_serving():
    with pytest.raises(ValueError, match="poison"), serve(small(attack="random_action"), "server", port=0):
        pass
    with pytest.raises(ValueError, match="as the sites know it"), serve(small(), "server", port=0, address="http://x"):
        pass
    with serve(small(), "server", port=0, linger=0) as service:
        with pytest.raises(ValueError, match="Another server"), serve(small(), "server", port=0):
            pass
        with (
            pytest.raises(ValueError, match="Cannot listen"),
            serve(small(), "b", port=httpx.URL(service.address).port),
        ):
            pass
    with serve(small(), "server", port=0, linger=0, address="localhost:1234") as service:
        assert Invitation.read(service.invitations[0]).address == "https://localhost:1234"
