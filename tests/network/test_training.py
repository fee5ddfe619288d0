"""Training over the network is the training of one process. Sites run on threads here."""

import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import Guess, failing, federated, scored, small, wait_until, weights
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.utils import LinearSchedule

from sb3_frl import FedPG, evaluate
from sb3_frl.network import SpacesOnly, deadlines, invite, protocol, revoke, serve
from sb3_frl.network.journal import Journal
from sb3_frl.network.status import Curve

CASES = {
    "compiled": lambda: small(n_agents=3, n_rounds=4, learning_rate=lambda left: 0.01 * left**2),
    "guarded": lambda: small("Pendulum-v1", n_agents=2, batch_size=16, horizon=20, n_rounds=25),
    "general": lambda: small(n_agents=3, engine="general", momentum=0.0, normalize_observations=True, n_rounds=3),
    "groups": lambda: small(n_groups=2, participation=0.7, batch_size=(3, 5), n_rounds=5, attack="sign_flip"),
    "server's own env": lambda: small(n_agents=3, server_step="scsg", aggregator=lambda rows: rows.mean(axis=0)),
    "PPO": lambda: federated(PPO, momentum=0.5, learning_rate=LinearSchedule(0.01, 0, 1), normalize_observations=True),
    "SAC": lambda: federated(SAC, n_agents=2, local_steps=16),
}


def state(model):
    return [tensor.numpy().tobytes() for tensor in model.policy.state_dict().values()]


def after_each_round(function):
    return ConvertCallback(lambda names, _: function(names["self"]) or True)


@pytest.mark.parametrize("case", CASES)
def test_the_same_bits_as_in_one_process(case, site):
    alone, model = CASES[case]().learn(), CASES[case]()
    with serve(model, "server", port=0) as service:
        sites = [site(path, model.env_recipe.env_id) for path in service.invitations]
        model.learn()
    assert state(model) == state(alone)
    assert [each["replies"] for each in model.health()] == [each["replies"] for each in alone.health()]
    assert np.allclose(*([each["mean_return"] for each in m.health()] for m in (model, alone)), equal_nan=True) or (
        case in ("PPO", "SAC")
    )
    assert all(state(each.result(60)) == state(model) for each in sites)
    assert state(type(model).load("site-0001/model.zip")) == state(model)


def test_a_server_with_no_env_logs_and_calls_back_and_a_site_gets_nothing_of_the_others(site):
    env, rounds = gym.make("CartPole-v1"), []
    model = small(SpacesOnly(env.observation_space, env.action_space), n_agents=2, seed=987654321, tensorboard_log="tb")
    with serve(model, "server", port=0) as service:
        sites = [site(path) for path in service.invitations]
        model.learn(callback=after_each_round(lambda model: rounds.append(model.num_rounds))).learn()
        with pytest.raises(ValueError, match="real sites"):
            model.personalize()
        assert b"987654321" not in service.transport.hub.terms
    assert rounds == [1, 2] and model.num_timesteps > 0 and len(model.ep_info_buffer) > 0
    assert list(Path("tb").glob("*/events*"))
    own = sites[0].result(60)
    assert evaluate(own) == evaluate(model, "CartPole-v1") and own.num_rounds == 4
    assert np.isfinite(own.personalize(1, n_episodes=1)[0].personalization.tuned_return)
    assert b"987654321" not in zipfile.ZipFile("site-0000/model.zip").read("data")
    assert not own.server.groups[0].records.rows.size
    with pytest.raises(ValueError, match="no env"):
        model.learn()


def test_a_changed_rate_and_a_schedule_in_code_reach_the_sites(site):
    def train(model):
        model.learn()
        model.learning_rate = lambda left: 0.02 * left
        return model.learn()

    alone, model = train(federated(n_agents=2)), federated(n_agents=2)
    with serve(model, "server", port=0) as service:
        sites = [site(path) for path in service.invitations]
        train(model)
    assert np.allclose(weights(model), weights(alone), atol=1e-6) and all(each.result(60) for each in sites)


def test_sites_follow_a_server_that_lost_its_last_rounds(site):
    """The worst case: a kill just after the sites have done the fifth round, with two in the file."""

    def lose_rounds(model):
        if model.num_rounds == 2:
            model.save("before.zip")
        if model.num_rounds == 5:
            raise KeyboardInterrupt

    model = small(n_agents=3, n_rounds=8)
    with pytest.raises(KeyboardInterrupt), serve(model, "server", port=0) as service:
        sites = [site(path, patience=30) for path in service.invitations]
        model.learn(callback=after_each_round(lose_rounds))
    shutil.copy("before.zip", "server/model.zip")
    with pytest.raises(ValueError, match="another round"), serve(model, "server"):
        pass
    model = FedPG.load("server/model.zip")
    assert model.num_rounds == 2
    with serve(model, "server"):
        model.resume()
    assert state(model) == state(small(n_agents=3, n_rounds=8).learn()) == state(sites[0].result(60))


def test_a_message_that_was_not_used_leaves_no_trace_in_the_momentum(tmp_path):
    for number, last_used in [(0, -1), (1, 0), (2, 0), (3, 0), (4, 0), (5, 0)]:
        journal = Journal(tmp_path / "journal", 2)
        before = journal.rewind(last_used)
        assert before is None if number == 0 else before.tolist() == [0, 0]
        journal.add(number, np.full(2, number, "f4"))


def test_the_server_gets_the_mean_and_deviation_of_a_sites_returns(site):
    alone, model = small(n_agents=1, batch_size=8).learn(), small(n_agents=1, batch_size=8)
    with serve(model, "server", port=0) as service:
        site(service.invitations[0], "CartPole-v1")
        model.learn()
    true, told = (each.last_report.episodes()[0] for each in (alone, model))
    assert (told.mean(), told.std()) == pytest.approx((true.mean(), true.std()), rel=1e-5)
    assert sorted(told) != sorted(true)


def test_no_single_episodes_return_is_sent(site):
    reports, model = [], small(Guess, n_agents=1, batch_size=1, estimator="reinforce", n_rounds=6)
    with serve(model, "server", port=0) as service:
        site(service.invitations[0], Guess)
        model.learn(callback=after_each_round(lambda model: reports.append(model.last_report.episodes()[0])))
    returns, alone = [], small(Guess, n_agents=1, batch_size=1, estimator="reinforce", n_rounds=6)
    alone.learn(callback=after_each_round(lambda model: returns.extend(model.last_report.episodes()[0])))
    means = [[pytest.approx(np.mean(part))] for part in (returns[:3], returns[3:])]
    assert [each.tolist() for each in reports] == [[], [], means[0], [], [], means[1]]


def test_a_failing_site_is_named_and_comes_back(site, tmp_path):
    (switch := tmp_path / "switch").touch()
    model = small(n_agents=3, n_rounds=3, deadline=60)
    with serve(model, "server", port=0) as service:
        envs = ["CartPole-v1", "CartPole-v1", failing("raise", switch)]
        sites = list(map(site, service.invitations, envs, strict=True))
        model.learn()
        switch.unlink()
        assert [each["missed"] for each in model.health()] == [0, 0, 3]
        assert [fault[:2] for _, fault in model.faults] == [(2, "raised OSError")]  # its text stays at the site
        wait_until(lambda: model.learn().health()[2]["replies"])
    assert state(sites[2].result(60)) == state(model)


def test_a_silent_site_is_waited_for_once(site, by_hand, monkeypatch):
    monkeypatch.setattr(deadlines, "RESERVE_SECONDS", 0.5)
    model = small(n_agents=5, n_rounds=30)
    with serve(model, "server", port=0, linger=0) as service:
        for path in service.invitations[:3]:
            site(path, patience=0)
        silent = by_hand(service.invitations[3])
        silent.say(protocol.Hello)
        model.learn()
        assert service.status().sites[3].faults == 1  # one for each round that waited in vain
    assert [each["replies"] for each in model.health()][3:] == [0, 0] and model.num_rounds == 30
    assert sorted(fault.agent for _, fault in model.faults if fault.agent > 2) == [3, 4]


def test_waiting_uses_up_a_sites_reserve(monkeypatch):
    monkeypatch.setattr(deadlines, "RESERVE_SECONDS", 0.5)
    rule = deadlines.Deadlines()
    rule.durations = {0: 1.0, 1: 2.0, 2: 1e9}
    assert rule.allowance({2}) == pytest.approx(3 * 2.0 + 0.1 + 0.5)
    rule.settle({0: 0.0, 2: 6.6}, round_seconds=4.0)
    assert (rule.allowance({2}), rule.allowance({0, 2})) == pytest.approx((6.1 + 0.2, 6.6))


def test_sites_are_revoked_replaced_and_added_during_a_run(site, by_hand):
    model = small(n_agents=3, n_rounds=3)
    with serve(model, "server", port=0) as service:
        sites = [site(path) for path in service.invitations]
        model.learn()
        revoke("server", 1)
        model.learn()
        with pytest.raises(ValueError, match="revoked"):
            sites[1].result(60)
        assert [each["replies"] for each in model.health()] == [6, 3, 6]
        replacement, addition = invite("server"), invite("server")
        assert [replacement, addition] == [service.invitations[1], service.invitations[3]]
        assert model.learn().n_agents == 3
        sites = [site(replacement), site(addition)]
        wait_until(lambda: model.learn().n_agents == 4 and model.last_report.groups[0].replied.size == 4)
        health = model.health()
        assert health[1]["replies"] + health[1]["missed"] <= model.num_rounds - 9
        assert health[0]["replies"] == model.num_rounds
    assert all(state(each.result(60)) == state(model) for each in sites)
    assert FedPG.load("server/model.zip").learn().n_agents == model.learn().n_agents == 4


def test_an_ensemble_takes_no_further_agent():
    with serve(small(n_groups=2), "server", port=0, linger=0), pytest.raises(ValueError, match="ensemble"):
        invite("server")


def test_a_site_that_was_away_at_the_end_gets_the_model_later(site):
    model = small(n_agents=3, deadline=0.01)
    with serve(model, "server", port=0, linger=0) as service:
        for path in service.invitations[:2]:
            site(path, patience=0)
        model.learn()
    for agent in (0, 1):
        revoke("server", agent)
    late = site(service.invitations[2], patience=30)
    with serve(model, "server"):
        model.resume()
    assert state(late.result(60)) == state(model) and model.num_rounds == 2
    assert state(site(service.invitations[2], patience=0).result(60)) == state(model)  # with the server gone


def test_a_long_curve_stays_short_and_ends_at_the_last_round(tmp_path):
    curve = Curve(tmp_path / "curve", 0)
    for number in range(5003):
        curve.add(number, 2.0 * number)
    curve.save()
    assert 500 <= len(curve.points) <= 1000 and curve.points[-1] == (5002, 10004.0)
    assert Curve(tmp_path / "curve", 100).points == [(number, 2.0 * number) for number in range(0, 100, 8)]


def test_success_and_named_keys_arrive_as_means(site):
    alone, model = (small([scored(), scored()]) for _ in range(2))
    with serve(model, "server", port=0) as service:
        sites = [site(path, scored()) for path in service.invitations]
        model.learn()
    assert all(each.result(60) for each in sites)
    expected = alone.learn().last_report.groups[0].medians
    assert model.last_report.groups[0].medians == pytest.approx(expected) and len(expected) == 2
