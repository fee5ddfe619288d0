import logging
import math

import numpy as np
import pytest
from helpers import FIXTURES, federated, small
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_frl import FedPG, Outcome, Reply, Rule
from sb3_frl.aggregators import make_pipeline
from sb3_frl.aggregators.base import Round
from sb3_frl.federation.trust import Trust


class Without(Rule):
    """Leaves out the agents in `unwanted`."""

    def __init__(self, unwanted):
        self.unwanted = unwanted

    def __call__(self, rows, context):
        kept = ~np.isin(context.agents, self.unwanted)
        return Outcome(rows[kept].sum(axis=0), 7.0 * kept)


def column(model, key):
    return [site[key] for site in model.health()]


def suspects(model):
    return [site["agent"] for site in model.health() if site["suspect"]]


def by_hand(model, n_rounds, sends):
    """`sends(agent, round)` gives the size of an agent's update, or None if it is absent."""
    generator = np.random.default_rng(0)
    for _ in range(n_rounds):
        for sent in model.broadcast():
            for agent in sent.agents:
                if (size := sends(agent, sent.round)) is not None:
                    update = size * generator.normal(size=sent.parameters.shape)
                    model.submit(Reply(agent, sent.round, update, 5, np.array([float(agent)]), np.array([5])))
        model.finish_round()
    return model


def test_an_agent_that_is_left_out_is_named_once_and_can_recover(caplog):
    model = small(aggregator=Without([4]), n_rounds=8).learn()
    assert column(model, "trust") == pytest.approx([1, 1, 1, 1, 0.9**8, 1])
    assert not suspects(model) and not caplog.records
    model.learn()
    assert suspects(model) == [4]
    assert [(r.levelno, r.getMessage()[:27]) for r in caplog.records] == [
        (logging.WARNING, "Round 8: agent 4 is suspect")
    ]
    model.server.groups[0].pipeline.rule.unwanted, before = list(range(6)), column(model, "trust")
    with pytest.warns(UserWarning, match="kept no update"):
        assert column(model.learn(), "trust") == before
    model.server.groups[0].pipeline.rule.unwanted = []
    assert 0.4 < column(model.learn(), "trust")[4] < 0.7 and suspects(model) == [4]
    assert column(model, "suspect_rounds") == [0, 0, 0, 0, 24, 0]
    assert not suspects(model.learn()) and 24 <= column(model, "suspect_rounds")[4] < 32


@pytest.mark.parametrize(
    "rule",
    ["median", "trimmed_mean", "meamed", "geometric_median", "centered_clipping", "fedpg_br", ["arc", "median"]],
    ids=str,
)
def test_rules_name_the_agents_with_wild_updates_without_a_simulated_attack(rule):
    model = small(aggregator=rule, n_agents=20, n_groups=2, participation=0.8, server_step="plain")
    assert suspects(by_hand(model, 30, lambda agent, _: 50 if agent in (3, 4, 17) else 1)) == [3, 4, 17]
    assert column(model, "agent") == column(model, "mean_return") == list(range(20))
    assert sum(column(model, "replies")) == 30 * 16 and not any(column(model, "missed"))


@pytest.mark.parametrize("rule", ["fedavg", "krum", ["nnm", "median"], lambda rows: rows.mean(axis=0)])
def test_screening_makes_suspect_under_a_rule_that_cannot_tell(rule):
    model = by_hand(small(aggregator=rule, n_agents=12), 12, lambda agent, _: math.nan if agent == 2 else 1)
    assert suspects(model) == [2] and column(model, "screened")[:3] == [0, 0, 12]
    assert math.isnan(column(model, "trust")[0]) != isinstance(rule, str)


def test_absence_shows_and_is_not_held_against_an_agent(tmp_path):
    model = small(aggregator=Without([]), tensorboard_log=tmp_path)
    by_hand(model, 20, lambda agent, round_: None if agent == 1 or (agent == 2 and round_ % 4) else 1)
    assert column(model, "missed") == [0, 20, 15, 0, 0, 0] and column(model, "replies") == [20, 0, 5, 20, 20, 20]
    assert column(model, "trust") == [1, math.nan, 1, 1, 1, 1] and not suspects(model)
    events = EventAccumulator(model.run_log.folder).Reload()
    last = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"] if "agent_" in tag}
    assert last == {"missed/agent_1": 1, "missed/agent_2": 0.75} | {f"trust/agent_{k}": 1 for k in (0, 2, 3, 4, 5)}


def test_attackers_whom_the_rule_uses_keep_their_trust():
    assert column(small(aggregator="fedavg", attack="sign_flip", n_rounds=12).learn(), "trust") == [1] * 6


def test_federated_has_health_too():
    model = federated(aggregator="median", attack="random_noise", n_agents=4, n_rounds=14, local_steps=1).learn()
    assert suspects(model) == model.byzantine


def test_health_is_saved_and_goes_on_as_if_it_had_not_been(tmp_path, caplog):
    model = small(aggregator="median", attack="random_noise", n_agents=12, n_groups=2, n_rounds=15).learn()
    model.save(tmp_path / "model")
    loaded = FedPG.load(tmp_path / "model")
    assert suspects(loaded) and loaded.health() == model.health()
    caplog.clear()
    assert loaded.learn().health() == model.learn().health()
    assert not any(f"agent {agent} is" in caplog.text for agent in model.byzantine)
    assert not suspects(FedPG.load(tmp_path / "model", aggregator="fedavg"))
    assert set(column(FedPG.load(FIXTURES / "format1_fedpg.zip"), "trust")) == {math.nan}


def test_only_the_servers_real_call_asks_for_shares():
    asked = []

    class Counting(Rule):
        def __call__(self, rows, context):
            return np.median(rows, axis=0)

        def shares(self, rows, update, context):
            asked.append(context.round)
            return np.ones(len(rows))

    small(aggregator=Counting(), attack="shejwalkar").learn()
    assert asked == [0, 1]


@pytest.mark.parametrize("rule", ["median", "trimmed_mean", "meamed", ["bucketing", "median"]], ids=str)
@pytest.mark.parametrize("n", [9, 10])
def test_a_share_is_how_far_the_aggregate_follows_the_row(rule, n):
    pipeline, rows = make_pipeline(rule, {"max_byzantine": 2}), np.random.default_rng(n).normal(size=(n, 40))
    result = pipeline(rows, Round(), explain=True)
    nudged = [pipeline(rows + 1e-8 * np.eye(n)[:, [i]], Round()).update for i in range(n)]
    np.testing.assert_allclose(result.shares, (nudged - result.update).sum(axis=1) / 1e-8, atol=1e-4)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.floats(width=32), min_size=5, max_size=5), min_size=1, max_size=30))
def test_whatever_the_weights_trust_is_in_range_and_most_agents_have_it(rounds):
    trust = Trust(5)
    for shares in [[1.0] * 5, *rounds]:
        trust.note(np.array(shares), np.zeros(5, bool), slice(None), np.arange(5))
    assert ((trust.values >= 0) & (trust.values <= 1)).all()
    assert np.count_nonzero(trust.values > 0.999) >= 3
