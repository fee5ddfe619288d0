"""Numbers from the sites reach logs and callbacks, and liars cannot move them."""

import numpy as np
import pytest
from helpers import Guess, federated, scalars, scored, small, weights
from stable_baselines3.common.callbacks import ConvertCallback

from sb3_frl import Reply
from sb3_frl.federation.metrics import MOST_NAMES


def test_success_and_named_keys_reach_callbacks_and_logs():
    envs, infos = [scored(target) for target in range(3)], []
    model = small(envs, n_rounds=3, tensorboard_log="tb")
    model.learn(callback=ConvertCallback(lambda names, _: infos.append(list(names["infos"])) or True))
    assert all(info["cost"] == info["episode"]["cost"] == -info["episode"]["r"] for each in infos for info in each)
    successes = np.reshape([[info["is_success"] for info in each] for each in infos], (3, 3, 4)).mean(axis=(0, 2))
    logged = {tag: events[-1].value for tag, events in scalars("tb/FedPG_1").items()}
    assert 0 < logged["rollout/success_rate"] == pytest.approx(np.median(successes))
    assert logged["rollout/ep_cost_mean"] == pytest.approx(-np.median([np.mean(e.get_episode_rewards()) for e in envs]))
    assert "rollout/ep_note_mean" not in logged
    assert len(model.ep_success_buffer) == len(model.ep_info_buffer) and "cost" in model.ep_info_buffer[0]
    assert weights(model) == pytest.approx(
        weights(small([Guess(target=t) for t in range(3)], n_rounds=3).learn()), abs=1e-5
    )


def test_a_minority_neither_moves_nor_invents_a_tag_and_nonsense_costs_nothing():
    model = small(n_agents=5)
    lies = {"train/loss": 1e30, "is_success": [9.0], "made/up": 1.0, "time": "text", "long": range(10**12), 3: 1.0}
    floods = {f"flood/{index}": 1.0 for index in range(10_000)}
    for round_ in range(2):
        (sent,) = model.broadcast()
        honest = [{"train/loss": agent + round_, "is_success": np.array([round_])} for agent in range(3)]
        for agent, metrics in enumerate([*honest, lies | floods, [lies, None][round_]]):
            reply = Reply(agent, round_, np.ones(len(sent.parameters)), 1, np.ones(1), np.ones(1), metrics=metrics)
            assert model.submit(reply) == "accepted"
        assert model.submit(reply._replace(agent=0, metrics=lies)) == "duplicate"
        tags = model.finish_round()
    assert (tags["train/loss"], tags["rollout/success_rate"]) == (3, 0.5)
    assert set(model.last_report.groups[0].medians) == {"train/loss", "rollout/success_rate"}
    assert len(model.last_report.groups[0].metrics[3]) <= MOST_NAMES


def test_a_round_with_no_ended_episode_has_one_entry():
    seen = []
    callback = ConvertCallback(lambda n, _: seen.append((n["rewards"][0], n["dones"][0], n["infos"][0])) or True)
    federated(env="Pendulum-v1", n_rounds=1).learn(callback=callback)
    assert seen == [(0, False, {})]
