"""Users' rules, pre-aggregators and attacks, on top-level imports alone."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import federated, small, weights
from stable_baselines3 import SAC

from sb3_frl import (
    Attack,
    FedPG,
    Outcome,
    PreAggregator,
    Rule,
    aggregate,
    evaluate,
    register_aggregator,
    register_attack,
    sweep,
)

EXAMPLES = {
    "reputation_rule": {"aggregator": "reputation", "attack": "adaptive"},
    "validating_rule": {"aggregator": "validated", "attack": "adaptive"},
    "sleeper_attack": {"aggregator": "fedavg", "attack": "sleeper", "attack_kwargs": {"patience": 1}},
}
CONDITIONS = [{}, {"n_groups": 2}, {"participation": 0.5}]


@pytest.fixture(autouse=True, scope="module")
def examples():
    for name in EXAMPLES:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("condition", CONDITIONS, ids=str)
def test_the_examples_resume_exactly(name, condition):
    options = EXAMPLES[name] | condition | {"n_agents": 8, "n_byzantine": 3}
    small(**options).learn().save("model")
    assert np.array_equal(weights(FedPG.load("model").learn()), weights(small(**options, n_rounds=4).learn()))


def test_the_examples_score_in_a_sweep_as_they_do_alone():
    settings = {"n_rounds": 3, "n_agents": 6, "batch_size": 4}
    rows = sweep({"env": "CartPole-v1", "seeds": 2, "set": settings, "grid": {"case": EXAMPLES}}, "out", n_workers=1)
    assert len(rows) == 6
    for row in rows:
        model = FedPG("MlpPolicy", "CartPole-v1", seed=row["seed"], **settings, **EXAMPLES[row["case"]]).learn()
        assert (row["test_reward"], row["timesteps"]) == (evaluate(model), model.num_timesteps)


@pytest.mark.parametrize("attack", ["adaptive", "nan", "sign_flip"])
@pytest.mark.parametrize("condition", CONDITIONS, ids=str)
def test_a_reputation_follows_its_agent_and_no_probe_moves_it(attack, condition):
    model = small(aggregator="reputation", attack=attack, n_agents=10, n_rounds=1, **condition)
    expected = np.ones((len(model.groups), 10))
    for _ in range(4):
        for group in model.learn().last_report.groups:
            centre = np.median(group.rows[~group.screened], axis=0)
            for agent, row, age, screened in zip(group.agents, group.rows, group.ages, group.screened, strict=True):
                if not age and not screened:
                    expected[group.group, agent] = 0.9 * expected[group.group, agent] + 0.1 * (row @ centre >= 0)
            say = expected[group.group, group.agents] ** 4 * ~group.screened
            np.testing.assert_allclose(group.weights, say / say.sum())
    assert attack != "sign_flip" or expected.min() < 1


def test_a_rule_sees_ids_round_group_and_parameters():
    seen = []

    def spy(rows, context):
        seen.append((context.round, context.group, context.agents.tolist(), context.parameters, rows))
        return rows.mean(axis=0)

    model = small(aggregator=["arc", spy], attack="nan", placement=[1, 4], n_agents=8, n_groups=2, n_rounds=1).learn()
    sent = model.broadcast()
    model.learn()
    for (round_, group, agents, parameters, rows), members in zip(seen[2:], model.groups, strict=True):
        assert (round_, agents, len(rows)) == (1, [a for a in members if a not in (1, 4)], len(agents))
        assert np.array_equal(parameters, sent[group].parameters)
    with pytest.raises(ValueError, match="no row is one agent's"):
        small(aggregator=["bucketing", spy]).learn()


@pytest.mark.parametrize("make", [small, federated])
def test_a_rule_plays_candidates_in_the_servers_env_and_only_its_real_call_counts(make):
    scores = []

    class Playing(Rule):
        def __call__(self, rows, context):
            left = np.zeros_like(context.parameters)
            scores.append((context.play(left, 3), context.play(left, 3), context.play(left + np.nan)))
            return np.median(rows, axis=0)

    model = make(aggregator=Playing, attack="ipm", server_env=lambda: gym.make("CartPole-v1", max_episode_steps=4))
    group = model.learn().last_report.groups[0]
    assert len(scores) > 10
    assert set(scores) == {(4, 4, -np.inf)}
    assert group.step.n_steps == 2 * 3 * 4


def test_a_stage_that_keeps_state_on_itself_is_not_moved_by_probes_or_by_other_models():
    class Counting(Rule):
        calls = 0

        def __call__(self, rows, context):
            self.calls += 1
            return Outcome(rows[0], weights=np.full(len(rows), self.calls))

    register_aggregator("counting", Counting())
    for _ in range(2):
        report = small(aggregator="counting", attack="adaptive", n_groups=2).learn().last_report
        assert [group.weights[0] for group in report.groups] == [2, 2]


def test_a_pre_aggregator_has_options_and_state_of_its_own():
    @register_aggregator("running_sum")
    class RunningSum(PreAggregator):
        def __init__(self, gain=1.0):
            self.gain = gain

        def __call__(self, rows, context):
            total = context.state.get("total", 0) + self.gain * rows
            return Outcome(total, state={"total": total})

    assert aggregate(np.ones((3, 2)), ["running_sum", "median"], gain=5).tolist() == [5, 5]
    model = small(aggregator=["running_sum", "centered_clipping"], n_rounds=1)
    rows = [model.learn().last_report.groups[0].rows for _ in range(2)]
    assert np.array_equal(model.server.groups[0].rule_states[0]["total"], rows[0] + rows[1])


@pytest.mark.parametrize("make", [small, federated, lambda **options: federated(SAC, **options)])
def test_an_attack_gets_a_policy_and_the_gradient_of_its_own_loss(make):
    checked = []

    def attack(view):
        def loss():
            return sum((parameter**3).sum() for name, parameter in view.policy.named_parameters() if "bias" in name)

        gradient = view.gradient(loss())
        checked.append(np.count_nonzero(gradient))
        np.testing.assert_allclose(gradient[gradient != 0], 3 * view.parameters[gradient != 0] ** 2, rtol=1e-5)
        with th.no_grad():
            next(view.policy.parameters()).zero_()
        return view.own

    assert np.array_equal(weights(make(attack=attack).learn()), weights(make().learn()))
    assert checked[-1] > 0


def test_an_attack_sees_all_groups_as_they_were_and_its_state_lasts_for_one_run():
    seen = []

    class Planner(Attack):
        def __init__(self):
            self.calls = 0

        def forge(self, view):
            self.calls += 1
            view.state["calls"] = view.state.get("calls", 0) + 1
            assert all(np.abs(other.known).max() < 1e6 for other in view.groups)
            attackers = [other.attackers.tolist() for other in view.groups]
            seen.append((view.round, view.group, self.calls, view.state["calls"], attackers))
            return view.own + 1e9

    register_attack("planner", Planner())
    groups = small(n_agents=9, n_groups=3).groups
    for _ in range(2):
        seen.clear()
        small(n_agents=9, n_groups=3, attack="planner", placement=[groups[0][1], groups[2][0]]).learn()
        attackers = [[groups[0][1]], [], [groups[2][0]]]
        assert seen == [(calls // 2, 2 * (calls % 2), calls + 1, calls + 1, attackers) for calls in range(4)]


class Idle(Attack):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": dict}, "is no aggregator"),
        ({"attack": Idle}, "must define forge"),
        ({"aggregator": lambda rows: Outcome(rows[0], weights=[1])}, "one weight for each"),
        ({"aggregator": lambda rows: Outcome(rows[0], state={"a": object()})}, "arrays of numbers"),
        ({"aggregator": lambda rows, context: context.server_update}, "needs_server_update"),
        ({"attack": lambda view: view.state.setdefault("a", {1}) and view.own}, "A set cannot be saved"),
    ],
)
def test_a_faulty_plug_in_is_told_what_to_change(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options).learn().save("model")
