import numpy as np
import pytest
from helpers import small, weights

from sb3_frl.federation.messages import Reply

SITES = np.linspace(0, 1000, 9)


def play(model, level, lie=0.0, n_liars=4, n_rounds=1):
    """Sites differ far more than their returns vary, and some of the nine add a lie. Says whether it went back."""
    went_back = False
    for _ in range(n_rounds):
        (sent,) = model.broadcast()
        generator = np.random.default_rng(sent.round)
        for agent in sent.agents:
            returns = SITES[agent] + level + lie * (agent < n_liars) + generator.normal(size=4)
            model.submit(Reply(agent, sent.round, np.ones(len(sent.parameters)), 4, returns, np.ones(4)))
        went_back |= bool(model.finish_round()["server/went_back"])
    return went_back


@pytest.fixture
def model():
    return small(n_agents=9, server_step="guarded", aggregator="median", momentum=0, learning_rate=1)


def test_it_goes_back_to_the_best_rounds_and_halves_its_steps_whatever_a_minority_claims(model):
    start = weights(model)
    assert not play(model, 0, n_rounds=5)
    assert not play(model, 10, n_rounds=5)
    assert play(model, 0, lie=1e6)
    np.testing.assert_allclose(weights(model), start + 7, atol=1e-3)  # the mean of rounds 5 to 9
    assert not play(model, 10)
    np.testing.assert_allclose(weights(model), start + 7.5, atol=1e-3)


def test_a_third_of_liars_cannot_make_it_go_back(model):
    play(model, 0, lie=1e6, n_liars=3, n_rounds=5)
    assert not play(model, 0, lie=-1e6, n_liars=3, n_rounds=20)
    assert not play(model, 0, lie=np.nan, n_rounds=5)


def test_it_lets_go_of_the_best_parameters_when_the_task_has_become_harder(model):
    play(model, 0, n_rounds=5)
    assert play(model, -10)
    assert not play(model, -10, n_rounds=10)


def test_it_never_undoes_parameters_that_the_user_has_set(model):
    play(model, 0, n_rounds=5)
    model.policy.load_from_vector(weights(model) + 100)
    assert not play(model, -10)
