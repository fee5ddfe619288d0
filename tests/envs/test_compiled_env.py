"""Users' envs: the same in Python and in machine code, never stale, and with errors that point at the line."""

import enum
import inspect
import math
import pickle
import random
import types
from typing import ClassVar, NamedTuple

import gymnasium as gym
import numba
import numpy as np
import pytest
from compiled_helpers import Echo, Player, Stepper
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from helpers import federated, small
from scipy import stats
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from sb3_frl import CompiledEnv, wrappers
from sb3_frl.attacks.poison import Affine, Poison
from sb3_frl.errors import CompileError, NotCompilableError
from sb3_frl.kernels.simd import LANES
from sb3_frl.rollouts.episodes import EnvError
from sb3_frl.rollouts.tasks import as_task
from sb3_frl.sources.inspection import is_memoryless


class Band(NamedTuple):
    low: float
    high: float


class Mode(enum.IntEnum):
    IDLE = 0
    BUSY = 1


BAND, GAINS = Band(-2.0, 2.0), [0.5, 1.0, 1.5]


def within(x, band=BAND):
    return min(max(x, band.low), band.high)


@numba.njit
def square(x):
    return x * x


class Rooms(CompiledEnv):
    """Uses every kind of state, constant and call. Nothing in it is random."""

    observation_space = spaces.Box(-1e6, 1e6, (2, 3))
    action_space = spaces.Box(-1, 1, (3,))
    max_episode_steps = 30
    state_variables: ClassVar = {"heat": (float, 3), "t": int, "alarm": bool, "seen": (bool, (2, 2)), "total": float}
    leak, limit, strict = 0.1, 12, False
    prices = np.array([[1.0, 2.0], [3.0, 4.0]])
    order = (2, 0, 1)

    @property
    def mode(self):
        return Mode.BUSY if self.t % 3 else Mode.IDLE

    @staticmethod
    def penalty(x):
        return math.sqrt(1 + square(x))

    def price(self, column=0):
        return self.prices[self.t % len(self.prices), column]

    def on_reset(self):
        self.heat[:] = np.arange(3) / 7
        self.total = 1e9

    def on_step(self, action):
        for i, room in enumerate(self.order):
            self.heat[room] = within((1 - self.leak) * self.heat[room] + GAINS[i] * action[i])
        self.t += 1
        self.total += 0.25  # lost in float32
        self.seen[self.t % 2, int(action[0] > 0)] = True
        self.alarm = self.strict and self.heat.max() > 1
        return -self.penalty(self.heat.sum()) * self.price(column=-1) + (self.mode == Mode.BUSY), self.t >= self.limit

    def observe(self):
        return self.heat[0], self.heat[-1], self.total - 1e9, self.seen.sum(), self.alarm, self.price()


class ColdRooms(Rooms):
    leak = 0.5


def test_machine_code_equals_python_step_by_step_at_sites_that_differ():
    sites = [
        Rooms(),
        ColdRooms(limit=50, strict=True),
        Rooms(prices=[[5, 6, 7]] * 2 + [[1, 2, 3]], order=[1, 2], max_episode_steps=7),
        wrappers.Physics(Rooms(), leak=0.9),
    ]
    assert len({as_task(site).description.dynamics for site in sites}) == 1
    episodes, observations, actions, columns = Player(sites).play(7)
    for column in range(28):
        env, taken = sites[column // 7], actions[columns == column]
        first = env.reset()[0]
        following, rewards, terminated, truncated, _ = zip(*map(env.step, taken), strict=True)
        assert np.array_equal(np.reshape([first, *following[:-1]], (-1, 6)), observations[columns == column])
        assert np.array_equal(np.float32(rewards), episodes.values[: len(taken), column])
        assert np.logical_or(terminated, truncated).tolist() == [False] * (len(taken) - 1) + [True]
    assert episodes.by_agent(episodes.lengths)[:, 0].tolist() == [12, 30, 7, 12]


def test_a_poison_broadcasts_over_an_observation_of_two_axes():
    player, affine = Player([Rooms()]), Affine([1, 2, 3], [[10], [20]])
    first = player.play(1, poisons={0: Poison(observations=affine)})[1][0]
    np.testing.assert_allclose(first, affine(Rooms().reset()[0], None).ravel(), rtol=1e-6)


class Dice(CompiledEnv):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (5,)), spaces.Discrete(2)

    def on_reset(self):
        pass

    def on_step(self, action):
        return 0, False

    def observe(self):
        draw = self.np_random
        return [draw.uniform(1, 3), draw.normal(1, 2), draw.exponential(2), draw.integers(-1, 4), draw.poisson(3)]


def test_draws_have_numpys_laws_and_are_independent():
    stepper, env = Stepper(as_task(Dice()).description), Dice()
    ours = np.concatenate([stepper.reset(), *(stepper.step([0] * LANES)[0] for _ in range(8000 // LANES))])
    env.reset(seed=0)
    assert stats.ks_2samp(ours, [env.step(0)[0] for _ in range(8000)]).pvalue.min() > 1e-3
    neighbours = np.hstack([ours[LANES:], ours[:-LANES], ours[1 : 1 - LANES]])  # in time, and across lanes
    np.testing.assert_allclose(np.corrcoef(neighbours.T), np.eye(15), atol=0.05)


class Corridor(CompiledEnv):
    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2, start=1)
    state_variables: ClassVar = {"place": int}
    max_episode_steps = 20
    prizes = (0.0, 0.0, 0.0, 0.0, 1.0)
    stride = 1

    def on_reset(self):
        self.place = 0

    def on_step(self, action):
        self.place = max(0, self.place + self.stride * (2 * action - 3))
        return self.prizes[self.place] - 0.1 * float(self.place >= 0), self.place == 4

    def observe(self):
        return self.place


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("build", [Rooms, Dice, Corridor])
def test_it_is_an_ordinary_gymnasium_env(build):
    check_env(build())
    sb3_check_env(build())


def test_both_algorithms_train_on_it():
    model = small(Corridor, n_rounds=30, learning_rate=0.05).learn()
    assert model.engine_name == "compiled"
    assert model.predict(np.arange(4), deterministic=True)[0].tolist() == [2] * 4
    assert federated(env=Rooms).learn().num_timesteps == 2 * 3 * 32


@pytest.mark.parametrize(
    ("broken", "error", "message"),
    [({"prizes": [0, 0]}, IndexError, "out of"), ({"stride": 5, "prizes": [0] * 200}, ValueError, "not in")],
)
def test_an_env_that_raises_is_its_agents_error(broken, error, message):
    player = Player([Corridor(), Corridor(), Corridor(**broken), Corridor()])
    before = player.play(9, [0, 1, 3])[1]
    with pytest.raises(EnvError) as caught:
        player.play(9)
    assert caught.value.agent == 2
    assert isinstance(caught.value.__cause__, error)
    assert message in str(caught.value.__cause__)
    assert np.array_equal(player.play(9, [0, 1, 3])[1], before)


settings = types.ModuleType("settings")
settings.PAY, OFFSETS, SCALE = 1.0, np.zeros(2), 1.0


def scaled(x):
    return SCALE * x


def test_an_edit_never_reuses_stale_code(monkeypatch):
    class Pay(CompiledEnv):
        observation_space = action_space = spaces.Discrete(2)
        divisor = 1

        def on_reset(self):
            if 1 / self.divisor < 0:
                raise ValueError(f"divisor {self.divisor}")

        def on_step(self, action):
            return scaled(settings.PAY) + OFFSETS[1], True

        def observe(self):
            return 0

    player = Player([Pay(), Pay(divisor=0), Pay(divisor=-3)])
    for agent, cause in ((1, "ZeroDivisionError"), (2, "ValueError('divisor -3')")):
        with pytest.raises(EnvError) as caught:
            player.play(5, [0, agent])
        assert caught.value.agent == agent
        assert cause in repr(caught.value.__cause__)

    def digest():
        return as_task(Pay()).description.dynamics.digest

    digests = [digest()]
    for edit in (
        lambda: monkeypatch.setattr(settings, "PAY", 3.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda: monkeypatch.setitem(globals(), "OFFSETS", np.ones(2)),
        lambda: OFFSETS.fill(10),
        lambda: monkeypatch.setattr(scaled, "__code__", (lambda x: -SCALE * x).__code__),
        lambda: setattr(Pay, "observe", lambda self: 1),
    ):
        edit()
        digests.append(digest())
    assert len(set(digests)) == len(digests)
    episodes, seen, _, _ = player.play(1, [0])
    assert (episodes.returns.tolist(), seen.tolist()) == ([4], [[1]])


def lookup(x):
    return x + "1"  # here


class InAHelper(Corridor):
    def on_reset(self):
        self.place = lookup(3)


class Undeclared(Corridor):
    def on_reset(self):
        self.count = 0  # here


class Rounded(Corridor):
    def on_reset(self):
        self.place = 0
        self.place += 0.5  # here


class WritesATable(Corridor):
    def on_reset(self):
        self.prizes[0] = 1  # here


class Misspelt(Corridor):
    def on_reset(self):
        self.place = 0
        self.place = self.strides  # here


class GlobalDraw(Corridor):
    def on_reset(self):
        self.place = np.random.randint(2)  # here


class StandardDraw(Corridor):
    def on_reset(self):
        self.place = random.randrange(2)  # here


class Library(Corridor):
    def on_reset(self):
        self.place = 0
        self.place = int(stats.norm.cdf(1.0))  # here


class NoTermination(Corridor):
    def on_step(self, action):  # here
        return 1.0


class TooMany(Corridor):
    def observe(self):  # here
        return 1, 2


class Super(Corridor):
    def on_reset(self):
        super().on_reset()  # here


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (InAHelper, "No implementation"),
        (Undeclared, "state_variables"),
        (Rounded, "declared as int64"),
        (WritesATable, "read-only"),
        (Misspelt, "self.strides is not"),
        (GlobalDraw, "self.np_random"),
        (StandardDraw, "self.np_random"),
        (Library, "norm"),
        (NoTermination, r"\(reward, terminated\)"),
        (TooMany, "must return an int"),
        (Super, r"Parent.method\(self"),
    ],
)
def test_code_that_cannot_be_compiled_is_an_error_at_its_line(kind, words):
    lines, first = inspect.getsourcelines(lookup if kind is InAHelper else kind)
    number, line = next((first + i, line.strip()) for i, line in enumerate(lines) if "# here" in line)
    with pytest.raises(CompileError, match=words) as caught:
        small(kind)
    assert f'File "{__file__}", line {number}\n    {line}' in str(caught.value)
    assert len(str(caught.value)) < 700


def test_the_general_engine_runs_what_cannot_be_compiled():
    assert small(Super, engine="general").learn().num_timesteps > 0


def test_a_subclass_can_call_its_parents_method():
    class Doubled(Corridor):
        def on_step(self, action):
            reward, terminated = Corridor.on_step(self, action)
            return 2 * reward, terminated

    assert np.array_equal(
        *(factor * Player([env]).play(9)[0].returns for factor, env in ((2, Corridor()), (1, Doubled())))
    )


def test_an_env_with_a_step_of_its_own_is_left_to_python():
    class Logged(Corridor):
        def step(self, action):
            return super().step(action)

    patched = Corridor()
    patched.observe = lambda: 0
    for env in (Logged(), patched):
        with pytest.raises(NotCompilableError, match="of its own"):
            as_task(env)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Rooms(leek=1), "leak"),
        (lambda: Rooms(leak="high"), "must be a number"),
        (lambda: Rooms(limit=2.5), "default of type int"),
        (lambda: Rooms(prices=[1, 2]), "2-dimensional"),
        (lambda: Rooms(max_episode_steps=0).reset(), "at least 1"),
        (lambda: Echo(spaces.MultiBinary(2)).reset(), "action_space must be"),
        (lambda: type("Listed", (Corridor,), {"state_variables": ["place"]})().reset(), "must look like"),
        (lambda: CompiledEnv().reset(), "must define on_reset"),
        (lambda: Corridor().step(1), "reset"),
    ],
)
def test_bad_declarations_are_named(build, message):
    with pytest.raises((ValueError, TypeError, gym.error.ResetNeeded), match=message):
        build()


VISITS = []


class Logs(Corridor):
    def on_reset(self):
        VISITS.append(1)


class Learns(Corridor):
    def __init__(self):
        super().__init__()
        self.counts = np.zeros(5)

    def on_reset(self):
        self.counts[0] += 1


def test_agents_share_copies_only_if_the_code_shows_that_nothing_outlives_an_episode():
    assert all(is_memoryless(env) for env in (Corridor(), Dice(), pickle.loads(pickle.dumps(Corridor()))))
    assert not any(is_memoryless(kind()) for kind in (Logs, Learns, Undeclared, GlobalDraw, StandardDraw, Library))


def test_an_instance_that_cannot_be_copied_still_gets_the_error():
    class Counts(Learns):
        def observe(self):
            return int(self.counts[0]) % 5

    with pytest.raises(CompileError, match="read-only"):
        small(Counts())


def test_a_changed_constant_reaches_the_next_round():
    env = Corridor()
    model = small(env, n_rounds=1).learn()
    env.prizes = np.full(5, 100.1)
    (report,) = model.learn().last_report.groups
    assert np.array_equal(report.returns, 100 * report.lengths)
    assert model.engine_name == "compiled"


def test_a_factory_that_draws_its_constants_is_not_compiled():
    assert small(lambda: Rooms(leak=random.random())).engine_name == "general"


class Halving(Corridor):
    def on_step(self, action):
        return 2 ** (-action), True


class Counting(Corridor):
    def on_step(self, action):
        return (action > 0) + (action**2 > 1), True


@pytest.mark.parametrize(("kind", "words"), [(Halving, "power"), (Counting, "truth values")])
def test_arithmetic_that_would_differ_from_pythons_is_refused(kind, words):
    with pytest.raises(CompileError, match=words):
        small(kind)
