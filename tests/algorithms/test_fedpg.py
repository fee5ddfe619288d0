import copy
import gc
import random
import sys
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Guess, scalars, small, weights, with_scaling
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_frl import FedPG, TooFewAgentsError, evaluate
from sb3_frl.aggregators import AGGREGATORS
from sb3_frl.aggregators.base import Rule
from sb3_frl.algorithms import configs
from sb3_frl.attacks import ATTACKS
from sb3_frl.federation.messages import Reply
from sb3_frl.storage import yaml_files

RULES = [name for name, cls in AGGREGATORS.built_in.items() if issubclass(cls, Rule)]
SGD = {"net_arch": [8], "optimizer_class": th.optim.SGD}
BOTH = [
    ("CartPole-v1", "compiled"),
    ("InvertedPendulum-v5", "compiled"),
    ("CartPole-v1", "general"),
    ("InvertedPendulum-v5", "general"),
]


def test_the_headline_solves_cartpole():
    model = FedPG("MlpPolicy", "CartPole-v1", aggregator="median", attack="normalized", seed=0).learn()
    assert isinstance(model, BaseAlgorithm)
    assert (model.engine_name, model.num_rounds, len(model.byzantine)) == ("compiled", 100, 9)
    assert evaluate_policy(model, gym.make("CartPole-v1"), 3)[0] >= 475


def test_the_default_survives_an_attack_that_breaks_plain_averaging():
    options = {"attack": "adaptive", "n_byzantine": 12, "n_rounds": 40, "seed": 0}
    assert evaluate(FedPG("MlpPolicy", "CartPole-v1", **options).learn()) >= 475
    assert evaluate(FedPG("MlpPolicy", "CartPole-v1", aggregator="fedavg", **options).learn()) < 50


@pytest.mark.parametrize(("env", "engine"), BOTH)
def test_every_rule_attack_and_step_trains(env, engine):
    cases = [{"aggregator": rule, "attack": "normalized"} for rule in RULES]
    cases += [{"attack": attack, "n_groups": 2} for attack in ATTACKS.built_in]
    cases += [{"server_step": "svrpg", "server_step_kwargs": {"ratio": "episode"}}, {"batch_size": (2, 5)}]
    for options in cases:
        model = small(env, engine=engine, **options)
        before = weights(model)
        assert np.isfinite(weights(model.learn())).all(), options
        assert not np.array_equal(before, weights(model)), options


def test_a_round_is_equation_3_on_momentum_messages():
    options = {"aggregator": "median", "learning_rate": 0.5, "policy_kwargs": SGD, "n_rounds": 1}
    model, site, messages = small(momentum=0.6, **options), small(momentum=0.0, **options), 0
    for _ in range(3):
        (broadcast,) = model.broadcast()
        messages = 0.6 * messages + 0.4 * np.array([site.reply(broadcast, agent).update for agent in range(6)])
        np.testing.assert_allclose(
            weights(model.learn()), broadcast.parameters + 0.5 * np.median(messages, axis=0), atol=1e-6
        )


@pytest.mark.parametrize(
    ("rate", "round_", "beta"), [(None, 0, 0.8), (None, 20, 0.9), (None, 10**6, 0.994), (0.01, 20, 0.8)]
)
def test_the_default_momentum_rises_only_with_the_default_rate(rate, round_, beta):
    site, plain = small(aggregator="median", learning_rate=rate), small(momentum=0.0)
    broadcast = site.broadcast()[0]._replace(round=round_)
    np.testing.assert_allclose(
        site.reply(broadcast, 0).update, (1 - beta) * plain.reply(broadcast, 0).update, rtol=1e-5
    )


@pytest.mark.parametrize(("net_arch", "widths", "rate"), [(None, [32, 32], 0.02), ([8, 128], [8, 128], 0.005)])
def test_the_default_network_is_small_for_small_observations_and_the_rate_follows_the_width(net_arch, widths, rate):
    model = small(policy_kwargs={"net_arch": net_arch})
    assert (model.policy.net_arch, model.method.rate(40, 1.0)) == (widths, rate / 2)
    wide = small(lambda: Guess(observation_space=spaces.Box(-1, 1, (33,))), policy_kwargs=None)
    assert wide.policy.net_arch["pi"] == [64, 64]


@pytest.mark.parametrize(
    "options", [{"betas": (0.0, 0.999)}, {"betas": (0.9, 0.99), "eps": 0.1}, {"betas": (0.5, 0.9), "weight_decay": 0.1}]
)
def test_the_servers_steps_are_torchs_adam(options):
    model = small(learning_rate=0.02, policy_kwargs={"net_arch": [8], "optimizer_kwargs": options})
    (learner,), (broadcast,) = model.learners, model.broadcast()
    reference = th.tensor(learner.parameters(), requires_grad=True)
    optimizer = th.optim.Adam([reference], 0.02, **options)
    for direction in np.random.default_rng(0).normal(size=(20, len(reference))):
        reference.grad = th.tensor(-direction, dtype=th.float32)
        optimizer.step()
        assert learner.ascend(direction, broadcast)
    np.testing.assert_allclose(learner.parameters(), reference.detach(), atol=1e-6)
    th.testing.assert_close(model.policy.optimizer.state_dict()["state"], optimizer.state_dict()["state"])

    before, state = (
        np.full_like(learner.parameters(), 3.4e38),
        copy.deepcopy(model.policy.optimizer.state_dict()["state"]),
    )
    learner.flat.write(before)
    model.learning_rate = 1e38
    assert not learner.ascend(np.full(len(before), 10.0), broadcast)
    assert np.array_equal(learner.parameters(), before)
    th.testing.assert_close(model.policy.optimizer.state_dict()["state"], state, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["compiled", "general"])
@pytest.mark.parametrize("ratio", ["step", "episode"])
def test_the_servers_correction_matches_autograd(engine, ratio):
    model = small(
        engine=engine, server_step="scsg", estimator="whitened", policy_kwargs={"net_arch": [8], "uniform_init": True}
    )
    server, (broadcast,) = model.environment.server_agent(), with_scaling(model).broadcast()
    start = broadcast.parameters + np.random.default_rng(0).normal(0, 0.05, len(broadcast.parameters)).astype("f")
    correction = server.correction(broadcast, start, 1, ratio == "episode")

    episodes = server._episodes(broadcast, "server step 1")[0]
    if engine == "compiled":
        (observations, actions), (times, columns) = server.program.engine.steps(episodes), episodes.alive().nonzero()
        observations = observations / 2 - 0.01
    else:
        observations, actions, _, times, columns = episodes.tape

    def log_probs(parameters):
        model.policy.load_from_vector(parameters)
        return model.policy.get_distribution(th.as_tensor(observations)).log_prob(th.as_tensor(actions).flatten())

    current = log_probs(broadcast.parameters).detach()
    old = log_probs(start)
    gaps = (old - current).detach()
    ratios = gaps.exp() if ratio == "step" else th.stack([gaps[columns == column].sum().exp() for column in columns])
    parts = th.autograd.grad(
        (old * ratios * th.as_tensor(episodes.values[times, columns])).sum(), list(model.policy.parameters())
    )
    np.testing.assert_allclose(correction.start, th.cat([part.flatten() for part in parts]), atol=1e-5)
    assert correction.mean_ratio == pytest.approx(gaps.exp().mean().item(), abs=1e-5)
    assert correction.n_steps == len(times)


def reports(model, n_rounds):
    model.n_rounds = 1
    return [model.learn().last_report for _ in range(n_rounds)]


def test_scsg_takes_a_geometric_number_of_steps_and_counts_the_servers_env_steps():
    options = {"n_agents": 2, "batch_size": 16, "horizon": 3, "learning_rate": 0.0, "estimator": "gpomdp"}
    model = small(server_step="scsg", **options)
    counts = [report.groups[0].step.taken for report in reports(model, 400)]
    assert (min(counts), np.mean(counts)) == (1, pytest.approx((16 + 4) / 4, rel=0.12))
    assert model.num_timesteps == 3 * (400 * 2 * 16 + 4 * sum(counts))
    assert reports(small(server_step="svrpg", **options), 1)[0].groups[0].step.taken == 3


def test_scsg_stops_before_stepping_once_the_policy_has_drifted():
    def taken(max_drift):
        steps = {"n_steps": 20, "max_drift": max_drift}
        return (
            reports(small(server_step="svrpg", server_step_kwargs=steps, learning_rate=0.3), 1)[0].groups[0].step.taken
        )

    assert taken(0.005) < 5
    assert taken(None) == 20


def test_the_server_uses_its_own_env_and_warns_when_the_filter_keeps_nobody():
    options = {"aggregator": "fedpg_br", "aggregator_kwargs": {"sigma": 1e-9}, "estimator": "gpomdp"}
    model = small(server_env=gym.make("CartPole-v1", max_episode_steps=2), **options)
    with pytest.warns(UserWarning, match="used its own gradient"):
        step = reports(model, 1)[0].groups[0].step
    assert step.n_steps == step.taken * 4 * 2 > 0
    with pytest.raises(ValueError, match="pass server_env="):
        small(["CartPole-v1", lambda: gym.make("CartPole-v1")], **options)


def test_fans_batch_size_varies_over_its_whole_range():
    sizes = {
        np.count_nonzero(report.groups[0].lengths[0]) for report in reports(small(batch_size=(3, 6), horizon=2), 19)
    }
    assert sizes == {3, 4, 5, 6}


@pytest.mark.parametrize("engine", ["compiled", "general"])
def test_corrupting_one_group_leaves_the_others_bit_identical(engine):
    options = {
        "n_agents": 9,
        "n_groups": 3,
        "engine": engine,
        "aggregator": "flame",
        "server_step": "scsg",
        "n_rounds": None,
    }
    options |= {"learning_rate": "lin_0.05", "batch_size": (3, 5)}
    clean = small(**options).learn(10**5, lambda local, _: local["self"].num_rounds < 4)
    attacked = small(attack="constant_action", placement=clean.groups[1], **options)
    attacked.learn(10**5, lambda local, _: local["self"].num_rounds < 4)
    assert clean.num_timesteps != attacked.num_timesteps  # which the schedule must not pass on to the other groups
    same = [
        np.array_equal(a.parameters_to_vector(), b.parameters_to_vector())
        for a, b in zip(clean.policies, attacked.policies, strict=True)
    ]
    assert same == [True, False, True]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_training_goes_on_with_a_minority_of_unsound_rows(rule, value):
    model = small(aggregator=rule, attack=lambda view: np.full(view.own.shape, value), n_byzantine=2)
    before = weights(model)
    assert np.isfinite(weights(model.learn())).all()
    assert not np.array_equal(before, weights(model))
    assert model.counts["screened"] == 4


@pytest.mark.parametrize(("size", "rate"), [(1e100, 0.01), (1e17, 1e30)])
def test_a_step_that_would_overflow_is_skipped_and_counted(size, rate):
    model = small(
        aggregator="fedavg", attack=lambda view: np.full(view.own.shape, size), learning_rate=rate, policy_kwargs=SGD
    )
    before = weights(model)
    with pytest.warns(UserWarning, match="skipped a step"):
        model.learn()
    assert np.array_equal(before, weights(model))
    assert model.counts["skipped_steps"] == 2


def test_an_env_that_gives_every_agent_nan_is_named_as_the_cause():
    model = small(lambda: Guess(target=np.nan))
    before = weights(model)
    with pytest.warns(UserWarning, match="Check the env's observations and rewards"):
        model.learn()
    assert np.array_equal(before, weights(model))


def test_a_run_that_never_gets_a_signal_says_so():
    with pytest.warns(UserWarning, match="nothing is being learned"):
        small(horizon=2, n_rounds=20).learn()


def test_budgets_end_with_the_round_that_reaches_them():
    model = small(horizon=5, n_rounds=None)  # 120 steps a round
    assert (model.learn(250).num_rounds, model.num_timesteps) == (3, 360)
    assert model.learn(120).num_timesteps == 480
    assert (model.learn(1, reset_num_timesteps=True).num_timesteps, model.num_rounds) == (120, 5)
    assert small(horizon=5, n_rounds=2).learn(10_000).num_rounds == 2


def test_only_a_sample_of_agents_takes_part():
    invited = [report.groups[0].replied for report in reports(small(n_agents=10, participation=0.4), 12)]
    assert {len(agents) for agents in invited} == {4}
    assert set().union(*invited) == set(range(10))


def test_training_leaves_global_random_state_and_threads_alone():
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), th.get_rng_state().tolist(), th.get_num_threads()

    before = state()
    small(engine="general").learn()
    assert state() == before
    assert not np.array_equal(weights(small(seed=None)), weights(small(seed=None)))


def test_memory_does_not_grow_with_the_rounds():
    def held():
        model.learn()
        sys._clear_internal_caches()  # it keeps thousands of attribute names alive, a changing number of them
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    model = small(n_rounds=40, attack="normalized", learning_rate=0.0).learn()
    tracemalloc.start()
    *_, first, second = (held() for _ in range(4))  # at first, bounded buffers swap old entries for traced ones
    tracemalloc.stop()
    assert second - first < 4_000  # 100 bytes a round


def test_tensorboard_has_one_run_with_rising_steps_and_every_tag():
    model = small(
        n_agents=10, n_groups=2, aggregator="fedpg_br", attack="normalized", placement="spread", tensorboard_log="tb[1]"
    )
    model.learn().learn().save("model")
    FedPG.load("model").learn()
    assert [path.name for path in Path("tb[1]").iterdir()] == ["FedPG_1"]
    logged = scalars("tb[1]/FedPG_1")
    steps = [event.step for event in logged["rollout/ep_rew_mean"]]
    assert steps == sorted(set(steps))
    assert len(steps) == 6
    per_group = ["rollout/ep_len_mean", "update/aggregate_norm", "update/honest_norm", "update/angle_to_honest"]
    per_group += ["filter/kept", "filter/screened", "filter/recall", "server/steps", "attack/lambda", "attack/zeta"]
    assert {"time/fps", "train/learning_rate", *per_group, *(f"group_1/{tag}" for tag in per_group)} <= logged.keys()
    model.learn(reset_num_timesteps=True)
    assert Path("tb[1]/FedPG_2").is_dir()


def test_logs_tell_of_honest_agents_and_of_what_the_filter_caught():
    short = gym.make("CartPole-v1", max_episode_steps=2)
    options = {
        "aggregator": "multi_krum",
        "aggregator_kwargs": {"max_byzantine": 2},
        "horizon": 5,
        "estimator": "gpomdp",
    }
    small([short] + ["CartPole-v1"] * 6, attack="random_noise", placement=[0], tensorboard_log="tb", **options).learn()
    last = {tag: events[-1].value for tag, events in scalars("tb/FedPG_1").items()}
    assert [last[tag] for tag in ("rollout/ep_len_mean", "filter/kept", "filter/recall", "filter/precision")] == [
        5,
        5,
        1,
        0.5,
    ]


def test_late_missing_duplicate_and_malformed_replies_are_counted():
    model = small(aggregator="fedavg", learning_rate=1.0, policy_kwargs=SGD).learn()
    (broadcast,) = model.broadcast()
    ones = np.ones_like(broadcast.parameters)
    assert [model.submit(Reply(agent, 2, (ones * agent).tolist())) for agent in range(3)] == ["accepted"] * 3
    with pytest.raises(TooFewAgentsError, match="3 of 6"):
        model.finish_round()
    bad = [Reply(3, 1, ones), Reply(0, 2, ones), Reply(9, 2, ones), Reply(3, 7, ones), Reply(3, 2, ones[1:])]
    bad += [Reply(3, 2, "text"), Reply(3, 2, [[1], [2, 3]]), Reply([3], 2, ones), Reply(3, 2, ones, -5)]
    assert list(map(model.submit, bad)) == ["late", "duplicate", "unexpected", "unexpected"] + ["malformed"] * 5
    model.submit(Reply(3, 2, ones * 3))
    tags = model.finish_round()
    assert [tags[f"replies/{name}"] for name in ("accepted", "missing", "late", "duplicate", "malformed")] == [
        4,
        2,
        1,
        1,
        5,
    ]
    assert (model.counts["missing"], model.counts["malformed"]) == (2, 5)
    np.testing.assert_allclose(weights(model), broadcast.parameters + 1.5, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": "medain"}, "did you mean 'median'"),
        ({"attack": "normalised"}, "did you mean 'normalized'"),
        ({"estimator": "ppo"}, "choose from baseline, damped"),
        ({"n_agent": 3}, "did you mean 'n_agents'"),
        ({"policy": "MLPPolicy"}, "did you mean 'MlpPolicy'"),
        ({"engine": "compile"}, "did you mean 'compiled'"),
        ({"placement": "wrost"}, "did you mean 'worst'"),
        ({"attack": "trim", "attack_kwargs": {"start_rounds": 3}}, "did you mean 'start_round'"),
        ({"attack_kwargs": {"normalized": {"zeta": 1}}}, "did you mean 'zeta_hat'"),
        ({"policy_kwargs": {"net_arc": [4]}}, "did you mean 'net_arch'"),
        ({"policy_kwargs": {"features_extractor_kwargs": {"feature_dim": 4}}}, "did you mean 'features_dim'"),
        ({"policy_kwargs": {"net_arch": [0]}}, "positive whole widths"),
        ({"attack": "zero", "n_byzantine": 7}, "more than the 6 agents"),
        ({"n_groups": 7}, "more than the 6 agents"),
        ({"attack": "zero", "placement": [1, 6]}, "ids from 0 to 5"),
        ({"n_groups": 2, "aggregator_kwargs": {"max_byzantine": 2}}, "it counts per group"),
        ({"batch_size": 1}, "batch_size of 2 or more"),
        ({"gamma": 1.5}, "gamma=1.5"),
        ({"learning_rate": -1}, "learning_rate=-1"),
        ({"env": ["CartPole-v1", "Acrobot-v1"]}, "agent 1's env.*wrap their envs"),
        ({"env": ["CartPole-v1"] * 2, "n_agents": 3}, "sets n_agents"),
        ({"env": "LunarLander-v2"}, "LunarLander-v3"),
        ({"env": "InvertedPendulum-v2"}, "InvertedPendulum-v5"),
        ({"env": "CartPol-v1"}, "CartPole"),
        ({"env": 7}, "must be an id"),
        ({"env": lambda: Guess(observation_space=spaces.Dict(a=spaces.Discrete(2)))}, "MultiInputPolicy"),
        ({"env": "Blackjack-v1"}, "FlattenObservation"),
        ({"env": lambda: Guess(observation_space=spaces.Sequence(spaces.Discrete(2)))}, "gives a Box"),
        ({"env": lambda: Guess(spaces.Box(-np.inf, np.inf, (2,)))}, "finite bounds"),
        ({"env": lambda: Guess(spaces.MultiBinary([2, 2]))}, "flatten them"),
        ({"env": lambda: Guess(spaces.Text(3))}, "Actions must be"),
        ({"n_agents": 10**7}, "above the limit"),
        ({"policy_kwargs": {"net_arch": [10**6, 10**6]}}, "agents x parameters"),
        ({"batch_size": 10**6}, "episodes x horizon"),
    ],
)
def test_bad_arguments_fail_at_construction_and_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        spaces.Dict(a=spaces.Dict(b=spaces.Discrete(2))),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([3, 3], start=[1, 0]),
        spaces.MultiDiscrete([[3, 3], [2, 2]]),
        spaces.Box(0, 1, ()),
    ],
)
def test_observations_that_sb3_cannot_read_are_refused_with_a_fix_that_works(space):
    with pytest.raises(ValueError, match="FlattenObservation"):
        small(env=lambda: Guess(observation_space=space))
    model = small(env=lambda: gym.wrappers.FlattenObservation(Guess(observation_space=space)))
    before = weights(model)
    assert not np.array_equal(weights(model.learn()), before)


def test_multi_input_policy_needs_dict_observations():
    with pytest.raises(ValueError, match='use "MlpPolicy"'):
        FedPG("MultiInputPolicy", "CartPole-v1")


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("Box2D", "envpool", "ray"):
        monkeypatch.setitem(sys.modules, name, None)
    for extra, options in {
        "box2d": {"env": "LunarLander-v3"},
        "envpool": {"engine": "envpool"},
        "ray": {"cluster": "auto"},
    }.items():
        with pytest.raises(ImportError, match=rf"\[{extra}\]"):
            small(**options)


def test_a_configs_constants_apply_whenever_their_rule_or_attack_is_chosen():
    model = FedPG.from_config(
        "fang2025", "CartPole-v1", aggregator="FedPG-BR", attack="normalized", attack_kwargs={"perturbation": "uv"}
    )
    server = model.server
    assert (server.groups[0].pipeline.rule.sigma, type(server.step).__name__, server.step.batch_size) == (
        0.06,
        "Scsg",
        4,
    )
    assert (server.adversary.attack.search, server.adversary.attack.perturbation) == ("paper", "uv")
    other = FedPG.from_config("fan2021", "CartPole-v1", aggregator="trimmed_mean", attack="trim").server
    assert (other.groups[0].pipeline.max_byzantine(10), type(other.step).__name__) == (3, "Plain")


@pytest.mark.parametrize("name", ["fang2025", "fan2021", "fedpg"])
def test_every_entry_of_a_shipped_config_trains(name):
    for env_id in yaml_files.read(configs.locate(name)):
        model = FedPG.from_config(
            name, env_id.replace("default", "MountainCar-v0"), n_agents=2, n_rounds=1, horizon=3, n_workers=1
        )
        assert model.learn().num_timesteps > 0
