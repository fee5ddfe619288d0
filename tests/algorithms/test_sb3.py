"""What an SB3 user does with PPO."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import small, weights
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_frl import FedPG, evaluate

#: 6 agents x 4 episodes x 5 steps: 120 steps a round.
STEADY = {"horizon": 5, "estimator": "gpomdp", "n_rounds": None}


def test_stock_callbacks_fire_at_their_frequency_and_once_for_each_policy():
    def evaluator(frequency):
        return sb3.EvalCallback(
            Monitor(gym.make("CartPole-v1")), eval_freq=frequency, n_eval_episodes=1, log_path="log", verbose=0
        )

    rare, eager, counter = evaluator(500), evaluator(7), sb3.ConvertCallback(None)
    nested = sb3.CallbackList([rare, sb3.CallbackList([sb3.CheckpointCallback(1000, "saved")])])
    small(**STEADY).learn(2400, [nested, eager, sb3.EveryNTimesteps(600, counter)])
    assert rare.evaluations_timesteps == [600, 1080, 1560, 2040]
    assert eager.evaluations_timesteps == list(range(120, 2401, 120))
    assert sorted(path.name for path in Path("saved").iterdir()) == [
        "rl_model_1080_steps.zip",
        "rl_model_2040_steps.zip",
    ]
    assert FedPG.load("saved/rl_model_1080_steps").num_timesteps == 1080
    assert counter.n_calls == 4


def test_a_users_callback_sees_its_multiples_and_the_episodes():
    class Mine(sb3.BaseCallback):
        def _on_training_start(self):
            self.by_calls, self.by_steps, self.lengths, self.rollouts = [], [], [], 0

        def _on_step(self):
            self.by_calls += [int(self.num_timesteps)] * (self.n_calls % 100 == 0)
            self.by_steps += [int(self.num_timesteps)] * (self.num_timesteps % 500 == 0)
            self.lengths += [info["episode"]["l"] for info in self.locals["infos"]]
            return True

        def _on_rollout_end(self):
            self.rollouts += 1

    mine = Mine()
    small(make_vec_env("CartPole-v1", 3), **STEADY).learn(1200, mine)  # as in SB3, a call is a step of all 3 envs
    assert (mine.by_calls, mine.by_steps) == ([360, 600, 960, 1200], [600, 1080])
    assert (sum(mine.lengths), mine.rollouts, mine.n_calls) == (1200, 10, 400)


def test_callbacks_stop_training_and_no_update_follows():
    assert small(**STEADY).learn(10**6, sb3.StopTrainingOnMaxEpisodes(70)).num_rounds == 3
    good_enough = sb3.StopTrainingOnRewardThreshold(100)
    evaluator = sb3.EvalCallback(
        Monitor(gym.make("CartPole-v1")), good_enough, eval_freq=2000, best_model_save_path=".", verbose=0
    )
    model = small(n_rounds=500, learning_rate=0.03).learn(callback=evaluator)
    assert model.num_rounds < 500
    assert np.array_equal(weights(model), weights(FedPG.load("best_model")))


@pytest.mark.filterwarnings("ignore:rich is experimental")
def test_progress_bars_reach_their_end(capsys):
    small(n_rounds=3).learn(progress_bar=True)
    assert "3/3" in capsys.readouterr().out
    bar = sb3.ProgressBarCallback()
    small(**STEADY).learn(500, bar)
    assert bar.pbar.n == 500


def test_schedules_run_once_and_carry_on_across_calls():
    seen = []

    def schedule(progress):
        seen.append(progress)
        return 0.01

    model = small(**STEADY, learning_rate=schedule)
    seen.clear()
    model.learn(480).learn(480).learn(240, reset_num_timesteps=True)
    assert seen == [1, 0.75, 0.5, 0.25, 0.5, 0.375, 0.25, 0.125, 1, 0.5]


@pytest.mark.parametrize("n_groups", [1, 2])
@pytest.mark.parametrize("engine", ["compiled", "general"])
def test_set_parameters_changes_what_trains(n_groups, engine):
    options = {"n_groups": n_groups, "engine": engine, "momentum": 0.0}
    donor, model = small(seed=5, **options).learn(), small(**options).learn()
    model.set_parameters(donor.get_parameters())
    model.learning_rate = 0.0
    assert np.array_equal(weights(model.learn()), weights(donor))
    donor.learn().save("donor")
    model.set_parameters("donor.zip")
    assert np.array_equal(np.concatenate([sent.parameters for sent in model.broadcast()]), weights(donor))


def test_set_env_switches_the_engine_and_refuses_other_spaces():
    model = small().learn()
    model.set_env(gym.make("CartPole-v1", sutton_barto_reward=True))
    assert model.learn().engine_name == "general"
    assert model.ep_info_buffer[-1]["r"] == -1
    with pytest.raises(ValueError, match="spaces do not match"):
        model.set_env("Acrobot-v1")
    assert model.learn().num_rounds == 6


def test_a_change_that_a_callback_makes_to_the_env_is_followed():
    def curriculum(local, _):
        local["self"].get_env().env_method("set_wrapper_attr", "x_threshold", -1.0)
        return True

    model = small(estimator="gpomdp").learn(callback=curriculum)
    assert model.last_report.groups[0].n_steps == 6 * 4


@pytest.mark.parametrize("engine", ["compiled", "general"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Monitor(gym.make("CartPole-v1"), "log/0"),
        lambda: lambda: Monitor(gym.make("CartPole-v1"), "log/0"),
        lambda: make_vec_env("CartPole-v1", 4, monitor_dir="log"),
        lambda: VecMonitor(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2), "log/0"),
    ],
)
def test_monitor_files_hold_every_episode(make, engine):
    model = small(make(), engine=engine).learn()
    episodes = load_results("log")
    assert (len(episodes), episodes.l.sum(), episodes.r.sum()) == (2 * 6 * 4, model.num_timesteps, model.num_timesteps)


def test_vec_env_wrappers_are_honoured():
    model = small(VecFrameStack(make_vec_env("CartPole-v1", 3), 2), n_rounds=25, learning_rate=0.03).learn()
    assert (model.engine_name, model.observation_space.shape) == ("general", (8,))
    assert evaluate(model, model.get_env(), 3) > 60
    venv = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv)
    assert small(venv, **STEADY).learn(1).num_timesteps == 120
    venv.close()


def test_state_that_would_couple_groups_is_refused():
    with pytest.raises(ValueError, match="would couple them"):
        small(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), n_groups=2)
    assert small(VecNormalize(make_vec_env("CartPole-v1"), training=False), n_groups=2).learn().num_rounds == 2


def test_an_env_with_running_statistics_is_stepped_itself():
    env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
    assert small(env, n_workers=2).learn().num_timesteps < env.obs_rms.count


def test_a_custom_logger_is_used_and_log_interval_is_honoured():
    model = small(n_rounds=6)
    model.set_logger(configure("log", ["csv"]))
    model.learn(log_interval=3).learn(log_interval=None)
    assert len(Path("log/progress.csv").read_text().splitlines()) == 1 + 2


def test_settings_read_as_attributes_and_do_not_change_silently():
    model = small(gamma=0.9)
    assert (model.gamma, model.batch_size, model.n_agents, model.n_byzantine) == (0.9, 4, 6, 0)
    with pytest.raises(AttributeError, match="pass gamma= to load"):
        model.gamma = 0.5


def test_an_evaluation_that_is_due_at_the_end_happens_even_if_a_short_site_was_counted_like_the_others():
    sites = [gym.make("Pendulum-v1", max_episode_steps=steps) for steps in (10, 10, 1)]
    callback = sb3.EvalCallback(Monitor(sites[0]), eval_freq=120, n_eval_episodes=1, verbose=0)
    model = small(sites, n_agents=3, batch_size=2, n_rounds=None)
    callback.eval_freq //= model.n_envs
    assert model.learn(120, callback).num_timesteps == 84
    assert np.isfinite(callback.last_mean_reward)
