"""Sweeps over a user's rules, attacks and envs: no state passes between runs, and no edit goes unnoticed."""

import importlib
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest

from sb3_frl import FedPG, Outcome, Rule, register_aggregator, register_attack, register_wrapper, sweep
from sb3_frl.aggregators import AGGREGATORS
from sb3_frl.algorithms.named_wrappers import WRAPPERS
from sb3_frl.attacks import ATTACKS
from sb3_frl.experiments import isolation
from sb3_frl.experiments.fingerprints import Fingerprint, Inputs
from sb3_frl.experiments.store import Store

TINY = {"n_rounds": 2, "n_agents": 4, "batch_size": 2}
ENV = """
import gymnasium as gym
from pathlib import Path

RESETS = []

class Paying(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        RESETS.append(seed)
        return self.observation_space.low, {}

    def step(self, action):
        from prices.today import PRICE
        return self.observation_space.low, REWARD, True, False, {}

gym.register("Paying-v0", "paying:Paying", disable_env_checker=True)
"""


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    monkeypatch.setattr(AGGREGATORS, "custom", {})
    monkeypatch.setattr(ATTACKS, "custom", {})
    monkeypatch.setattr(WRAPPERS, "custom", {})
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())
    ids = set(gym.registry)
    yield
    for env_id in gym.registry.keys() - ids:
        del gym.registry[env_id]
    for name in ("paying", "prices", "prices.today"):
        sys.modules.pop(name, None)


def write(name, text):
    """Python takes a source for unchanged if its size and the second of its last change are the same."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    for cached in Path().rglob("*.pyc"):
        cached.unlink()


def paying(reward):
    write("paying.py", ENV.replace("REWARD", reward))
    write("prices/today.py", "PRICE = 1.0")
    importlib.invalidate_caches()
    importlib.import_module("paying")


def run(env="Paying-v0", out="out", seeds=1, **settings):
    file = {"env": env, "seeds": seeds, "set": TINY | settings, "curve_points": 1, "test_episodes": 2}
    rows = sweep(file, out, n_workers=1, progress_bar=False)
    assert [row["error"] for row in rows] == [None] * len(rows)
    return rows


def rewards(*arguments, **settings):
    return [row["test_reward"] for row in run(*arguments, **settings)]


@pytest.mark.parametrize("forks", [True, False])
def test_a_run_sees_no_state_of_a_module_from_another_run(forks, monkeypatch):
    monkeypatch.setattr(isolation, "CAN_FORK", forks and isolation.CAN_FORK)
    paying("float(len(RESETS))")
    first, second = rewards(seeds=2)
    assert first == second > 16
    assert sys.modules["paying"].RESETS == []


def test_a_run_sees_no_state_of_an_attack_or_of_the_global_generators():
    calls = []

    def sleeper(view):
        calls.append(1)
        assert len(calls) <= TINY["n_rounds"]
        return np.random.normal(size=view.honest.shape[1]) * 1e3

    register_attack("sleeper", sleeper)
    settings = {"attack": "sleeper", "aggregator": "fedavg", "learning_rate": 0.5}
    together, alone = run("CartPole-v1", seeds=3, **settings), run("CartPole-v1", "alone", seeds=[2], **settings)
    assert (together[2]["test_reward"], together[2]["timesteps"]) == (alone[0]["test_reward"], alone[0]["timesteps"])


def test_an_edit_to_an_env_its_imports_or_its_data_is_never_answered_by_an_old_result():
    paying("PRICE * float(Path('tariff.txt').read_text())")
    write("tariff.txt", "1")
    (first,) = run()
    assert first["test_reward"] == 1
    write("prices/today.py", "PRICE = 2.0")
    assert rewards() == [2]
    write("tariff.txt", "3")
    assert rewards() == [6]
    paying("-PRICE * float(Path('tariff.txt').read_text())")
    assert rewards() == [-3]
    write("prices/unused.py", "")
    write("tariff.txt", "1")
    paying("PRICE * float(Path('tariff.txt').read_text())")
    assert run() == [first]
    assert len(os.listdir("out/runs")) == 4


def test_idle_workers_do_not_bring_an_old_module_to_a_sweep_or_a_new_model(monkeypatch):
    def trained():
        model = FedPG("MlpPolicy", "Paying-v0", n_workers=2, **TINY).learn()
        model.close()
        return model.ep_info_buffer[-1]["r"]

    paying("1.0")
    assert trained() == 1
    paying("float(__import__('os').environ['PAY'])")
    monkeypatch.setenv("PAY", "2")
    importlib.reload(sys.modules["paying"])
    assert rewards() == [2]
    monkeypatch.setenv("PAY", "3")
    assert trained() == 3


def test_an_edit_during_a_sweep_does_not_mix_old_and_new_results():
    edit = "Path('prices/today.py').write_text('PRICE = 22.0')"
    paying(f"PRICE + 0 * (PRICE == 1 and any(Path('out/runs').iterdir()) and {edit})")
    assert rewards(seeds=2) == [22, 22]


def test_a_closures_value_and_an_envs_registration_count_but_another_rule_does_not():
    def scaled(factor):
        return lambda rows: factor * rows.mean(axis=0)

    def key():
        return run("Short-v0", aggregator="scaled")[0]["run"]

    gym.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=5)
    register_aggregator("scaled", scaled(1))
    first = key()
    register_aggregator("unpicklable", scaled(threading.Lock()))
    register_aggregator("scaled", scaled(1))
    assert key() == first
    register_aggregator("scaled", scaled(-1))
    second = key()
    gym.registry["Short-v0"].max_episode_steps = 4
    assert len({first, second, key()}) == 3
    with pytest.raises(ValueError, match="cannot send the aggregator 'unpicklable'"):
        run("Short-v0", aggregator="unpicklable")
    with pytest.raises(ValueError, match=r"Cell Short-v0: n_groups=9"):
        run("Short-v0", aggregator="scaled", n_groups=9)


def test_a_registered_wrapper_works_at_a_site_and_its_edit_is_noticed():
    def bonus(factor):
        class Bonus(gym.RewardWrapper):
            def __init__(self, env, size: float = 0.0):
                super().__init__(env)
                self.size = size

            def reward(self, reward):
                return reward + factor * self.size

        return Bonus

    sites = [{"count": 3}, {"env_wrapper": [{"Bonus": {"size": 4}}]}]
    with pytest.raises(ValueError, match="register_wrapper"):
        run("CartPole-v1", sites=sites)
    for factor in (1, 2):
        register_wrapper("Bonus", bonus(factor))
        assert rewards("CartPole-v1", sites=sites, horizon=2) == [2 + 2 * factor]
    FedPG.from_config(None, "CartPole-v1", sites=sites, horizon=2, n_workers=1).save("model")
    assert FedPG.load("model", n_workers=1).evaluate_sites(1).tolist() == [2, 2, 2, 18]
    with pytest.raises(ValueError, match="did you mean 'size'"):
        FedPG.from_config(None, "CartPole-v1", env_wrapper={"bonus": {"sise": 1}})
    for name, wrapper, message in [("Physics", bonus(1), "built-in"), ("f", lambda env: env, "subclass")]:
        with pytest.raises(ValueError, match=message):
            register_wrapper(name, wrapper)


def test_a_rule_class_or_instance_starts_each_run_afresh_and_counts_with_its_attributes():
    class Scaled(Rule):
        calls: ClassVar = []

        def __init__(self, factor=1.0):
            self.factor = factor

        def __call__(self, rows, context):
            self.calls.append(context.round)
            assert self.calls == sorted(self.calls)
            return Outcome(self.factor * rows.mean(axis=0))

    keys = set()
    for rule in (Scaled, Scaled(), Scaled(-1.0), Scaled()):
        register_aggregator("scaled", rule)
        keys.add(run("CartPole-v1", seeds=2, aggregator="scaled")[0]["run"])
    assert len(keys) == 3


@pytest.mark.skipif(not isolation.CAN_FORK, reason="without fork, each run has a new worker")
def test_a_compiled_env_is_compiled_once_for_all_runs_and_its_edit_is_noticed():
    source = """
import gymnasium as gym
from sb3_frl import CompiledEnv

class Paying(CompiledEnv):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    state_variables = {"x": float}

    def on_reset(self):
        self.x = 0.0

    def on_step(self, action):
        return 1.0, True

    def observe(self):
        return self.x

gym.register("Paying-v0", Paying, max_episode_steps=2)
"""
    write("paying.py", source)
    importlib.import_module("paying")

    def compiled_already(rows):
        assert sys.modules["sb3_frl.envs.scalar"]._COMPILED
        return rows.mean(axis=0)

    register_aggregator("compiled_already", compiled_already)  # these runs would compile nothing themselves
    assert rewards(seeds=2, aggregator="compiled_already", engine="general") == [1, 1]
    (stored, _) = Store("out").rows()
    write("paying.py", source.replace("1.0", "2.0"))
    assert list(Inputs().changes(stored["inputs"])) == ["module:paying"]


SCRIPT = """
import abc, dataclasses, enum, functools, numba, numpy as np, torch

class Mode(enum.Enum):
    ON = 1

SCALE, NAMES, WEIGHTS = 2.0, {"a", "b", "c", "d"}, torch.ones(3)

@numba.njit
def helper(x):
    return x + 3

@dataclasses.dataclass
class Base(abc.ABC):
    floor: float = 4.0

    @property
    def top(self):
        return 5.0

class Mine(Base):
    def __call__(self, rows, depth=6):
        return [helper(row) * SCALE * WEIGHTS + Mode.ON.value for row in rows if "x" not in NAMES | {"y", "z"}]

part = functools.partial(Mine(), extra=np.arange(7))
"""


def fingerprint(script):
    exec(script, scope := {"__name__": "__main__"})
    return Fingerprint(scope["part"]).digest


def test_a_fingerprint_is_the_same_in_another_process_and_changes_with_every_edit():
    show = "from sb3_frl.experiments.fingerprints import Fingerprint; print(Fingerprint(part).digest)"
    elsewhere = subprocess.run([sys.executable, "-c", f"# moved\n\n{SCRIPT}{show}"], capture_output=True, text=True)
    assert elsewhere.stdout.strip() == fingerprint(SCRIPT)
    edits = [("ON = 1", "ON = 0"), ("2.0", "0.0"), ('"d"', '"e"'), ("ones", "zeros"), ("+ 3", "- 3"), ("4.0", "0.0")]
    edits += [("5.0", "0.0"), ("=6", "=0"), ("(7)", "(8)"), ('"x" not', '"x"'), ("Mine()", "Mine(1.0)")]
    assert len({fingerprint(SCRIPT), *(fingerprint(SCRIPT.replace(*edit)) for edit in edits)}) == len(edits) + 1
