"""Action masks in training, testing and votes. sb3-contrib is the reference."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Blocked, Guess, federated, small, with_scaling
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

from sb3_frl import EnsembleVotingPolicy, TooFewAgentsError, evaluate, evaluate_ensemble, rng
from sb3_frl.envs.heating import Heating
from sb3_frl.methods.base import Job

TINY = {"net_arch": [8]}


@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str)
def test_the_gradient_is_that_of_the_masked_distribution(space):
    model = with_scaling(small(Blocked(space), n_agents=1))
    program, (sent,), policy = model.environment.sites.program, model.broadcast(), model.policy
    episodes = program.weighted_episodes(Job(sent, (0,), {}))
    tape = episodes.tape
    features = policy.extract_features(th.as_tensor(tape.observations))
    logits = policy.action_net(policy.mlp_extractor.forward_actor(features))
    if isinstance(space, spaces.MultiBinary):
        logits = th.stack([0 * logits, logits], dim=2).flatten(1)
    law = make_masked_proba_distribution(space).proba_distribution(logits)
    law.apply_masking(tape.masks)
    log_probs = law.log_prob(th.as_tensor(tape.actions).squeeze(1))
    objective = log_probs @ th.as_tensor(episodes.values[tape.times, tape.episodes])
    expected = th.cat([part.flatten() for part in th.autograd.grad(objective, model.learners[0].flat.tensors)])
    assert not tape.masks.all() and expected.abs().max() > 0.01
    np.testing.assert_allclose(program.engine.gradients(sent.parameters, episodes)[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (lambda: Blocked(spaces.Discrete(4, start=-1)), {"attack": "random_action", "server_step": "scsg"}),
        (lambda: Blocked(spaces.MultiBinary(3)), {"n_groups": 2}),
        ([Blocked, Guess, Blocked], {}),
        (VecCheckNan(DummyVecEnv([Blocked] * 3)), {"n_agents": 2}),
    ],
)
def test_fedpg_never_takes_a_forbidden_action(env, options):
    model = small(env, **options).learn()
    assert not model.faults and np.isfinite(model.evaluate_sites(3)).all()
    assert np.isfinite(model.personalize(1, n_episodes=2, agents=[0])[0].personalization.tuned_return)


def test_evaluate_counts_as_sb3_contrib_does():
    for model in (small(Blocked), MaskablePPO("MlpPolicy", Blocked(), policy_kwargs=TINY, seed=0)):
        venv = DummyVecEnv([Blocked] * 2)
        venv.seed(rng.seed(0, "test"))
        assert evaluate_policy(model, venv, warn=False)[0] == pytest.approx(evaluate(model, venv))


@pytest.mark.parametrize("with_contrib", [False, True])
def test_the_vote_is_among_the_allowed_actions(with_contrib):
    env, generator = Blocked(spaces.Discrete(4)), np.random.default_rng(0)
    members = [small(env, seed=seed) for seed in range(3)] + [PPO("MlpPolicy", env, policy_kwargs=TINY, seed=0)]
    members += [MaskablePPO("MlpPolicy", env, policy_kwargs=TINY, seed=1)] * with_contrib
    states, masks = generator.uniform(-1, 1, (60, 2)), generator.random((60, 4)) < 0.5
    masks[np.arange(60), generator.integers(4, size=60)] = True
    chosen = np.array(
        [m.predict(states, deterministic=True, **{} if type(m) is PPO else {"action_masks": masks})[0] for m in members]
    )
    counts = np.where(masks, (chosen[..., None] == np.arange(4)).sum(axis=0), -1)
    ensemble = EnsembleVotingPolicy(members)
    actions, tolerance, _ = ensemble.certify(states, action_masks=masks)
    assert (actions == counts.argmax(axis=1)).all() and (
        ensemble.predict(states, action_masks=masks)[0] == actions
    ).all()
    assert (tolerance[masks.sum(axis=1) == 1] == len(members)).all()
    assert ensemble.predict(states[0], action_masks=masks[0])[0] == actions[0]
    assert evaluate_ensemble(
        EnsembleVotingPolicy([m for m in members if type(m) is not PPO]), Blocked(env.action_space)
    )
    for member in ensemble.members:
        for parameter in member.parameters():
            parameter.data.fill_(np.nan)
    assert masks[np.arange(60), ensemble.predict(states, action_masks=masks)[0]].all()


def test_bad_masks_name_the_cause():
    class Short(Blocked):
        def action_masks(self):
            return [True]

    with pytest.raises(TooFewAgentsError, match="3 booleans"):
        small(Short).learn()

    class Broken(Blocked):
        def action_masks(self):
            return [True] if self.t == 2 and self.armed else super().action_masks()

    Broken.armed = False
    model = small([Blocked(), Broken(), Blocked()], n_rounds=1)
    Broken.armed = True
    assert [fault.agent for _, fault in model.learn().faults] == [1]
    with pytest.raises(ValueError, match="MaskablePPO"):
        federated().predict(np.zeros(4), action_masks=np.ones(2))


def test_the_kernels_do_not_take_an_env_with_masks():
    env = Heating()
    env.action_masks = list
    with pytest.raises(ValueError, match="action masks"):
        small(env, engine="compiled")
