import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import Guess, federated, weights

from sb3_frl import FedPG, evaluate
from sb3_frl.storage import yaml_files
from sb3_frl.wrappers import Physics

CLEAN = """\
CartPole-v1:
  n_timesteps: 1000
  n_agents: 5
  batch_size: 4
  learning_rate: 0.001
  aggregator: trimmed_mean
  attack: null
  policy_kwargs: {net_arch: [8], activation_fn: nn.ReLU}
"""


def load(text, encoding="utf-8"):
    Path("config.yml").write_bytes(text.encode(encoding))
    return FedPG.from_config("config.yml", "CartPole-v1", seed=0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.001", "1e-3"),
        ("0.001", "'1E-3'"),
        ("1000", "1e3"),
        ("1000", "!!float 1e3"),
        ("1000", "1_000"),
        ("5", "5e0"),
        ("1000", "01000"),
        ("[8]", "[08]"),
        (" ", "\xa0"),
        ("null", "none"),
        ("null", "None"),
        ("null", ""),
        ("trimmed_mean", "Trimmed-Mean"),
        ("trimmed_mean", "[Trimmed Mean]"),
        ("\n", "  # é\r\n"),
        ("{net_arch: [8], activation_fn: nn.ReLU}", '"dict(net_arch=[8],\n     activation_fn=torch.nn.ReLU)"'),
        ("CartPole-v1:\n", "base: &base\n  gamma: 0.99\n  n_agents: 9\nCartPole-v1:\n  <<: *base\n"),
        ("[8],", "['8'], output_tanh: 'false',"),
        ("CartPole-v1", "default"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it_gives_the_same_result(old, new, encoding):
    assert np.array_equal(weights(load(CLEAN.replace(old, new), encoding).learn()), weights(load(CLEAN).learn()))


def test_a_linear_schedule_and_the_zoos_env_keys_are_read():
    assert load(CLEAN.replace("0.001", "lin_0.001")).lr_schedule(0.25) == pytest.approx(0.00025)
    wrapped = load(
        CLEAN + "  env_kwargs: {max_episode_steps: 4}\n  env_wrapper:\n    - sb3_frl.wrappers.FlipReward\n"
    ).learn()
    assert (wrapped.engine_name, wrapped.ep_info_buffer[0]["r"], evaluate(wrapped)) == ("compiled", -4, 4)
    stacked = load(CLEAN + "  normalize: true\n  frame_stack: 2\n  n_envs: 4\n").learn()
    stacked.save("model")
    assert evaluate(FedPG.load("model")) == evaluate(stacked)


def test_numbers_are_decimal_and_keys_stay_as_they_are_written():
    parsed = yaml_files.parse("{1.1: 010, 1.10: 08, 007: 1e-3, on: 1:30, 1: -0_10, 1.0: 0x10, true: 1.e1, 2: '1'}", "")
    assert parsed == {1.1: 10, "1.10": 8, "007": 0.001, "on": "1:30", 1: -10, "1.0": 16, "true": 10.0, 2: "1"}


def test_an_algorithms_numbers_are_checked_and_a_whole_one_may_have_an_exponent():
    assert federated(algorithm_kwargs={"n_steps": "1.6e1", "batch_size": 16.0}).learn().num_timesteps == 2 * 3 * 32
    for value in (True, 0.5, "many", [1]):
        with pytest.raises(ValueError, match=r"Bad algorithm_kwargs value n_epochs=.*number"):
            federated(algorithm_kwargs={"n_epochs": value})


def test_a_space_class_of_the_envs_own_is_named():
    class Mission(gym.Space):
        pass

    space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=Mission())
    with pytest.raises(ValueError, match=r"'mission', a Mission.*FilterObservation\(env, \['image'\]\)"):
        FedPG("MultiInputPolicy", lambda: Guess(observation_space=space))


def test_text_in_env_kwargs_reaches_the_env_as_it_is(monkeypatch):
    received = []
    spec = gym.envs.registration.EnvSpec("Named-v0", lambda **given: received.append(given) or Guess())
    monkeypatch.setitem(gym.registry, spec.id, spec)
    Path("config.yml").write_text("default:\n  env_kwargs: {site: '007', reward_fn: sparse, gap: 1e-3, seats: {1: a}}")
    FedPG.from_config("config.yml", spec.id, env_kwargs={"version": "1.10"})
    assert received[-1] == {"site": "007", "reward_fn": "sparse", "gap": 0.001, "seats": {1: "a"}, "version": "1.10"}


@pytest.mark.parametrize(
    ("in_file", "typed", "rounds"),
    [
        ("n_rounds: 5", {"n_timesteps": 100}, 2),
        ("n_rounds: 1", {"n_timesteps": 100}, 2),
        ("n_timesteps: 1", {"n_rounds": 3}, 3),
        ("n_rounds: 3, n_timesteps: 1", {}, 3),
        ("n_rounds: 3, n_timesteps: 1", {"n_rounds": None}, 1),
        ("n_rounds: 9", {"n_rounds": 3, "n_timesteps": 100}, 2),
        ("n_rounds: 9", {"n_rounds": 3, "n_timesteps": 1000}, 3),
    ],
)
def test_a_budget_that_is_given_replaces_the_configs_of_either_kind(in_file, typed, rounds):
    Path("config.yml").write_text(f"default: {{n_agents: 5, batch_size: 4, horizon: 3, {in_file}}}")  # 60 steps a round
    assert FedPG.from_config("config.yml", "CartPole-v1", **typed).learn().num_rounds == rounds


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("batch_size", "batchsize"), "did you mean 'batch_size'"),
        (CLEAN.replace("CartPole-v1", "Cartpole-v1"), "did you mean 'Cartpole-v1'"),
        (CLEAN + "  n_agents: 6\n", "line 9: 'n_agents' is already set on line 3"),
        (CLEAN.replace("  n_agents", "\tn_agents"), "line 3.*spaces, not tabs"),
        (CLEAN.replace("0.001", "0,001"), "learning_rate='0,001'"),
        (CLEAN + "  attack_kwargs: \"dict(a=open('sprung', 'w'))\"\n", "code is never run"),
        (CLEAN + "  gamma: !!python/object/apply:open [sprung, w]\n", "could not determine a constructor"),
        (CLEAN + "  env_wrapper: os.system\n", "Unknown env_wrapper"),
        (CLEAN + "  algorithm: PPO\n", "Federated.from_config"),
        (CLEAN.replace("\n  ", "\n"), "followed by indented lines"),
        (CLEAN.replace("CartPole-v1", "Cartpole-v1") + "default:\n", "did you mean 'Cartpole-v1'"),
        (CLEAN.replace("n_agents: 5", "n_agents: true"), "n_agents=True.*not true or false"),
        (CLEAN.replace("1000", "yes"), "n_timesteps=True"),
        (CLEAN.replace("batch_size: 4", "batch_size: [true, 4]"), "not true or false"),
        (CLEAN.replace("n_agents: 5", "n_agents: 1:30"), "n_agents='1:30'"),
        (CLEAN.replace("[8]", "64"), r"net_arch=64.*such as \[64, 64\]"),
        (CLEAN + "  env_wrapper: {RewardNoise: 0.1}\n", "RewardNoise: {variance: 0.1}"),
        (CLEAN + "  env_wrapper: {RewardNoise: {variance: true}}\n", "not true or false"),
        (CLEAN + "  env_wrapper: {RewardNoise: {variance: [1]}}\n", "RewardNoise variance=.*must be a number"),
        (CLEAN + "  env_wrapper: {Physics: {length: [0.3, 0.5]}}\n", "length=.*one finite number"),
        (CLEAN + "  env_wrapper: TimeLimit\n", "Bad env_wrapper TimeLimit.*max_episode_steps"),
        (CLEAN + "  env_wrapper: ClipAction\n", "Bad env_wrapper ClipAction"),
        (CLEAN + "  env_wrapper: {FrameStackObservation: {stack_size: 1e9}}\n", "stacked frames"),
        (CLEAN + "  frame_stack: 1e9\n", "stacked frames"),
        (CLEAN + "  normalize: true\n  n_envs: 1e9\n", "lower n_envs"),
        (CLEAN + "  server_env: sprung_module:Env-v0\n", "--import sprung_module"),
        (CLEAN + "  device: gpu\n", "device='gpu'.*cuda"),
        (CLEAN.replace("0.001", "true"), "learning_rate=True"),
        (CLEAN.replace("[8]", "[true]"), "positive whole widths"),
        (CLEAN.replace("nn.ReLU", "3"), "activation_fn=3: it must be a class"),
        (CLEAN.replace("[8]", "[8], log_std_init: no"), "log_std_init=False"),
        (CLEAN.replace("[8]", "[8], optimizer_kwargs: {epsilon: 1}"), "did you mean 'eps'"),
        (CLEAN + "  aggregator_kwargs: {max_byzantine: true}\n", "max_byzantine=True"),
        (CLEAN + "  normalize: {clip_obs: wide}\n", "clip_obs='wide'"),
        (CLEAN + "  cluster: auto\n", "cannot name a cluster"),
        ("", "key: value"),
        ("a: " + "[" * 5000, "nesting"),
        ("a: &a [*a]", "nesting"),
        (BOMB, "aliases expanded"),
        ("#" * 2_000_000, "size in bytes"),
    ],
    ids=itertools.count(),
)
def test_bad_yaml_gets_a_one_line_error_and_runs_nothing(text, message, monkeypatch):
    Path("sprung_module.py").write_text("open('sprung', 'w')")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(ValueError, match=message) as caught:
        load(text)
    assert "\n" not in str(caught.value)
    assert not Path("sprung").exists()


def test_sites_set_the_agents_and_are_saved_and_tested_in_proportion(tmp_path):
    sites = [{"count": 3}, {"env_kwargs": {"g": 2}, "env_wrapper": {"Physics": {"m": 3}}}]
    model = FedPG.from_config(None, "Pendulum-v1", sites=sites, env_kwargs={"g": 8}, n_workers=1, seed=0)
    envs = [gym.make("Pendulum-v1", g=8), Physics(gym.make("Pendulum-v1", g=2), m=3)]
    first, second = (evaluate(model, env, 2, seed) for seed, env in enumerate(envs))
    model.save(tmp_path / "model")
    loaded = FedPG.load(tmp_path / "model", n_workers=1)
    assert evaluate(loaded, n_episodes=2) == pytest.approx((3 * first + second) / 4)
    assert loaded.evaluate_sites(2) == pytest.approx([first] * 3 + [evaluate(model, envs[1], 2)])
    for bad, message in [([], "at least one"), ([{"cuont": 2}], "'count'"), ([{"count": 10**9}], "n_agents")]:
        with pytest.raises(ValueError, match=message):
            FedPG.from_config(None, "Pendulum-v1", sites=bad)
