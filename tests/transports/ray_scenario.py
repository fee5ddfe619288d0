"""Training on a two-node Ray cluster. test_ray.py runs this inside a network namespace that has only loopback."""

import pickle
import socket
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from helpers import failing, federated, small, time_flies, weights

from sb3_frl import FedPG, evaluate, register_attack, sweep
from sb3_frl.methods.base import Job


def site_only_env():
    """Exists only on the node that has the resource."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    assert any(node["NodeID"] == here and "clinic" in node["Resources"] for node in ray.nodes())
    return gym.Wrapper(gym.make("CartPole-v1"))


def compiled(address):
    options = {"n_groups": 2, "attack": "normalized"}
    remote = small(cluster=address, **options).learn()
    assert np.array_equal(weights(remote), weights(small(**options).learn()))
    remote.close()


def check_message_size(model):
    """Agent 4's episodes have two steps."""
    (sent,) = model.broadcast()
    replies = model.environment.sites.exchange([Job(sent, sent.agents, {})], print)
    *_, long, short = sorted(replies, key=lambda reply: reply.agent)
    assert long.n_steps > 3 * short.n_steps
    assert len(pickle.dumps(short)) == len(pickle.dumps(long))


def sweeps(address):
    rounds = []

    def counting(view):
        rounds.append(1)
        assert len(rounds) <= 2, "an earlier run's state is here"
        return view.honest[0]

    register_attack("counting", counting)
    settings = {"n_rounds": 2, "n_agents": 4, "attack": "counting"}
    file = {"env": "CartPole-v1", "seeds": 2, "set": settings}
    rows = sweep(file, "out", cluster=address, n_workers=1, progress_bar=False)
    assert [row["error"] for row in rows] == [None, None]
    assert rows[1]["test_reward"] == evaluate(FedPG("MlpPolicy", "CartPole-v1", seed=1, **settings).learn())


def faults(cluster, node):
    import ray

    switch = Path("switch").resolve()
    sites = [site_only_env, failing("hang", switch), *["CartPole-v1"] * 2, lambda: gym.make("CartPole-v1", 2)]
    options = {"cluster": cluster.address, "resources": [{"clinic": 1}, {}, {}, {}, {}], "n_rounds": 1}
    models = [small(sites, deadline=300, **options).learn(), federated(env=sites, **options).learn()]
    here = [lambda: gym.Wrapper(gym.make("CartPole-v1")), *sites[1:]]
    for model, local in zip(models, (small(here, n_rounds=1), federated(env=here, n_rounds=1)), strict=True):
        assert np.array_equal(weights(model), weights(local.learn()))
    check_message_size(models[0])
    assert models[1].evaluate_sites(1).min() > 0

    def absent(model):
        return model.learn().last_report.missing

    for model in models:
        ray.kill(model.environment.sites.transport.pool.workers[-1].actor)
        assert absent(model) == [0]
        assert model.faults[-1][1].cause == "lost its process"
        assert absent(model) == []
    switch.touch()
    with time_flies(switch):
        assert absent(models[0]) == [1]
    assert "deadline" in models[0].faults[-1][1].cause
    switch.unlink()
    cluster.remove_node(node)
    for model in models:
        assert 0 in absent(model)
        assert absent(model) == [0]
        assert "no live node" in model.faults[-1][1].cause
        model.close()


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "Ray may only start where there is nothing but loopback"
    )
    from ray.cluster_utils import Cluster

    memory = {"object_store_memory": 100 * 2**20, "num_cpus": 1}
    cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **memory})
    try:
        node = cluster.add_node(resources={"clinic": 4}, **memory)
        for check in (compiled, sweeps):
            check(cluster.address)
            print(check.__name__, "passed", flush=True)
        faults(cluster, node)
        print("faults passed", flush=True)
    finally:
        sys.modules["ray"].shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
