"""Saving what stays on the sites, and going on exactly."""

import functools
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import CASES, OFF_POLICY, Guess, Reach, contrib, federated, site_learners, weights
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_frl import Federated


def her():
    buffer = {"replay_buffer_class": "HerReplayBuffer", "replay_buffer_kwargs": {"copy_info_dict": True}}
    options = {"local_steps": 32, "n_agents": 3, "n_rounds": 2, "n_workers": 1, "policy_kwargs": {"net_arch": [8]}}
    return Federated("MultiInputPolicy", Reach, SAC, CASES[SAC][1] | buffer, seed=0, **options)


def from_zoo():
    """Reward scaling, stacked frames, gSDE, several envs, and a simulator that loses its state in a pickle."""
    options = {"n_agents": 3, "n_rounds": 2, "n_workers": 1, "local_steps": 32, "n_envs": 2, "frame_stack": 2}
    return Federated.from_config("a2c", "LunarLanderContinuous-v3", seed=0, **options)


RUNS = {
    "ppo": functools.partial(federated, PPO, attack="reward_flip", momentum=0.5),
    "full buffer": functools.partial(federated, DQN, algorithm_kwargs=OFF_POLICY | {"buffer_size": 40, "n_steps": 3}),
    "server's learner": functools.partial(federated, TD3, aggregator="fltrust"),
    "crossq": functools.partial(contrib, "CrossQ"),
    "recurrent": functools.partial(contrib, "RecurrentPPO"),
    "her": her,
    "zoo": from_zoo,
}


def reopened(model, **options):
    return Federated.load("model", None if model.env_recipe else Reach, **{"n_workers": 1} | options)


@pytest.mark.filterwarnings("error:The running episodes")
@pytest.mark.parametrize("name", RUNS)
def test_two_rounds_save_load_and_two_rounds_are_four_rounds(name):
    model = RUNS[name]().learn()
    model.save("model")
    model.save_replay_buffer("sites")
    resumed = reopened(model)
    resumed.load_replay_buffer("sites.pkl")
    assert np.array_equal(weights(resumed.learn()), weights(model.learn()))
    assert not np.array_equal(weights(reopened(model).learn()), weights(model))
    assert not model.faults


def test_a_checkpoint_of_sites_in_other_processes_resumes_with_any_number_of_workers():
    model = federated(SAC, n_workers=2, n_rounds=3)
    model.learn(callback=CheckpointCallback(192, ".", save_replay_buffer=True))
    model.close()
    for n_workers in (1, 2):
        resumed = Federated.load("rl_model_192_steps", n_workers=n_workers)
        resumed.load_replay_buffer("rl_model_replay_buffer_192_steps.pkl")
        assert np.array_equal(weights(resumed.resume()), weights(model))
        resumed.close()


class Unseeded(Guess):
    def step(self, action):
        return np.random.uniform(-1, 1, 2).astype(np.float32), *super().step(action)[1:]


def test_an_episode_that_cannot_be_played_again_is_cut_short_and_the_user_is_told():
    model = federated(DQN, Unseeded).learn()
    model.save_replay_buffer("sites")
    other = federated(DQN, Unseeded)
    with pytest.warns(UserWarning, match="agent 0, agent 1, agent 2 could not be played again"):
        other.load_replay_buffer("sites")
    buffer, saved = (site_learners(each)[0].replay_buffer for each in (other, model))
    assert np.array_equal(buffer.observations, saved.observations)
    assert (saved.dones[63, 0], buffer.dones[63, 0], buffer.timeouts[63, 0]) == (0, 1, 1)
    assert site_learners(other.learn())[0].replay_buffer.size() == 128


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_files_that_do_not_fit_or_hold_code_are_refused_and_the_sites_keep_what_they_have():
    model = federated(DQN).learn()
    for options, message in [
        ({"n_agents": 4}, "n_agents=4, but this model has 3"),
        ({"algorithm_kwargs": OFF_POLICY | {"buffer_size": 99}}, "99 rows, not 500"),
        ({"policy_kwargs": {"net_arch": [4]}}, "other settings"),
    ]:
        federated(DQN, n_rounds=1, **options).learn().save_replay_buffer("other")
        with pytest.raises(ValueError, match=message):
            model.load_replay_buffer("other")
    Path("stock.pkl").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile("other.pkl", "a") as file:
        file.writestr("agent_9.pth", pickle.dumps(Trap()))
    for path in ("stock", "other"):
        with pytest.raises(ValueError, match=path):
            model.load_replay_buffer(path)
    assert not Path("sprung").exists()
    assert [learner.replay_buffer.size() for learner in site_learners(model)] == [64] * 3
    model.close()
    with pytest.raises(ValueError, match="before close"):
        model.save_replay_buffer("nothing")
