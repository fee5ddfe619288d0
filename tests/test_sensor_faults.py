import pickle

import gymnasium as gym
import numpy as np
import pytest
from helpers import small

from sb3_frl import Affine, Attack, FedPG, Poison
from sb3_frl.wrappers import OffsetSensor, ScaledSensor, StuckSensor


def faulty():
    env = OffsetSensor(gym.make("Pendulum-v1"), [0, 2], [5.0, 3.0])
    return StuckSensor(ScaledSensor(env, 2, -2.0), 1, 0.25)


def test_only_the_readings_change_also_when_rebuilt_from_a_spec_or_a_pickle():
    spec = gym.envs.registration.EnvSpec.from_json(faulty().spec.to_json())
    for env in (faulty(), gym.make(spec), pickle.loads(pickle.dumps(faulty()))):
        sound, push = gym.make("Pendulum-v1"), np.ones(1, np.float32)
        for truth, read in [(sound.reset(seed=1), env.reset(seed=1)), (sound.step(push), env.step(push))]:
            np.testing.assert_allclose(read[0], [truth[0][0] + 5, 0.25, -2 * (truth[0][2] + 3)], rtol=1e-6)
            assert read[1:] == truth[1:] and read[0].dtype == np.float32


class Rescaling(Attack):
    poison = Poison(observations=Affine(scale=10.0, offset=1.0))


@pytest.mark.parametrize("engine", ["compiled", "general"])
def test_each_engine_shows_a_site_its_own_faults_and_then_any_poison(engine):
    sites = ["Pendulum-v1", faulty, faulty]
    options = {"horizon": 1, "batch_size": 200, "normalize_observations": True}
    model = small(sites, engine=engine, attack=Rescaling, placement=[2], **options)
    (sent,) = model.broadcast()
    moments = np.array([model.reply(sent, agent).moments for agent in range(3)])
    means, deviations = moments[:, 0], np.sqrt(moments[:, 1])
    # The first state has a uniform angle, and a speed that is uniform within 1.
    wanted = np.array([[0.707, 0.707, 0.577], [0.707, 0, 1.155], [7.07, 0, 11.55]])
    np.testing.assert_allclose(deviations, wanted, rtol=0.15, atol=1e-5)
    assert (np.abs(means - [[0, 0, 0], [5, 0.25, -6], [51, 3.5, -59]]) <= 0.25 * wanted + 1e-5).all()


def test_a_config_names_them_and_a_saved_model_keeps_them(tmp_path):
    wrappers = "[{StuckSensor: {index: [0, 1], value: 1e-3}}, {ScaledSensor: {index: 0, scale: 2}}]"
    (tmp_path / "config.yml").write_text(f"CartPole-v1:\n  env_wrapper: {wrappers}\n")
    FedPG.from_config(tmp_path / "config.yml", "CartPole-v1").save(tmp_path / "model")
    model = FedPG.load(tmp_path / "model")
    assert model.engine_name == "compiled"
    assert model.get_env().reset()[0, :2] == pytest.approx([2e-3, 1e-3])


@pytest.mark.parametrize(
    ("env_id", "arguments", "complaint"),
    [
        ("CartPole-v1", (4, 1.0), "from 0 to 3"),
        ("CartPole-v1", (0.5, 1.0), "from 0 to 3"),
        ("CartPole-v1", ([0, 1], [1.0, 2.0, 3.0]), "one for each index"),
        ("CartPole-v1", (0, np.nan), "finite"),
        ("FrozenLake-v1", (0, 1.0), "Box of floats"),
    ],
)
def test_a_fault_that_does_not_fit_is_refused(env_id, arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        OffsetSensor(gym.make(env_id), *arguments)
