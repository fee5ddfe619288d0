from pathlib import Path

import numpy as np
import pytest
from helpers import weights

from sb3_frl import FedPG, evaluate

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
        (CLEAN.replace("n_agents: ", "n_agents:\xa0"), "no-break spaces"),
        ("", "key: value"),
        ("a: " + "[" * 5000, "nesting"),
        ("a: &a [*a]", "nesting"),
        (BOMB, "aliases expanded"),
        ("#" * 2_000_000, "size in bytes"),
    ],
    ids=range(15),
)
def test_bad_yaml_gets_a_one_line_error_and_runs_nothing(text, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(text)
    assert "\n" not in str(caught.value)
    assert not Path("sprung").exists()
