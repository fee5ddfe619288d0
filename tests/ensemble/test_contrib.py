"""sb3-contrib's policies as members: their votes, their state, and their files."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Blocked, Guess
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_frl import EnsembleVotingPolicy, Federated, evaluate, rng

BOX = spaces.Box(1, 4, (1,))
CASES = {
    TQC: (BOX, {"n_quantiles": 5}),
    CrossQ: (BOX, {"batch_norm_eps": 0.5}),
    TRPO: (spaces.Box(-1, 1, (1,)), {}),
    QRDQN: (spaces.Discrete(2), {"n_quantiles": 5}),
    MaskablePPO: (spaces.Discrete(2), {}),
    RecurrentPPO: (spaces.Box(-1, 1, (1,)), {"lstm_hidden_size": 4, "n_lstm_layers": 2, "enable_critic_lstm": False}),
}


@pytest.mark.parametrize("algorithm", CASES)
def test_the_vote_is_the_median_of_the_members_own_actions(algorithm):
    (space, options), name = CASES[algorithm], next(iter(algorithm.policy_aliases))
    members = [algorithm(name, Guess(space), policy_kwargs={"net_arch": [8], **options}, seed=k) for k in range(3)]
    for member in members:
        member.policy.set_training_mode(True)
    EnsembleVotingPolicy(members).save("ensemble")
    ensembles = [EnsembleVotingPolicy(members), EnsembleVotingPolicy.load("ensemble")]
    players, generator = [*ensembles, *members], np.random.default_rng(0)
    states = [None] * len(players)
    for _ in range(4):
        seen, starts = generator.uniform(-3, 3, (20, 2)), generator.random(20) < 0.3
        results = [player.predict(seen, state, starts, True) for player, state in zip(players, states, strict=True)]
        actions, states = zip(*results, strict=True)
        np.testing.assert_allclose(actions[:2], [np.median(actions[2:], axis=0)] * 2, atol=1e-6)
    assert np.ptp(actions[0]) > 0
    with th.no_grad():
        next(members[0].policy.parameters()).fill_(np.nan)
    assert np.isfinite([evaluate(player, Guess(space), 1) for player in (members[0], ensembles[0])]).all()


@pytest.mark.parametrize("name", ["RecurrentPPO", "MaskablePPO"])
def test_a_federated_ensemble_and_its_personal_policies_keep_state_and_masks(name):
    env, policy = (Blocked, "MlpPolicy") if name == "MaskablePPO" else (Guess, "MlpLstmPolicy")
    arguments = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
    network = {"net_arch": [8]} | ({} if name == "MaskablePPO" else {"lstm_hidden_size": 4})
    options = {"n_agents": 3, "n_groups": 3, "n_rounds": 1, "n_workers": 1, "seed": 0, "policy_kwargs": network}
    model = Federated(policy, env, name, arguments, local_steps=8, **options).learn()
    venv = make_vec_env(env, 2)
    venv.seed(rng.seed(0, "test"))
    reference = evaluate_policy if name == "RecurrentPPO" else evaluate_with_masks
    assert reference(model, venv, 2)[0] == pytest.approx(evaluate(model, venv, 2))
    (policy,) = model.personalize(1, n_episodes=1, agents=[0])
    assert np.isfinite([*policy.personalization, *model.evaluate_sites(1)]).all() and not model.faults
