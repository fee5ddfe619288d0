import contextlib
import io
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import imageio.v3 as imageio
import numpy as np
import pytest
from helpers import living, start, wait_until, weights

from sb3_frl import Federated, FedPG, cli, evaluate
from sb3_frl.experiments import single

TINY = ["-s", "n_agents=4", "-s", "batch_size=4", "-s", "seed=0", "--no-progress"]


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit code or message, and its output."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["sb3-frl", *arguments])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, capsys.readouterr().out

    return call


def test_training_equals_the_python_call_and_can_be_extended_and_evaluated(run):
    settings = [
        "-s",
        "n_groups=2",
        "-s",
        "attack=Normalized",
        "-s",
        "attack_kwargs.zeta_hat=1e-1",
        "-s",
        "aggregator=[nnm, median]",
    ]
    assert run("train", "CartPole-v1", "-c", "fang2025", "-o", "my run", *TINY, *settings, "-s", "n_rounds=2")[0] == 0
    assert "exists: add --resume" in run("train", "CartPole-v1", "-o", "my run")[0]
    assert run("train", "--resume", "-o", "my run", "-s", "n_rounds=5", "--no-progress")[0] == 0
    options = {
        "n_groups": 2,
        "attack": "normalized",
        "attack_kwargs": {"zeta_hat": 0.1},
        "aggregator": ["nnm", "median"],
    }
    model = FedPG.from_config(
        "fang2025", "CartPole-v1", n_agents=4, batch_size=4, seed=0, n_rounds=5, **options
    ).learn()
    assert np.array_equal(weights(FedPG.load("my run/model")), weights(model))
    output = run("evaluate", "my run")[1]
    assert f"Test reward: {evaluate(model):.1f}" in output
    assert "certified_states_1" in output


def test_a_video_shows_the_first_test_episode_of_each_model_side_by_side(run):
    lengths = []
    for name, settings in {"short": {"horizon": 3}, "stacked": {"frame_stack": 2, "normalize": True}}.items():
        model = FedPG.from_config(None, "CartPole-v1", seed=0, env_kwargs={"max_episode_steps": 6}, **settings)
        model.save(name)
        lengths.append(evaluate(model, n_episodes=1))
    assert lengths == [3, 6]
    for file in ("out/both.gif", "both.mp4"):
        code, output = run("evaluate", "short.zip", "stacked.zip", "--video", file)
        assert (code, output.count("Test reward")) == (0, 2)
    frames = imageio.imread("out/both.gif", index=None)
    left, right = np.split(frames[:, 48:], 2, axis=2)
    assert len(frames) == 7
    assert [np.allclose(half[3], half[6], 0, atol=40) for half in (left, right)] == [True, False]  # GIF rounds colours
    assert imageio.imread("both.mp4").shape == frames.shape
    assert "must end in .mp4 or .gif" in run("evaluate", "short", "--video", "a.txt")[0]
    FedPG("MlpPolicy", "sb3_frl/Heating-v0").save("blind")
    assert "cannot be filmed" in run("evaluate", "blind", "--video", "a.gif")[0]


def test_a_config_that_names_an_algorithm_trains_federated(run):
    run(
        "train",
        "CartPole-v1",
        "-c",
        "federated_ppo",
        "-s",
        "n_agents=2",
        "-s",
        "n_timesteps=1e3",
        "-s",
        "n_workers=1",
        "--tensorboard",
    )
    assert Federated.load("runs/CartPole-v1_1/model").num_timesteps == 2 * 2048
    assert Path("runs/CartPole-v1_1/Federated_1").is_dir()


def test_resuming_takes_a_budget_of_either_kind(run):
    def rounds_after(*arguments):
        assert run("train", "CartPole-v1", "-o", "run", *TINY, "-s", "horizon=5", *arguments)[0] == 0
        return FedPG.load("run/model").num_rounds  # of 80 steps each

    assert rounds_after("-c", "fang2025", "-s", "n_timesteps=100") == 2
    assert rounds_after("--resume", "-s", "n_rounds=4") == 4
    assert rounds_after("--resume", "-s", "n_timesteps=480") == 6
    assert rounds_after("--resume") == 6
    Path("longer.yml").write_text("default: {n_rounds: 8}")
    assert rounds_after("--resume", "-c", "longer.yml") == 8


def test_runs_that_start_together_never_share_a_folder(run):
    with single.start(None, "CartPole-v1", None, {}) as first, single.start(None, "CartPole-v1", None, {}) as second:
        assert first.path != second.path
        assert "Another training is running" in run("train", "CartPole-v1", "-o", str(first.path.parent))[0]
        first.model.save(first.path)
        assert "Another training is running" in run("train", "--resume", "-o", str(first.path.parent))[0]


def test_the_printed_resume_command_works_and_keeps_what_the_model_does_not_hold(run, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_env.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps=5)"
    )
    Path("my_other.py").touch()
    with monkeypatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as errors:
        patch.setattr(FedPG, "resume", mock.Mock(side_effect=KeyboardInterrupt))
        settings = [*TINY, "-s", "n_rounds=2", "-s", "n_workers=1"]
        assert run("train", "my_env:Mine-v0", "-o", "my run", "--import", "my_other", *settings)[0] == 130
    command = errors.getvalue().partition("Go on with: ")[2].strip()
    assert command == "sb3-frl train --resume --out 'my run' --import my_other --import my_env --set n_workers=1"
    assert "Test reward: 5.0 after 2 rounds" in run(*shlex.split(command)[1:])[1]


def test_list_shows_what_an_imported_module_registers(run, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_rules.py").write_text("import sb3_frl\nsb3_frl.register_aggregator('first_row', lambda rows: rows[0])")
    output = run("list", "--import", "my_rules")[1]
    assert all(name in output for name in ("first_row", "fedpg_br", "zeta_hat", "fang2025", "fang_fig03"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "CartPole-v1", "-s", "atack=trim"], "did you mean 'attack'"),
        (["train", "CartPole-v1", "-s", "attack"], "KEY=VALUE"),
        (["train", "CartPole-v1", "-c", "fang2024"], "did you mean 'fang2025'"),
        (["train", "--resume", "-o", "nowhere"], "earlier run"),
        (["evaluate", "nothing.zip"], "No such file"),
        (["report", "."], "holds no sweep"),
        (["train", "CartPole-v1", "-o", f"{os.devnull}/run", "-s", "n_rounds=1e9"], "Cannot write to the folder"),
        (["train", "CartPole-v1", "-s", "policy_kwargs.net_arch=64"], "such as [64, 64]"),
    ],
)
def test_mistakes_get_one_line(run, arguments, message):
    code, _ = run(*arguments)
    assert message in code
    assert "\n" not in code
    assert os.listdir() == []


def test_help_imports_nothing_heavy():
    check = "import sys, sb3_frl.cli; assert not {'torch', 'numba', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_ctrl_c_leaves_a_checkpoint_that_resumes_exactly_and_no_process(run):
    settings = [*TINY, "-s", "engine=general", "-s", "n_rounds=100", "-s", "horizon=20", "-s", "n_workers=1"]
    process = start("train", "CartPole-v1", "-o", "run", "--checkpoint-every", "0", *settings, "-s", "deadline=300")
    wait_until(Path("run/model.zip").exists)
    assert len(living(process.pid)) > 1  # a deadline takes a worker
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate()[1]
    assert (process.returncode, "Traceback" in errors, "--resume" in errors) == (130, False, True)
    wait_until(lambda: not living(process.pid))
    assert 0 < FedPG.load("run/model").num_rounds < 100
    run("train", "CartPole-v1", "-o", "run", "--resume", *settings)
    run("train", "CartPole-v1", "-o", "whole", *settings)
    assert np.array_equal(weights(FedPG.load("run/model")), weights(FedPG.load("whole/model")))


def test_a_federated_run_that_saves_its_buffers_resumes_exactly(run):
    Path("mine.yml").write_text(
        "default: {algorithm: DQN, n_agents: 2, n_workers: 1, local_steps: 40, learning_starts: 0, seed: 0,"
        " exploration_initial_eps: 0.3, exploration_final_eps: 0.3, policy_kwargs: {net_arch: [8]}}"
    )
    for folder, rounds, flags in [("whole", 4, []), ("kept", 2, ["--save-replay-buffer"]), ("lost", 2, [])]:
        assert run("train", "CartPole-v1", "-c", "mine.yml", "-o", folder, "-s", f"n_rounds={rounds}", *flags)[0] == 0
        assert run("train", "--resume", "-o", folder, "-s", "n_rounds=4", "-s", "n_workers=1")[0] == 0
    whole, kept, lost = (weights(Federated.load(f"{folder}/model")) for folder in ("whole", "kept", "lost"))
    assert np.array_equal(whole, kept) and not np.array_equal(whole, lost)
    assert "leave out --save-replay-buffer" in run("train", "CartPole-v1", "--save-replay-buffer")[0]
