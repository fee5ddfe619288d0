"""Our evaluations, held to SB3's ``evaluate_policy``."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward
from helpers import Guess, small
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_frl import EnsembleVotingPolicy, FedPG, evaluate, evaluate_ensemble, limits, rng


class Levels(gym.Env):
    """Draws nothing at random, and moves on to another level with each reset. Rewards depend on the actions."""

    observation_space = spaces.Box(-100, 100, (3,))

    def __init__(self, length=4, action_space=None):
        self.length, self.level, self.action_space = length, 0, action_space or spaces.Discrete(3)

    def look(self):
        return 20 + 50 * np.sin(np.arange(1, 4) * (self.t + 7 * self.level))

    def reset(self, *, seed=None, options=None):
        self.level, self.t = self.level + 1, 0
        return self.look(), {}

    def step(self, action):
        self.t += 1
        reward = self.level + self.t * float(np.sum(action))
        return self.look(), reward, self.t == self.length + self.level % 3, False, {}


class Lives(gym.Wrapper):
    """Says that it is done after every second step, as Atari's wrappers do when a life is lost."""

    over = True

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.over else (self.unwrapped.look(), {})

    def step(self, action):
        observation, reward, self.over, _, info = self.env.step(action)
        return observation, reward, self.over or self.unwrapped.t % 2 == 0, False, info


class Counting:
    """A recurrent player without a network: its state counts the steps of the episode."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert deterministic
        steps = np.where(episode_start, 0, 99 if state is None else state[0] + 1)
        return steps % 3, (steps,)


class Contrary(PPO):
    def predict(self, *arguments, **options):
        actions, state = super().predict(*arguments, **options)
        return 2 - actions, state


def several(wrap=lambda env: env):
    return DummyVecEnv([lambda n=n: wrap(Levels(n)) for n in (2, 5, 9)])


ENVS = {
    "one env": Levels,
    "different envs": several,
    "scaled above a Monitor": lambda: TransformReward(Monitor(Levels()), np.sign),
    "several, scaled above a Monitor": lambda: several(lambda env: TransformReward(Monitor(env), np.sign)),
    "statistics that are no Monitor": lambda: TransformReward(gym.wrappers.RecordEpisodeStatistics(Levels()), np.sign),
    "lives": lambda: Lives(Monitor(Levels())),
    "several with lives": lambda: several(lambda env: Lives(Monitor(env))),
    "normalised above a VecMonitor": lambda: VecNormalize(VecMonitor(several()), norm_obs=False),
}
PLAYERS = {
    "PPO": lambda: PPO("MlpPolicy", Levels(), seed=0),
    "a DQN's policy": lambda: DQN("MlpPolicy", Levels(), buffer_size=1, seed=0).policy,
    "FedPG in groups": lambda: small(Levels, n_groups=3),
    "RecurrentPPO": lambda: RecurrentPPO("MlpLstmPolicy", Levels(), policy_kwargs={"lstm_hidden_size": 8}, seed=0),
    "its own state": Counting,
    "its own predict": lambda: Contrary("MlpPolicy", Levels(), seed=0),
}


@pytest.mark.parametrize("kind", PLAYERS)
def test_evaluate_equals_evaluate_policy(kind):
    player = PLAYERS[kind]()
    for name, make in ENVS.items():
        for n_episodes in (2, 5):
            expected = evaluate_policy(player, make(), n_episodes)[0]
            assert evaluate(player, make(), n_episodes) == pytest.approx(expected), name
    assert evaluate(player, Levels, 7) == pytest.approx(evaluate_policy(player, Levels(), 7)[0])


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [(SAC, spaces.Box(1, 5, (2,))), (A2C, spaces.MultiDiscrete([2, 3])), (PPO, spaces.Discrete(3, start=-1))],
)
def test_other_actions_equal_evaluate_policy(algorithm, space):
    model = algorithm("MlpPolicy", Levels(action_space=space), seed=0)
    expected = evaluate_policy(model, Levels(action_space=space))[0]
    assert evaluate(model, Levels(action_space=space)) == pytest.approx(expected, rel=1e-5)


def test_an_id_a_factory_and_an_env_play_the_same_seeded_episodes():
    model, env, returns = PPO("MlpPolicy", "CartPole-v1", seed=1), gym.make("CartPole-v1"), np.zeros(60)
    for episode in range(60):
        observation, done = env.reset(seed=rng.seed(3, "test", episode))[0], False
        while not done:
            observation, reward, *ends, _ = env.step(model.predict(observation, deterministic=True)[0])
            returns[episode], done = returns[episode] + reward, any(ends)
    assert evaluate(model, "CartPole-v1", 60, seed=3) == pytest.approx(returns.mean())
    for source in (lambda: gym.make("CartPole-v1"), env, lambda: env):
        assert evaluate(model, source, 5, seed=3) == pytest.approx(returns[:5].mean())


def test_envs_that_share_a_simulator_are_never_played_side_by_side():
    simulator = Levels()
    model = PPO("MlpPolicy", Levels(), seed=0)
    assert evaluate(model, lambda: gym.Wrapper(simulator)) == pytest.approx(evaluate_policy(model, Levels())[0])


def test_a_stock_model_acts_on_its_normalised_observations_and_keeps_its_statistics():
    training = VecNormalize(several())
    model = A2C("MlpPolicy", training, seed=0).learn(30)
    frozen = VecNormalize(several(), training=False, norm_reward=False)
    frozen.obs_rms = training.obs_rms.copy()
    expected = evaluate_policy(model, frozen)[0]
    assert expected != evaluate_policy(model, several())[0]
    assert evaluate(model, several()) == pytest.approx(expected)
    for env in training.venv.envs:
        env.level = 0
    assert evaluate(model, training) == pytest.approx(expected)
    assert (training.training, training.obs_rms.count) == (True, frozen.obs_rms.count)
    with pytest.raises(ValueError, match="wrappers that it was trained with"):
        evaluate(model, VecFrameStack(several(), 2))


def test_our_policies_get_raw_observations_through_a_vecnormalize():
    model, wrapped = small(Levels, normalize_observations=True).learn(), VecNormalize(several())
    wrapped.obs_rms.update(np.arange(30.0).reshape(10, 3))
    assert evaluate(model, wrapped) == pytest.approx(evaluate_policy(model, several())[0])
    assert (type(wrapped.obs_rms), wrapped.obs_rms.count) == (RunningMeanStd, pytest.approx(10, abs=0.01))
    assert evaluate(model, VecNormalize(several())) == evaluate(model, several())


def test_a_model_that_took_a_vecnormalizes_output_gets_it_in_any_env():
    def frozen():
        env = VecNormalize(several(), training=False, norm_reward=False)
        env.obs_rms.update(np.arange(30.0).reshape(10, 3) * 5)
        return env

    small(frozen()).learn().save("model")
    model = FedPG.load("model")
    expected = evaluate_policy(model.policy, frozen())[0]
    assert expected != evaluate_policy(model.policy, several())[0]
    for env in (frozen(), several(), VecNormalize(several())):
        assert evaluate(model, env) == pytest.approx(expected)
    model.set_env(other := frozen())
    other.obs_rms.mean += 30
    with pytest.raises(ValueError, match="other statistics"):
        FedPG.load("model", other)


def test_the_horizon_cuts_the_models_own_env_and_envs_without_a_time_limit(monkeypatch):
    def endless():
        return TransformReward(Guess(spaces.Discrete(2), spaces.Box(-1, 1, (4,)), length=-1), lambda _: 1.0)

    model = small(horizon=3)
    assert evaluate(model) == evaluate(model, endless) == evaluate(model, DummyVecEnv([endless] * 2), 5) == 3
    assert evaluate(model, TimeLimit(endless(), 7)) == 7
    assert evaluate(model, DummyVecEnv([lambda: TimeLimit(endless(), 7)])) == 7
    assert evaluate(Counting(), Levels(10_001), 1) > limits.ENDLESS_EPISODE
    monkeypatch.setattr(limits, "ENDLESS_TEST_EPISODE", 50)
    with pytest.raises(ValueError, match="wrap the env in TimeLimit"):
        evaluate(small(), endless)


def test_an_ensembles_results_count_the_same_episodes_as_evaluate():
    ensemble = EnsembleVotingPolicy([PPO("MlpPolicy", Levels(), seed=seed) for seed in range(3)])
    for make in (several, ENVS["several with lives"]):
        results = evaluate_ensemble(ensemble, make(), 4)
        assert results["ensemble/mean_reward"] == pytest.approx(evaluate_policy(ensemble, make(), 4)[0])
    certified = []

    def note(local, _):
        certified.append(ensemble.certify(local["observations"][local["i"]]).tolerance >= 1)

    evaluate_policy(ensemble, make(), 4, callback=note)
    assert 0 < results["ensemble/certified_states_1"] == pytest.approx(np.mean(certified))
    model = small(n_groups=3)
    results = evaluate_ensemble(model, "CartPole-v1")
    assert results["ensemble/mean_reward"] == evaluate(model)
    assert results["ensemble/member_1_reward"] == evaluate(model.policies[1], "CartPole-v1")


def test_recurrent_members_of_an_ensemble_keep_their_states():
    recurrent, plain = PLAYERS["RecurrentPPO"](), PLAYERS["PPO"]()
    forgetful = SimpleNamespace(predict=lambda seen, **_: (recurrent.predict(seen, deterministic=True)[0], None))
    expected = evaluate_policy(recurrent, several())[0]
    assert expected != evaluate_policy(forgetful, several())[0]
    ensemble = EnsembleVotingPolicy([recurrent, plain, recurrent])
    assert evaluate_policy(ensemble, several())[0] == expected
    assert evaluate_ensemble(ensemble, several())["ensemble/mean_reward"] == pytest.approx(expected)


def test_what_cannot_be_played_is_named():
    with pytest.raises(ValueError, match="is not one number"):
        evaluate(Counting(), TransformReward(Levels(), lambda reward: np.array([reward, 1.0])))
    with pytest.raises(ValueError, match="not list"):
        evaluate(Counting(), [Levels()])


def test_testing_leaves_gymnasiums_running_statistics_alone():
    env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
    model = small(env=[env], aggregator="fedavg", n_agents=None).learn()
    count = env.obs_rms.count
    model.evaluate_sites(2)
    assert env.obs_rms.count == count > 1
    assert env.update_running_mean
