"""`serve` and `join` with real processes: the cost of a round, many sites, memory, bad sites and a bad link.

All traffic stays on loopback, except that of `link`, which makes network namespaces of its own. That section needs
root, `unshare`, `ip`, `vde_switch` and `wirefilter`.
"""

import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from common import header, main, row, seconds
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_frl import Federated, FedPG, Reply, evaluate
from sb3_frl.network import deadlines, join, protocol, serve
from sb3_frl.network.certificates import site_context
from sb3_frl.network.invitations import Invitation
from sb3_frl.network.worker import Worker

ENV = "CartPole-v1"
#: No process or loop that is started here outlasts this.
MOST_SECONDS = 1500
FLOOD_SECONDS = 2
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["sb3_frl.network.site", "sb3_frl.network.service", "torch._dynamo"])


def _bounded(function, *arguments):
    threading.Timer(MOST_SECONDS, os._exit, [1]).start()
    function(*arguments)
    os._exit(0)


def spawn(stack, function, *arguments):
    process = PROCESSES.Process(target=_bounded, args=(function, *arguments), daemon=True)
    process.start()
    stack.callback(process.kill)
    return process


def real_site(path):
    join(path, ENV, path.parent.parent / path.stem, patience=60)


def head(invitation, *lines):
    first = [f"POST {protocol.PATH} HTTP/1.1", "host: server", f"authorization: Bearer {invitation.secret}"]
    return "\r\n".join([*first, *lines, "", ""]).encode()


def place(invitation):
    address = urllib.parse.urlsplit(invitation.address)
    return address.hostname, address.port


async def _light_site(invitation, context, layout):
    """Answers each task at once, with an update that it drew beforehand."""
    generator, agent = np.random.default_rng(invitation.agent), invitation.agent
    arrays = protocol.pack_arrays({name: generator.random(shape, dtype) for name, (dtype, shape) in layout.items()})
    body = ready = protocol.pack(protocol.Ready(agent=agent))
    reader, writer = await asyncio.open_connection(*place(invitation), ssl=context)
    for _ in range(100_000):
        writer.write(head(invitation, f"content-length: {len(body)}") + body)
        length = int(re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1])
        news, _ = protocol.unpack(await reader.readexactly(length), protocol.FROM_SERVER)
        if isinstance(news, protocol.Finished):
            return
        body = ready
        if isinstance(news, protocol.Task):
            numbers = {"n_steps": 160, "n_episodes": 16, "mean_return": 10.0, "mean_length": 10.0}
            body = protocol.pack(protocol.Result(agent=agent, ticket=news.ticket, **numbers), arrays)


def light_sites(paths, layout):
    invitations = list(map(Invitation.read, paths))
    context = site_context(invitations[0].certificate)

    async def with_retries(invitation):
        for _ in range(10):
            with contextlib.suppress(OSError, EOFError):
                return await _light_site(invitation, context, layout)
            await asyncio.sleep(1)

    async def run():
        await asyncio.gather(*map(with_retries, invitations))

    asyncio.run(run())


def layout_of(model):
    return protocol.result_layout(model.learners[0].flat.size, model.learners[0].scaling()[0].shape[-1])


def round_times(model, each_round=lambda: None):
    """In ms."""
    times = []
    model.learn(callback=ConvertCallback(lambda *_: times.append(time.perf_counter()) or each_round() or True))
    return 1e3 * np.diff(times)


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


@contextlib.contextmanager
def served(model, folder, light):
    with contextlib.ExitStack() as stack, serve(model, folder, port=0, linger=0) as service:
        if light:
            spawn(stack, light_sites, service.invitations, layout_of(model))
        for path in [] if light else service.invitations:
            spawn(stack, real_site, path)
        yield service


def quantiles(times):
    return [f"{value:.1f}" for value in np.percentile(times[20:], [50, 90])]


def overhead():
    """30 sites and the default policy. Light sites do no work, so their round is the network and the server's step."""
    header("30 agents", "ms a round, median", "90th percentile")
    model = FedPG("MlpPolicy", ENV, n_agents=30, seed=0)
    updates = np.random.default_rng(0).random((30, model.learners[0].flat.size), np.float32)

    def by_hand():
        for agent in (sent := model.broadcast()[0]).agents:
            model.submit(Reply(agent, sent.round, updates[agent]))
        model.finish_round()

    row("ready-made updates, no network", *quantiles([1e3 * seconds(by_hand) for _ in range(100)]))
    with served(model := FedPG("MlpPolicy", ENV, n_agents=30, seed=0), "overhead", light=True):
        row("light sites, in one other process", *quantiles(round_times(model)))


def real():
    """Whole sites, each in its own process, which all share this machine's cores with the server."""
    header("sites", "one process, ms a round", "over the network", "the same bits")
    for n_sites in (2, 30):
        alone, model = (FedPG("MlpPolicy", ENV, n_agents=n_sites, n_rounds=60, seed=0, deadline=600) for _ in range(2))
        with served(model, f"real-{n_sites}", light=False):
            times = round_times(model)
        medians = quantiles(round_times(alone))[0], quantiles(times)[0]
        row(n_sites, *medians, np.array_equal(*(each.policy.parameters_to_vector() for each in (alone, model))))


def many():
    header("light sites", "ms a round", "replies", "missed", "server's memory, MB", "before serving")
    for n_sites in (100, 1000):
        model, before = FedPG("MlpPolicy", ENV, n_agents=n_sites, n_rounds=10, seed=0), megabytes()
        with served(model, f"many-{n_sites}", light=True):
            times, memory = round_times(model), megabytes()
        totals = [sum(each[name] for each in model.health()) for name in ("replies", "missed")]
        row(n_sites, f"{np.median(times):.0f}", *totals, f"{memory:.0f}", f"{before:.0f}")


def memory():
    """2,000 rounds with 4 real sites."""
    header("round", "server's memory, MB", "a site's")
    model = FedPG("MlpPolicy", ENV, n_agents=4, batch_size=4, n_rounds=2000, seed=0, tensorboard_log="logs")

    def note():
        if model.num_rounds in (200, 500, 1000, 1500, 2000):
            row(model.num_rounds, f"{megabytes():.1f}", f"{psutil.Process(sites[0].pid).memory_info().rss / 1e6:.1f}")

    with contextlib.ExitStack() as stack, serve(model, "memory", port=0) as service:
        sites = [spawn(stack, real_site, path) for path in service.invitations]
        round_times(model, note)


def misbehave(path, how, count):
    """Do one thing to our own server over and over, for `FLOOD_SECONDS`."""
    invitation, give_up, kept = Invitation.read(path), time.monotonic() + FLOOD_SECONDS, []
    context, stranger = site_context(invitation.certificate), invitation.model_copy(update={"secret": "wrong"})
    ready = protocol.pack(protocol.Ready(agent=invitation.agent))
    chunk = b"10000\r\n" + bytes(0x10000) + b"\r\n"
    asking = head(invitation, f"content-length: {len(ready)}") + ready
    pieces = {
        "wrong secret": [head(stranger, "content-length: 0")],
        "endless body": [head(invitation, "transfer-encoding: chunked"), *[chunk] * 1000],
        "oversized body": [head(invitation, f"content-length: {10**12}")],
        "truncated body": [head(invitation, "content-length: 3") + b"{}\n"],
        "takes tasks, never replies": [asking],
        "requests without waiting": [asking * 1000] * 100,
    }
    for _ in itertools.takewhile(lambda _: time.monotonic() < give_up, range(20_000)):
        count.value += 1
        with contextlib.suppress(OSError):
            stream = socket.create_connection(place(invitation), timeout=1)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if how == "silent connections":
                kept = [*kept[-500:], stream]
                continue
            with context.wrap_socket(stream) as secure:
                for piece in pieces[how]:
                    secure.sendall(piece)
                secure.recv(100)


def hostile():
    """Four real sites, and a fifth that misbehaves once its reserve is used up."""
    header(
        "the fifth site",
        f"connections in {FLOOD_SECONDS} s",
        "rounds in that time",
        "missed by the others",
        "server's MB",
    )
    model = FedPG("MlpPolicy", ENV, n_agents=5, n_rounds=1, seed=0)
    ways = ["wrong secret", "endless body", "oversized body", "truncated body", "requests without waiting"]

    def missed_so_far():
        return sum(each["missed"] for each in model.health()[:4])

    with contextlib.ExitStack() as stack, serve(model, "hostile", port=0, linger=0) as service:
        stack.enter_context(mock.patch.object(deadlines, "RESERVE_SECONDS", 3.0))  # or the first round takes 30 s
        for path in service.invitations[:4]:
            spawn(stack, real_site, path)
        for _ in range(100):
            model.learn()
        for how in ["away", *ways, "silent connections", "takes tasks, never replies"]:
            count, first, before, peak = PROCESSES.Value("i"), model.num_rounds, missed_so_far(), 0
            work = (time.sleep, FLOOD_SECONDS) if how == "away" else (misbehave, service.invitations[4], how, count)
            process = spawn(stack, *work)
            while process.is_alive():
                model.learn()
                peak = max(peak, megabytes())
            missed = missed_so_far() - before
            row(how, count.value, model.num_rounds - first, missed, f"{peak:.0f}")


def lying_site(path):
    honest = Worker.work

    def work(self, task, payload):
        result, payload = honest(self, task, payload)
        arrays = protocol.unpack_arrays(payload, layout_of(self._model))
        return result, protocol.pack_arrays(arrays | {"update": -2.5 * arrays["update"]})

    Worker.work = work
    real_site(path)


def ppo():
    """Site 6 sends -2.5 times its update. Site 7 is killed after rounds 4, 14 and 24, and restarted 4 rounds later."""
    make = functools.partial(Federated.from_config, "federated_ppo", ENV, n_agents=8, n_rounds=30, seed=0)

    def flap():
        if model.num_rounds % 10 == 4:
            sites[7].kill()
        elif model.num_rounds % 10 == 8:
            sites[7] = spawn(stack, real_site, service.invitations[7])

    with contextlib.ExitStack() as stack, serve(model := make(), "ppo", port=0) as service:
        sites = [spawn(stack, lying_site if i == 6 else real_site, p) for i, p in enumerate(service.invitations)]
        round_times(model, flap)
    header("run", "test reward", "suspect", "missed rounds, by agent", "trust")
    for name, each in (("network", model), ("one process", make(attack="sign_flip", placement=[6], n_workers=1))):
        health = (each if each is model else each.learn()).health()
        suspects = [site["agent"] for site in health if site["suspect"]]
        missed = {site["agent"]: site["missed"] for site in health if site["missed"]}
        row(name, f"{evaluate(each):.1f}", suspects, missed, [round(site["trust"], 2) for site in health])


#: Runs in a new network namespace, the server's. The sites are in another, behind two taps and a wire between them.
LINK = r"""
set -eu
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
cli="timeout 900 $PYTHON -m sb3_frl.cli"
unshare -n sleep 900 & far=$!
for tap in near far; do ip tuntap add $tap mode tap; done
mkfifo open; exec 3<>open
timeout 900 vde_switch --hub --tap near --sock $PWD/hub <&3 >hub.log 2>&1 &
sleep 2
timeout 900 wirefilter -v $PWD/hub:tap://far -d 100+10 -l 2 <&3 >wire.log 2>&1 &
sleep 2
kill -0 $!
ip link set far netns $far
ip addr add 10.77.0.1/24 dev near; ip link set near up
nsenter -t $far -n sh -c 'ip addr add 10.77.0.2/24 dev far; ip link set far up'
$cli serve CartPole-v1 --sites 3 --out link --host 10.77.0.1 -s seed=0 -s n_rounds=50 >serve.log 2>&1 & server=$!
for _ in $(seq 300); do [ -e link/model.zip ] && break; sleep 1; done
for i in 0 1 2; do
    nsenter -t $far -n $cli join link/invitations/site-000$i.json --env CartPole-v1 --out link-$i >join$i.log 2>&1 &
    sites="${sites:-} $!"
done
for process in $server $sites; do wait $process; done
awk '/^Tcp: [0-9]/ {print $13 " of " $12}' /proc/net/snmp >resent
"""


def link():
    """100 ms of delay and 2% loss in each direction."""
    if os.geteuid() or not all(map(shutil.which, ("unshare", "nsenter", "ip", "vde_switch", "wirefilter"))):
        print("Skipped: this needs root, unshare, nsenter, ip, vde_switch and wirefilter")
        return
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command, variables["PYTHON"] = ["unshare", "-n", "bash", "-c", LINK], sys.executable
    elapsed = seconds(lambda: subprocess.run(command, env=variables, check=True))
    alone = FedPG("MlpPolicy", ENV, n_agents=3, n_rounds=50, seed=0).learn().policy.parameters_to_vector()
    models = [FedPG.load(f"{folder}/model.zip") for folder in ("link", "link-0", "link-1", "link-2")]
    same = all(np.array_equal(model.policy.parameters_to_vector(), alone) for model in models)
    header("rounds", "seconds, with start-up", "segments that the server sent again", "the same bits at all four")
    row(models[0].num_rounds, f"{elapsed:.0f}", Path("resent").read_text().strip(), same)


if __name__ == "__main__":
    main(__doc__, [overhead, real, many, memory, hostile, ppo, link])
