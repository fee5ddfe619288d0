"""Training on a two-node Ray cluster. test_ray.py runs this inside a network namespace that has only loopback."""

import pickle
import socket
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from helpers import failing, federated, small, weights

from sb3_frl import register_attack, sweep
from sb3_frl.methods.base import Job


def site_only_env():
    """Exists only on the node that has the resource."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    assert any(node["NodeID"] == here and "clinic" in node["Resources"] for node in ray.nodes())
    return gym.Wrapper(gym.make("CartPole-v1"))


def same_parameters(address):
    cases = [(small, {"n_groups": 2, "attack": "normalized"}), (small, {"engine": "general"}), (federated, {})]
    for make, options in cases:
        remote = make(cluster=address, n_workers=2, **options).learn()
        assert np.array_equal(weights(remote), weights(make(**options).learn())), options
        remote.close()


def message_size(address):
    sites = [lambda limit=limit: gym.make("CartPole-v1", max_episode_steps=limit) for limit in (2, 500)]
    model = small(sites, cluster=address).learn()
    (sent,) = model.broadcast()
    replies = model.environment.sites.exchange([Job(sent, sent.agents, {})], print)
    short, long = sorted(replies, key=lambda reply: reply.agent)
    assert long.n_steps > 3 * short.n_steps
    assert len(pickle.dumps(short)) == len(pickle.dumps(long))
    model.close()


def sweeps(address):
    rounds = []

    def counting(view):
        rounds.append(1)
        assert len(rounds) <= 2, "an earlier run's state is here"
        return view.honest[0]

    register_attack("counting", counting)
    file = {"env": "CartPole-v1", "seeds": 2, "set": {"n_rounds": 2, "attack": "counting"}}
    rewards = [
        [row["test_reward"] for row in sweep(file, out, cluster=where, n_workers=1, progress_bar=False)]
        for out, where in (("a", address), ("b", None))
    ]
    assert rewards[0] == rewards[1]
    assert None not in rewards[0]


def faults(cluster, node):
    import ray

    switch = Path("switch").resolve()
    sites = [site_only_env, failing("hang", switch), *["CartPole-v1"] * 3]
    options = {"cluster": cluster.address, "resources": [{"clinic": 1}, {}, {}, {}, {}], "n_rounds": 1}
    models = [small(sites, deadline=10.0, **options).learn(), federated(env=sites, **options).learn()]
    local = small([lambda: gym.Wrapper(gym.make("CartPole-v1")), *sites[1:]], n_rounds=1).learn()
    assert np.array_equal(weights(models[0]), weights(local))
    assert models[1].evaluate_sites(1).min() > 0

    def absent(model):
        return model.learn().last_report.missing

    for model in models:
        ray.kill(model.environment.sites.transport.pool.workers[-1].actor)
        assert absent(model) == [0]
        assert model.faults[-1][1].cause == "lost its process"
        assert absent(model) == []
    switch.touch()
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
        for check in (same_parameters, message_size, sweeps):
            check(cluster.address)
            print(check.__name__, "passed", flush=True)
        faults(cluster, node)
        print("faults passed", flush=True)
    finally:
        sys.modules["ray"].shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
