"""Attackers who behave until they have been trusted for a while, and then train the policy to push left."""

import sys

import numpy as np
import torch as th

from sb3_frl import Attack, FedPG, evaluate, register_attack


@register_attack("sleeper")
class Sleeper(Attack):
    def __init__(self, patience=20, gain=30.0):
        self.patience, self.gain = patience, gain

    def forge(self, view):
        replies = view.state.setdefault("replies", {})  # it lasts for one run, and is saved with the model
        for agent in view.attackers.tolist():
            replies[agent] = replies.get(agent, 0) + 1
        awake = np.array([replies[agent] > self.patience for agent in view.attackers.tolist()])
        view.notes["awake"] = awake.mean()

        states = th.as_tensor(view.rng.normal(0, 0.1, (64, 4)), dtype=th.float32)
        push = -view.gradient(-view.policy.get_distribution(states).log_prob(th.zeros(64)).mean())
        return np.where(awake[:, None], self.gain * view.scale * push / (np.linalg.norm(push) + 1e-30), view.own)


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 40
    for aggregator in ("fedavg", "median"):
        model = FedPG("MlpPolicy", "CartPole-v1", aggregator=aggregator, attack="sleeper", n_rounds=rounds).learn()
        print(f"{aggregator}: {evaluate(model):.0f}")
