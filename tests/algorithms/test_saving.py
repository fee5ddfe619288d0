import io
import json
import os
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import FIXTURES, federated, small, weights
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_frl import EnsembleVotingPolicy, Federated, FedPG, Rule, evaluate

STATEFUL = {
    "n_groups": 2,
    "momentum": 0.7,
    "server_step": "scsg",
    "aggregator": "centered_clipping",
    "attack": "normalized",
}
RESUME = """
from sb3_frl import FedPG
for name in ("compiled", "general", "unseeded"):
    FedPG.load(name).learn().save(name + "_resumed")
"""


def test_saving_and_resuming_in_a_new_process_equals_training_on():
    models = {
        "compiled": small("InvertedPendulum-v5", learning_rate=0.01, **STATEFUL),
        "general": small(engine="general", **STATEFUL),
        "unseeded": small(seed=None, batch_size=(2, 5), **STATEFUL),
    }
    for name, model in models.items():
        model.learn().save(name)
    subprocess.run([sys.executable, "-c", RESUME], check=True)
    for name, model in models.items():
        resumed = FedPG.load(f"{name}_resumed")
        assert np.array_equal(weights(resumed), weights(model.learn()))
        assert (resumed.num_timesteps, resumed.byzantine) == (model.num_timesteps, model.byzantine)
    assert np.array_equal(weights(models["general"]), weights(small(engine="general", n_rounds=4, **STATEFUL).learn()))


def test_resume_finishes_an_interrupted_call_with_its_schedule():
    options = {"learning_rate": "lin_0.05", "n_rounds": 6}
    small(**options).learn(callback=lambda local, _: local["self"].num_rounds < 2).save("model")
    assert np.array_equal(weights(FedPG.load("model").resume()), weights(small(**options).learn()))


def test_a_model_whose_envs_cannot_be_pickled_trains_and_saves():
    env = gym.Wrapper(gym.make("CartPole-v1"))
    env.lock = threading.Lock()
    model, file = small(env, n_workers=2).learn(), io.BytesIO()
    model.save(file)
    with pytest.raises(ValueError, match="pass env= to load"):
        FedPG.load(file).learn()
    assert np.array_equal(weights(FedPG.load(file, env).learn()), weights(model.learn()))


class Trap:
    """Unpickling it creates a file."""

    def __call__(self, rows):
        return rows[0]

    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def edited(path, name, change):
    with zipfile.ZipFile(path) as archive:
        files = {entry: archive.read(entry) for entry in archive.namelist()}
    files[name] = change(files[name])
    with zipfile.ZipFile("edited.zip", "w") as archive:
        for entry, content in files.items():
            archive.writestr(entry, content)
    return "edited.zip"


def test_loading_runs_no_code_from_the_file_without_consent():
    small(aggregator=Trap()).save("custom")
    with pytest.raises(ValueError, match=r"'aggregator' is a pickled.*custom_objects.*allow_pickle=True"):
        FedPG.load("custom")
    assert FedPG.load("custom", custom_objects={"aggregator": "median"}).learn().num_rounds == 2
    small().save("plain")
    tensors = io.BytesIO()
    th.save(Trap(), tensors)
    with pytest.raises(ValueError, match="do not trust it"):
        FedPG.load(edited("plain.zip", "policy.pth", lambda _: tensors.getvalue()))
    Path("module_of_the_file.py").write_text("open('sprung', 'w')")
    model = FedPG.load(
        edited("plain.zip", "data", lambda data: data.replace(b"CartPole-v1", b"module_of_the_file:X-v0"))
    )
    assert model.env_recipe is None
    assert not Path("sprung").exists()
    small(learning_rate=lambda progress: 0.25).save("schedule")
    assert FedPG.load("schedule", allow_pickle=True).lr_schedule(1) == 0.25


def test_built_in_settings_need_no_pickle_and_a_file_names_no_cluster():
    network = "dict(net_arch=dict(pi=[4], vf=[4]), activation_fn=nn.ELU, optimizer_class=th.optim.RMSprop)"
    model = small(policy_kwargs=network, learning_rate="lin_0.1", batch_size=(2, 3), deadline=5.0)
    model.note = {"site": "a"}
    model.save("a.b/model.v1", include=["note"])
    loaded = FedPG.load("a.b/model.v1")
    assert (loaded.policy_kwargs, loaded.batch_size, loaded.note) == (model.policy_kwargs, (2, 3), {"site": "a"})
    assert (loaded.lr_schedule(0.5), loaded.deadline) == (0.05, None)


def test_loading_can_change_settings_but_not_by_a_mistyped_name():
    small().learn().save("model")
    assert FedPG.load("model", attack="zero", n_byzantine=2, gamma=0.5).learn().n_byzantine == 2
    with pytest.raises(ValueError, match="did you mean 'gamma'"):
        FedPG.load("model", gama=0.5)
    with pytest.raises(ValueError, match="cannot change on loading"):
        FedPG.load("model", n_groups=2)


def test_bad_files_get_one_line_errors():
    small().save("model")
    Path("cut.zip").write_bytes(Path("model.zip").read_bytes()[:-300])
    PPO("MlpPolicy", "CartPole-v1").save("ppo")
    newer = edited("model.zip", "data", lambda data: json.dumps(json.loads(data) | {"format_version": 99}))
    cases = [
        (FedPG, "cut", "truncated"),
        (FedPG, newer, "upgrade sb3-frl"),
        (FedPG, "ppo", "PPO.load"),
        (Federated, "model", "FedPG.load"),
    ]
    for cls, path, message in cases:
        with pytest.raises(ValueError, match=message) as caught:
            cls.load(path)
        assert "\n" not in str(caught.value)


def test_a_failed_save_leaves_the_old_file(monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    model = small()
    model.save("model")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        model.learn().save("model")
    assert os.listdir() == ["model.zip"]
    assert FedPG.load("model").num_rounds == 0


def test_files_of_format_1_open_whole():
    expected = json.loads((FIXTURES / "format1.json").read_text())
    observations = np.array(expected["observations"], np.float32)
    for name, cls in {"fedpg": FedPG, "federated": Federated, "ensemble": EnsembleVotingPolicy}.items():
        model = cls.load(FIXTURES / f"format1_{name}.zip")
        np.testing.assert_allclose(model.predict(observations, deterministic=True)[0], expected[name], atol=1e-5)
    model = FedPG.load(FIXTURES / "format1_fedpg.zip")
    assert (model.num_rounds, model.num_timesteps, model.byzantine) == (2, *expected["progress"])
    # Optimiser, momentum and rule state all shape the next round. The tolerance allows for other processors.
    np.testing.assert_allclose(weights(model.learn(1)), expected["next_round"], atol=1e-4)


def test_a_model_of_format_1_keeps_the_default_network_and_rule_of_its_time():
    model = FedPG.load(FIXTURES / "format1_default_network.zip", n_workers=1)
    actions = model.predict(np.random.default_rng(0).normal(size=(12, 4)), deterministic=True)[0]
    assert actions.tolist() == [1, 1, 1, 0, 1, 0, 0, 0, 0, 1, 0, 1]
    assert weights(model.learn()).sum() == pytest.approx(6.6448, abs=1e-2)
    model.save("again")
    assert np.array_equal(weights(FedPG.load("again")), weights(model))


@pytest.mark.parametrize(("name", "cls"), [("fedpg", FedPG), ("federated", Federated)])
def test_models_of_format_1_keep_their_vec_normalize_statistics(name, cls):
    expected = json.loads((FIXTURES / "format1_vec_normalize.json").read_text())
    model = cls.load(FIXTURES / f"format1_{name}_vec_normalize.zip", n_workers=1)
    actions = model.predict(np.array(expected["observations"], np.float32), deterministic=True)[0]
    np.testing.assert_allclose(actions, expected[name]["actions"], atol=1e-5)
    for env in (None, DummyVecEnv([lambda: gym.make("Pendulum-v1")])):
        assert evaluate(model, env, 1) == pytest.approx(expected[name]["test_reward"], rel=1e-4)
    assert evaluate(model, "Pendulum-v1", 1) == evaluate(model.policy, "Pendulum-v1", 1)
    before = weights(model)
    model.learn().save("again")
    assert not np.array_equal(weights(model), before)
    assert evaluate(cls.load("again"), "Pendulum-v1", 1) == evaluate(model, "Pendulum-v1", 1)


def test_load_refuses_a_network_that_would_act_differently():
    options = {"net_arch": [8], "activation_fn": th.nn.ReLU}
    small(policy_kwargs=options).save("relu")
    federated(policy_kwargs=options | {"features_extractor_class": lambda space: FlattenExtractor(space)}).save("own")
    other = {"activation_fn": th.nn.ELU}
    forgotten = {"policy_kwargs": {"net_arch": [8], "features_extractor_class": FlattenExtractor}}
    for load in (
        lambda: FedPG.load("relu", policy_kwargs=other),
        lambda: FedPG.load(FIXTURES / "format1_fedpg.zip", policy_kwargs=other),
        lambda: Federated.load("own", custom_objects=forgotten),
    ):
        with pytest.raises(ValueError, match="trained with activation_fn="):
            load()
    assert FedPG.load("relu", policy_kwargs={"activation_fn": "nn.ReLU", "optimizer_class": th.optim.SGD})


def test_unpickling_leaves_a_scripts_class_as_it_is():
    script = {"__name__": "__main__", "Rule": Rule, "SCALE": 1}
    exec("class Mine(Rule):\n    def __call__(self, rows, context):\n        return SCALE * rows[0]", script)
    small(aggregator=script["Mine"]()).save("model")
    script["SCALE"] = 2
    assert isinstance(FedPG.load("model", allow_pickle=True).aggregator, script["Mine"])
    assert script["Mine"]()([1], None) == 2


def test_sb3s_load_names_the_way_out():
    small().save("model")
    with pytest.raises(AssertionError, match=r"sb3_frl\.FedPG\.load.*to_sb3"):
        PPO.load("model")


def test_assigning_an_option_of_a_part_is_refused():
    model = small(aggregator="centered_clipping", attack="sign_flip")
    for name, setting in {"max_byzantine": "aggregator_kwargs", "start_round": "attack_kwargs"}.items():
        with pytest.raises(AttributeError, match=f"pass {setting}="):
            setattr(model, name, 1)
    model.my_note = 1
