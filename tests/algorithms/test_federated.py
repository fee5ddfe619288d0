import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import CASES, OFF_POLICY, Guess, federated, site_learners, small, weights
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_frl import EnsembleVotingPolicy, Federated, evaluate, rng
from sb3_frl.attacks import ATTACKS
from sb3_frl.policies.isolation import seeded
from sb3_frl.wrappers import Physics


@pytest.mark.parametrize("algorithm", CASES)
def test_a_round_of_fedavg_is_the_mean_of_the_sites_parameters(algorithm):
    model = federated(algorithm, aggregator="fedavg").learn()
    states = [learner.policy.state_dict() for learner in site_learners(model)]
    ours = model.policy.state_dict()
    for name, value in ours.items():
        if name.endswith(("scaling", "n_rounds")):  # the server sets them
            continue
        expected = (
            ours[name.replace("_target", "")] if "_target" in name else th.stack([s[name] for s in states]).mean(0)
        )
        th.testing.assert_close(value, expected)
    assert any(not th.equal(states[0][name], states[1][name]) for name in ours)
    assert model.num_timesteps == 2 * 3 * 32


@pytest.mark.parametrize("algorithm", CASES)
def test_workers_change_no_bit_and_a_saved_model_goes_on(algorithm):
    model = federated(algorithm, n_workers=2, attack="sign_flip").learn()
    assert np.array_equal(weights(model), weights(federated(algorithm, attack="sign_flip").learn()))
    model.save("model")
    loaded = Federated.load("model", n_workers=1)
    assert np.array_equal(loaded.broadcast()[0].parameters, model.broadcast()[0].parameters)
    assert not np.array_equal(weights(loaded.learn()), weights(model))


def test_one_site_with_fedavg_is_plain_ppo_given_the_same_random_draws():
    model = federated(n_agents=1, aggregator="fedavg", n_rounds=4, normalize_observations=False)
    first = copy.deepcopy(model.policy.state_dict())
    for round_ in range(4):
        with seeded(seed := rng.seed(0, "site", 0, round_)):
            if round_ == 0:
                plain = PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [8]}, device="cpu", **CASES[PPO][1])
                plain.policy.load_state_dict(first)
                plain.env.seed(seed)
            plain.learn(32, reset_num_timesteps=False)
    th.testing.assert_close(model.learn().policy.state_dict(), plain.policy.state_dict())
    assert not th.allclose(first["action_net.weight"], plain.policy.action_net.weight, atol=1e-4)


@pytest.mark.parametrize(("algorithm", "steps"), [(PPO, 4 * 32), (SAC, 4 * 8)])
def test_a_site_steps_several_envs_that_differ_and_all_are_counted(algorithm, steps):
    model = federated(algorithm, envs_per_site=4, attack="reward_flip", n_rounds=1).learn()
    assert model.num_timesteps == 3 * steps
    for agent, learner in enumerate(site_learners(model)):
        assert len(np.unique(learner._last_obs, axis=0)) == 4
        buffer = learner.rollout_buffer if algorithm is PPO else learner.replay_buffer
        assert ((buffer.rewards[0] > 0) == (algorithm is PPO)).tolist() == [agent not in model.byzantine] * 4
    model.save("model")
    assert Federated.load("model", n_workers=1).learn().num_timesteps == 2 * 3 * steps


def test_several_envs_for_a_site_need_an_env_that_can_be_copied():
    envs = [gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")) for _ in range(3)]
    with pytest.raises(ValueError, match=r"envs_per_site.*pass factories"):
        federated(env=envs, envs_per_site=2)


def test_the_entropy_coefficient_is_shared_and_targets_optimisers_and_buffers_stay_on_the_site():
    model = federated(SAC, aggregator="fedavg").learn()
    learners, policy = site_learners(model), model.policy
    sent = model.broadcast()[0].parameters
    assert len(sent) == sum(p.numel() for p in [*policy.actor.parameters(), *policy.critic.parameters()]) + 1
    assert sent[-1] == pytest.approx(np.mean([learner.log_ent_coef.item() for learner in learners]))
    assert sent[-1] != 0
    assert [learner.replay_buffer.size() for learner in learners] == [64] * 3
    assert all(next(iter(learner.actor.optimizer.state.values()))["step"] == 7 for learner in learners)
    assert not policy.actor.optimizer.state


class Normed(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.norm = th.nn.BatchNorm1d(4)

    def forward(self, observations):
        return self.norm(observations)


def test_batch_norm_statistics_are_shared_and_no_attack_makes_a_variance_negative():
    options = {"aggregator": "fedavg", "policy_kwargs": {"features_extractor_class": Normed}, "n_rounds": 1}
    model = federated(**options).learn()
    means = th.stack([learner.policy.features_extractor.norm.running_mean for learner in site_learners(model)])
    th.testing.assert_close(model.policy.features_extractor.norm.running_mean, means.mean(0))
    model = federated(attack=lambda view: np.full(view.own.shape, -9.0), **options).learn()
    assert model.policy.features_extractor.norm.running_var.min() == 0


def test_monitors_are_told():
    model = federated(env=VecNormalize(make_vec_env("CartPole-v1", 3, monitor_dir="log"))).learn()
    assert 0 < load_results("log").l.sum() <= model.num_timesteps


def test_schedules_run_once_over_the_whole_training():
    seen = []
    model = federated(
        n_agents=1, n_rounds=None, local_steps=64, learning_rate=lambda progress: seen.append(progress) or 1e-3
    )
    model.learn(256)
    assert list(dict.fromkeys(seen)) == [1 - k / 8 for k in range(9)]
    model = federated(
        DQN, algorithm_kwargs=OFF_POLICY | {"exploration_fraction": 1.0, "exploration_final_eps": 0.0}, n_rounds=4
    )
    model.learn(callback=lambda local, _: local["self"].num_rounds < 3)
    assert [learner.exploration_rate for learner in site_learners(model)] == pytest.approx([0.25] * 3)


def test_every_attack_and_the_rules_with_state_or_a_server_env_run():
    options = {"aggregator": "fedavg", "n_agents": 5, "n_rounds": 1}  # some attacks hide in the honest agents' spread
    clean = weights(federated(**options).learn())
    for attack in set(ATTACKS.built_in) - {"reward_shuffle"}:  # CartPole's rewards are all alike
        assert not np.array_equal(clean, weights(federated(attack=attack, n_byzantine=2, **options).learn())), attack
    assert federated(aggregator="fltrust").learn().num_timesteps == 2 * 4 * 32
    assert np.isfinite(weights(federated(aggregator="centered_clipping", momentum=0.5).learn())).all()


def test_groups_are_independent_and_certify():
    clean = federated(n_groups=3).learn()
    attacked = federated(n_groups=3, attack="reward_flip", placement=clean.groups[0]).learn()
    assert isinstance(clean.policy, EnsembleVotingPolicy)
    same = [
        np.array_equal(a.parameters_to_vector(), b.parameters_to_vector())
        for a, b in zip(clean.policies, attacked.policies, strict=True)
    ]
    assert same == [False, True, True]


def test_sites_are_evaluated_each_in_its_own_env():
    sites = [lambda limit=limit: gym.make("CartPole-v1", max_episode_steps=limit) for limit in (2, 3, 4)]
    assert federated(env=sites).learn().evaluate_sites(2).tolist() == [2, 3, 4]


def test_playing_in_the_given_env_does_not_restart_the_sites():
    env = gym.make("CartPole-v1")
    env.reset()
    model = federated(DQN, env).learn()
    evaluate_policy(model, env, 1)
    assert [learner.replay_buffer.size() for learner in site_learners(model.learn())] == [128] * 3


def test_a_reply_has_one_size_however_long_the_episodes_are():
    sites = [lambda limit=limit: gym.make("CartPole-v1", max_episode_steps=limit) for limit in (1, 500)]
    model = federated(env=sites)
    replies = [model.reply(model.broadcast()[0], agent) for agent in range(2)]
    assert np.count_nonzero(replies[0].lengths) == 32
    assert len(pickle.dumps(replies[0])) == len(pickle.dumps(replies[1]))


def test_ppo_learns_on_different_poles_despite_an_attacker():
    sites = [lambda length=length: Physics(gym.make("CartPole-v1"), length=length) for length in (0.4, 0.5, 0.6)]
    arguments = {"n_steps": 32, "batch_size": 256, "n_epochs": 8, "gae_lambda": 1.0}
    options = {"envs_per_site": 16, "learning_rate": 3e-3, "policy_kwargs": {"net_arch": [32]}, "n_rounds": 10}
    model = federated(env=sites, attack="sign_flip", algorithm_kwargs=arguments, **options)
    assert evaluate(model.learn(), "CartPole-v1") > 100


class Succeeding(gym.Wrapper):
    def __init__(self, env, won):
        super().__init__(env)
        self.won = won

    def step(self, action):
        return *self.env.step(action)[:4], {"is_success": self.won}


def test_losses_and_successes_are_logged_as_medians_over_the_sites():
    sites = [lambda won=won: Succeeding(Guess(), won) for won in (True, True, False)]
    model = federated(env=sites).learn()
    tags = model.last_report.tags()
    losses = [learner.logger.name_to_value["train/value_loss"] for learner in site_learners(model)]
    assert len(set(losses)) == 3
    assert (tags["train/value_loss"], tags["rollout/success_rate"]) == (np.median(losses), 1)


def test_get_parameters_and_set_parameters_carry_the_entropy_coefficient():
    model = federated(SAC, n_groups=3).learn()
    coefficients = [sent.parameters[-1] for sent in model.broadcast()]
    assert [value.item() for value in model.get_parameters()["log_ent_coef"].values()] == coefficients
    assert len({0, *coefficients}) == 4
    model.save("model")
    for given in (model.get_parameters(), "model.zip"):
        other = federated(SAC, n_groups=3, seed=1)
        other.set_parameters(given)
        assert [sent.parameters[-1] for sent in other.broadcast()] == coefficients


def test_a_setting_of_fedpg_cannot_be_assigned():
    with pytest.raises(AttributeError, match=r"horizon.*TimeLimit"):
        federated().horizon = 5


@pytest.mark.parametrize("make", [federated, small])
def test_replying_twice_to_one_round_leaves_no_trace(make):
    once, twice = (make(momentum=0.5, aggregator="fedavg") for _ in range(2))
    for _ in range(2):
        (sent,) = once.broadcast()
        first = twice.reply(sent, 0)
        if (
            make is small
        ):  # its agents keep nothing but momentum, so another broadcast in between leaves no trace either
            assert not np.array_equal(
                twice.reply(sent._replace(parameters=sent.parameters + 1), 0).update, first.update
            )
        for agent in sent.agents:
            once.submit(reply := once.reply(sent, agent))
            assert np.array_equal(twice.reply(sent, agent).update, reply.update)
        once.finish_round()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "PP0"}, "did you mean 'PPO'"),
        ({"algorithm_kwargs": {"n_step": 4}}, "did you mean 'n_steps'"),
        ({"algorithm_kwargs": {"seed": 1}}, "Take seed out"),
        ({"algorithm": "SAC"}, "SAC cannot run this"),
        ({"algorithm": "ars"}, "cannot run at a site"),
        ({"algorithm": "DQN", "algorithm_kwargs": {"noise_std": 1}}, "Unknown DQN argument 'noise_std'"),
        ({"estimator": "gpomdp"}, "Unknown argument 'estimator'"),
    ],
)
def test_bad_arguments_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        Federated("MlpPolicy", "CartPole-v1", **options)
