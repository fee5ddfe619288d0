import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from helpers import federated, small, weights

from sb3_frl.transports.pool import WorkerPool
from sb3_frl.transports.processes import ProcessWorker

FORKS = """
import multiprocessing, os
import numpy as np
from sb3_frl import FedPG

def build(engine, workers=2):
    return FedPG("MlpPolicy", "CartPole-v1", engine=engine, n_agents=4, n_rounds=1, n_workers=workers, seed=0)

def train(engine, workers=2):
    return build(engine, workers).learn().learn().policy.parameters_to_vector()

for engine in ("compiled", "general"):
    expected, started = train(engine, 1), build(engine).learn()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(train, [engine]).get(100), expected)
    if not (child := os.fork()):
        os._exit(not np.array_equal(started.learn().policy.parameters_to_vector(), expected))
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(started.learn().policy.parameters_to_vector(), expected)
"""


def test_training_works_in_a_pool_and_in_a_forked_child():
    subprocess.run([sys.executable, "-c", FORKS], check=True, timeout=300)


def test_workers_end_without_a_word():
    script = "import sb3_frl; sb3_frl.Federated('MlpPolicy', 'CartPole-v1', 'A2C', n_agents=2, n_workers=2).learn(1)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, timeout=300).stderr == b""


def test_a_worker_that_grows_is_not_replaced():
    class Hoarder:
        def warm_up(self):
            self.hoard = []

        def work(self, megabytes):
            self.hoard.append(np.ones(megabytes * 2**20, np.uint8))
            time.sleep(1.1 * bool(megabytes))  # loky looks at most once a second
            return len(self.hoard), psutil.Process().pid

        def close(self):
            self.hoard.clear()

    pool, results = WorkerPool([ProcessWorker()], Hoarder()), []
    pool.run([(0, size) for size in (0, 400, 0, 0)], lambda _, result: results.append(result), None)
    pool.close()
    assert results == [(count, results[0][1]) for count in (1, 2, 3, 4)]


def test_seeded_models_on_several_threads_get_their_own_weights():
    def build(seed):
        return weights(
            small(seed=seed, policy_kwargs=None).learn() if seed % 2 else federated(seed=seed, n_rounds=1).learn()
        )

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(build, range(6)))
    assert all(np.array_equal(build(seed), each) for seed, each in enumerate(together))


PLANT = """
import os
import gymnasium as gym
import numpy as np

PAY = 1.0
PID = os.getpid()

class Plant(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)
    gain = 1.0

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert PID == os.getpid()
        return np.zeros(1, np.float32), PAY * self.gain, True, False, {}
"""
ASSIGNS = """
import plant
from sb3_frl import FedPG

class Own(plant.Plant):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * BONUS, *rest

step = Own.step
for workers in (1, 2):
    for env in ([Own(), Own()], lambda: Own()):
        BONUS, plant.PAY, plant.Plant.gain = 1.0, 3.0, 1.0
        model = FedPG("MlpPolicy", env, n_agents=2, aggregator="fedavg", batch_size=2, n_rounds=1, n_workers=workers)
        assert model.learn().ep_info_buffer[-1]["r"] == 3
        BONUS = 5.0
        assert model.learn().ep_info_buffer[-1]["r"] == 15
        plant.Plant.gain = 2.0
        assert model.learn().ep_info_buffer[-1]["r"] == 30
        assert model.evaluate_sites(1).tolist() == [30, 30]
        model.close()
assert Own.step is step
"""


def test_envs_see_what_a_script_assigns_wherever_they_run(tmp_path):
    (tmp_path / "plant.py").write_text(PLANT)
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.append({str(tmp_path)!r})" + ASSIGNS], check=True)
