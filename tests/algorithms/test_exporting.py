"""Exported files act as ``predict`` does, on batches of another size than they were traced with."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from helpers import Blocked, Guess, small, trained_under_vec_normalize, with_scaling
from sb3_contrib import QRDQN, TQC, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3

from sb3_frl import EnsembleVotingPolicy, as_module, export
from sb3_frl.ensemble import torch_votes, votes
from sb3_frl.policies import MlpPolicy
from sb3_frl.sources.normalizers import statistics_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
BOX, CHOICE = spaces.Box(np.float32([-1, -0.5]), np.float32([1, 3])), spaces.Discrete(4)
DICT = spaces.Dict({"a": spaces.Box(-1, 1, (2,)), "b": spaces.Discrete(3)})


class Own(MlpPolicy):
    def _predict(self, observation, deterministic=False):
        return super()._predict(-observation, deterministic)


def stirred(model):
    """New networks give almost one action everywhere."""
    for parameter in model.policy.parameters():
        parameter.data += 0.4 * th.randn(parameter.shape)
    return model


def ours(space, observations=None, env=Guess, **options):
    policy = options.pop("policy", "MlpPolicy" if observations is None else "MultiInputPolicy")
    return stirred(with_scaling(small(env(space, observations), policy, **options)))


def stock(algorithm, space, observations=None, use_sde=False, **options):
    name, extra = list(algorithm.policy_aliases)[-1 if observations else 0], {"use_sde": True} if use_sde else {}
    return stirred(algorithm(name, Guess(space, observations), policy_kwargs={"net_arch": [8], **options}, **extra))


def with_an_abstainer(model):
    model.policies[0].action_net.weight.data.fill_(np.nan)
    return model


def mixed():
    recurrent = [stock(RecurrentPPO, CHOICE, DICT, lstm_hidden_size=3, n_lstm_layers=count) for count in (2, 1)]
    others = [stock(algorithm, CHOICE, DICT) for algorithm in (DQN, QRDQN, MaskablePPO)]
    return EnsembleVotingPolicy([*recurrent, *others, ours(CHOICE, DICT)])


MODELS = {
    "mixed": mixed,
    "dict": lambda: ours(spaces.Box(-1, 1, (1,)), DICT),
    "median": lambda: ours(BOX, n_groups=5),
    "abstainer": lambda: with_an_abstainer(ours(BOX, n_groups=3)),
    "trimmed": lambda: with_an_abstainer(ours(BOX, n_groups=6, vote="trimmed_mean")),
    "start": lambda: with_an_abstainer(ours(spaces.MultiDiscrete([2, 3], start=[-1, 4]), env=Blocked, n_groups=4)),
    "binary": lambda: ours(spaces.MultiBinary(3), env=Blocked),
    "own": lambda: ours(spaces.Discrete(3, start=2), policy=Own),
    "squashed": lambda: EnsembleVotingPolicy([stock(each, BOX) for each in (SAC, TD3, TQC, CrossQ)], "mean"),
    "sde": lambda: stock(PPO, BOX, use_sde=True, squash_output=True),
    "normalized": trained_under_vec_normalize,
}


def loaded(model, kind):
    """A function of the inputs by name, which gives the list of outputs."""
    if kind == "onnx":
        export(model, "folder/policy.onnx")
        session = onnxruntime.InferenceSession("folder/policy.onnx", providers=["CPUExecutionProvider"])
        return lambda observation, **rest: session.run(
            None, (observation if isinstance(observation, dict) else {"observation": observation}) | rest
        )
    export(model, f"policy.{kind}")
    module = th.export.load("policy.pt2").module()

    def call(**inputs):
        outputs = module(*th.utils._pytree.tree_map(th.as_tensor, list(inputs.values())))
        return [each.detach().numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    return call


def batch(space, count, seed):
    batched = gym.vector.utils.batch_space(space, count)
    batched.seed(seed)
    return batched.sample()


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, "pt2") for name in MODELS), ("mixed", "onnx")],
)
def test_the_same_actions_as_predict(name, kind):
    th.manual_seed(0)
    model, generator = MODELS[name](), np.random.default_rng(0)
    run, normalize, seen = loaded(model, kind), statistics_of(model) or (lambda x: x), set()
    box = isinstance(model.action_space, spaces.Box)
    for count in (1, 50):
        inputs, state = {key: np.asarray(value) for key, value in as_module(model).example_inputs(count).items()}, None
        for step in range(3):
            inputs["observation"] = batch(model.observation_space, count, step)
            masks = {key: generator.random(value.shape) < 0.6 for key, value in inputs.items() if key == "action_masks"}
            expected, state = model.predict(normalize(inputs["observation"]), state, deterministic=True, **masks)
            actions, *after = run(**inputs | masks)
            assert actions.shape == expected.shape and actions.dtype == (np.float32 if box else np.int64)
            np.testing.assert_allclose(actions, expected, atol=1e-4)
            inputs |= {"state": after[0]} if after else {}
            seen |= set(actions.ravel().tolist())
    assert len(seen) > 1


@pytest.mark.parametrize("space", [CHOICE, spaces.Box(-1, 1, (1,))], ids=str)
def test_torchs_own_exporters_take_an_ensemble_and_a_policy(space):
    th.manual_seed(0)
    ensemble, states = ours(space, n_groups=3).policy, th.randn(30, 2)
    expected = ensemble.predict(states.numpy())[0]
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(th.export.export(ensemble, (0 * states,)).module()(states).detach(), expected, atol=1e-5)
    member, arguments = ensemble.members[0], {"deterministic": True}
    exported = th.export.export(member, (0 * states,), arguments).module()
    assert th.equal(exported(states, **arguments)[0], member(states, **arguments)[0])
    np.testing.assert_array_equal(ensemble.predict(states.numpy())[0], expected)


def test_refusals():
    for call, message in {
        lambda: export(small(), "policy.pt"): r"must end in \.pt2",
        lambda: export([small().policy], "policy.pt2"): "not a list",
        lambda: as_module(stock(PPO, CHOICE), action_masks=True): "takes no action masks",
        lambda: as_module(ours(CHOICE, env=Blocked))(th.zeros(1, 2)): "takes observation, action_masks",
        lambda: th.export.export(
            EnsembleVotingPolicy([stock(RecurrentPPO, CHOICE)]), (th.zeros(1, 2),)
        ): "sb3_frl.export",
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_the_geometric_median_survives_onnxs_optimiser(monkeypatch):
    """Some of the states have abstainers, and some an action that is the median."""

    class Median(th.nn.Module):
        def forward(self, actions, voting):
            return torch_votes.centre(actions, voting, 5, 2, "geometric_median", None)

    generator = np.random.default_rng(0)
    actions, voting = generator.normal(0.5, 1, (5, 300, 2)).clip(-1, 1), generator.random((5, 300)) < 0.7
    inputs, best = (th.tensor(actions), th.tensor(voting)), votes.centre(actions, voting, "geometric_median", None)
    least, own = ((np.linalg.norm(actions - x, axis=2) * voting).sum(axis=0) for x in (best, Median()(*inputs).numpy()))
    np.testing.assert_allclose(own, least, rtol=1e-4, atol=1e-9)
    monkeypatch.setattr(torch_votes, "_STEPS", 1)
    (exported,) = th.onnx.export(Median().eval(), inputs, verbose=False)(*inputs)
    np.testing.assert_allclose(exported, Median()(*inputs), atol=1e-6)
