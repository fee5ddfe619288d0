"""One round on every path, and what a minority can and cannot do to it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import by_hand, failing, federated, scalars, small, weights
from hypothesis import given
from hypothesis import strategies as st

from sb3_frl import FedPG, Reply, TooFewAgentsError, evaluate
from sb3_frl.federation.records import Records

SGD = {"learning_rate": 1.0, "policy_kwargs": {"net_arch": [8], "optimizer_class": th.optim.SGD}}


@pytest.mark.parametrize("make", [small, federated])
@pytest.mark.parametrize("more", [{}, {"n_groups": 2, "attack": "reward_flip"}, {"participation": 0.5}], ids=str)
def test_rounds_by_hand_equal_learn_with_a_schedule_and_write_the_same_logs(make, more):
    options = {"learning_rate": "lin_0.01", "n_rounds": 3, "n_agents": 4, "momentum": 0.5, **more}
    whole, server, site = make(**options, tensorboard_log="a"), make(**options, tensorboard_log="b"), make(**options)
    for _ in range(2):  # the second time, after a finished budget
        before = weights(server)
        by_hand(server, site, 3)
        assert np.array_equal(weights(server), weights(whole.learn()))
        assert not np.array_equal(weights(server), before)
    logs = [scalars(next(Path(folder).iterdir())) for folder in "ab"]
    values = [{tag: [e.value for e in events] for tag, events in each.items() if tag != "time/fps"} for each in logs]
    assert values[0] == values[1]
    assert len(values[0]["time/rounds"]) == 6


def test_rounds_by_hand_go_on_after_a_finished_learn():
    model, reference = (small(learning_rate="lin_0.01").learn() for _ in range(2))
    assert np.array_equal(weights(by_hand(model, model, 2)), weights(reference.learn()))


@pytest.mark.parametrize(
    "lie",
    [
        {"n_steps": 2**40 - 1},
        {"n_steps": 0},
        {"returns": np.full(4, np.nan)},
        {"returns": np.full(4, 1e30)},
        {"lengths": np.full(4, 1e9)},
        {"lengths": np.full(4, -np.inf)},
    ],
    ids=str,
)
def test_what_a_minority_says_of_itself_moves_no_budget_schedule_or_logged_reward(lie):
    def run(change):
        options = {"n_agents": 9, "horizon": 5, "estimator": "gpomdp", "learning_rate": "lin_0.01", "n_rounds": None}
        server, site = small(**options), small(**options)
        server.default_timesteps = 1000
        by_hand(server, site, 5, lambda reply: reply._replace(**change) if reply.agent < 4 else reply)
        tags, buffer = server.last_report.tags(), {(e["r"], e["l"]) for e in server.ep_info_buffer}
        logged = tags["rollout/ep_rew_mean"], tags["rollout/ep_len_mean"]
        return weights(server).tolist(), server.num_timesteps, server.broadcast()[0].progress, logged, buffer

    assert run(lie) == run({})


@given(st.lists(st.one_of(st.floats(-1e6, 1e6), st.sampled_from([0.0, 1.0])), min_size=1, max_size=40))
def test_the_logged_reward_is_numpys_median(values):
    n = len(values)
    median = Records(n, 0).note_episodes(np.array(values)[:, None], np.ones((n, 1)), np.arange(n), np.ones(n, bool))[0]
    assert median == pytest.approx(np.median(values))


def test_a_reply_has_a_bounded_size_and_anything_else_is_malformed():
    model = small()
    update = model.broadcast()[0].parameters
    huge = np.broadcast_to(np.float32(1), 50_000_000)
    bad = [None, 7, "reply", (0, 0, update), Reply(0, 0, huge), Reply(0, 0, update, 0, huge, huge), Reply(0, 0, None)]
    bad += [Reply(0, 0, update, 0, range(10**12), range(10**12)), Reply(0, 0, update, moments=np.ones((2, 10**6)))]
    bad += [Reply(0, 0, update, 0, np.ones((4, 9)), np.ones((4, 9))), Reply(0, 0.0, update), Reply(0, 0, update + 0j)]
    assert set(map(model.submit, bad)) == {"malformed"}
    assert model.submit(Reply(0, 0, th.as_tensor(update))) == "accepted"


@pytest.mark.parametrize(
    "aggregator", [["arc", "trimmed_mean"], "median", "geometric_median", lambda r: np.median(r, 0)]
)
def test_one_liar_of_three_does_not_win_while_a_third_site_is_offline(aggregator):
    model = small(n_agents=3, aggregator=aggregator, **SGD)
    for _ in range(3):
        (sent,) = model.broadcast()
        for agent, value in ((0, 1000), (1, 0.01)):
            model.submit(Reply(agent, sent.round, np.full(len(sent.parameters), value)))
        model.finish_round()
        np.testing.assert_allclose(weights(model) - sent.parameters, 0.01, rtol=1e-3)


@given(st.integers(0, 10**6), st.integers(3, 9), st.sampled_from([0.3, 0.6, 1.0]))
def test_a_minority_never_takes_the_aggregate_beyond_what_honest_agents_sent(seed, n, participation):
    generator = np.random.default_rng(seed)
    model = small(n_agents=n, participation=participation, seed=seed, aggregator="trimmed_mean", **SGD)
    absent = generator.choice(n, (n - 1) // 2, replace=False)
    for _ in range(6):
        (sent,) = model.broadcast()
        for agent in sent.agents:
            if agent not in absent or generator.random() < 0.3:
                value = 1e6 if agent < (n - 1) // 2 else generator.uniform(-1, 1)
                model.submit(Reply(agent, sent.round, np.full(len(sent.parameters), value)))
        model.finish_round()
        assert np.abs(model.last_report.groups[0].update).max() <= 1


def test_a_fifth_of_the_agents_in_each_round_withstand_a_minority_of_all():
    model = FedPG("MlpPolicy", "CartPole-v1", participation=0.2, attack="adaptive", n_rounds=80, seed=0).learn()
    assert evaluate(model, n_episodes=3) > 400


def test_a_minority_that_is_down_never_halts_training(tmp_path):
    (switch := tmp_path / "switch").touch()
    sites = [failing("raise", switch), *["CartPole-v1"] * 9]
    model = small(sites, participation=0.1, n_rounds=30).learn()
    assert (model.num_rounds, model.counts["missing"] > 0) == (30, True)

    silent = small(n_agents=15, n_groups=5).groups[0]
    sites = [failing("raise", switch) if agent in silent else "CartPole-v1" for agent in range(15)]
    model = small(sites, n_groups=5, n_rounds=None)
    before = [policy.parameters_to_vector() for policy in model.policies]
    model.learn(3000)
    moved = [not np.array_equal(a, b.parameters_to_vector()) for a, b in zip(before, model.policies, strict=True)]
    assert moved == [False, True, True, True, True]


def test_a_majority_that_is_down_stops_training_whoever_is_invited_and_it_goes_on_once_they_are_back(tmp_path):
    (switch := tmp_path / "switch").touch()
    model = small([failing("raise", switch)] * 6 + ["CartPole-v1"] * 4, participation=0.2, n_rounds=40)
    with pytest.raises(TooFewAgentsError, match="unplugged"):
        model.learn()
    switch.unlink()
    assert model.resume().num_rounds == 40


def test_one_groups_attackers_do_not_change_when_the_others_stop():
    options = {"n_agents": 9, "n_groups": 3, "n_rounds": None, "learning_rate": "lin_0.05"}
    clean = small(**options).learn(4000).learn(2000)
    attacked = small(attack="constant_action", placement=clean.groups[1], **options).learn(4000).learn(2000)
    assert attacked.num_rounds > clean.num_rounds
    pairs = zip(clean.policies, attacked.policies, strict=True)
    assert [np.array_equal(a.parameters_to_vector(), b.parameters_to_vector()) for a, b in pairs] == [True, False, True]


def test_a_site_that_is_always_screened_is_named_once(caplog):
    poisoned = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: np.nan)
    model = small(["CartPole-v1"] * 3 + [poisoned], n_rounds=3).learn()
    assert [(round_, fault.agent) for round_, fault in model.faults] == [(0, 3)]
    assert caplog.text.count("agent 3 sent an update that is NaN") == 1
    assert np.isfinite([model.last_report.tags()["rollout/ep_rew_mean"], *(e["r"] for e in model.ep_info_buffer)]).all()


def test_a_rule_that_raises_leaves_no_trace():
    def fragile(rows):
        if Path("broken").exists():
            raise OSError
        return rows.mean(axis=0)

    model = small(aggregator=fragile).learn()
    Path("broken").touch()
    with pytest.raises(OSError):
        model.learn()
    Path("broken").unlink()
    assert np.array_equal(weights(model.resume()), weights(small(aggregator=fragile, n_rounds=4).learn()))
