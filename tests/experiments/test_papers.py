"""The papers' configs keep the papers' definitions, whatever our own defaults are."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from sb3_frl import FedPG
from sb3_frl.attacks.search import walk

#: Where the tensors of the 4-16-16-2 network begin.
STARTS = [64, 80, 336, 352, 384]


def first_round(config="fan2021", **settings):
    return (
        FedPG.from_config(config, "CartPole-v1", seed=0, n_rounds=1, n_workers=1, **settings)
        .learn()
        .last_report.groups[0]
    )


def honest_and_forged(attack, **settings):
    attacked = first_round(attack=attack, **settings)
    return (np.split(report.rows[attacked.attackers], STARTS, axis=1) for report in (first_round(), attacked))


def test_fans_noise_follows_each_tensors_range_and_a_variance_still_asks_for_fangs():
    pairs = zip(*honest_and_forged("random_noise"), strict=True)
    draws = np.hstack([(forged - own) / (3 * np.ptp(own, axis=1, keepdims=True)) for own, forged in pairs])
    assert 0.99 < np.abs(draws).max() <= 1
    assert draws.var() == pytest.approx(1 / 3, rel=0.1)
    _, forged = honest_and_forged("random_noise", attack_kwargs={"variance": 4})
    assert np.hstack(forged).var() == pytest.approx(4, rel=0.1)


def test_fans_variance_attack_works_on_each_tensor():
    for own, forged in zip(*honest_and_forged("variance"), strict=True):
        assert np.linalg.norm(forged - own.mean(axis=0), axis=1) == pytest.approx([1.5 * pdist(own).max()] * 3)


@pytest.mark.parametrize("config", ["fan2021", "fang2025"])
def test_the_papers_rules_get_the_papers_server_steps(config):
    plain = ["fedavg", "trimmed_mean", "median", "geometric_median", "flame"]
    for rule, step in (dict.fromkeys(plain, "plain") | {"fedpg_br": "scsg"}).items():
        implied, named = (
            FedPG.from_config(config, "CartPole-v1", seed=0, n_rounds=1, n_workers=1, aggregator=rule, **more).learn()
            for more in ({}, {"server_step": step})
        )
        assert implied.num_timesteps == named.num_timesteps
        assert np.array_equal(implied.policy.parameters_to_vector(), named.policy.parameters_to_vector())


def test_the_papers_walk_on_a_case_worked_by_hand():
    def end(start, moves, keep_best=False):  # the most harm is at 10
        return walk(SimpleNamespace(oracle=float), float, lambda x: 100 - abs(x - 10), 9, moves, start, keep_best)

    assert [end(0, moves) for moves in (1, 2, 3)] == [9, 12, 11]
    assert (end(0, 3, keep_best=True), end(9, 2)) == (9, 15)
