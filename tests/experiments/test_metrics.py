import math
import os
from pathlib import Path

import numpy as np
import pytest

from sb3_frl import FedPG, attack_success, evaluate, register_metric, sweep
from sb3_frl.experiments import metrics
from sb3_frl.experiments.store import Store

TINY = {"n_rounds": 3, "n_agents": 4, "batch_size": 2, "policy_kwargs": {"net_arch": [8]}}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(metrics.METRICS, "custom", {})


def run(env="CartPole-v1", settings=TINY, **keys):
    file = {"env": env, "set": settings, "test_episodes": 2, "curve_points": 3} | keys
    return sweep(file, "out", n_workers=1, progress_bar=False)


def test_site_rewards_are_those_of_evaluate_sites_without_the_poison():
    sites = [{"count": 3, "env_kwargs": {"g": 2}}, {"env_kwargs": {"g": 20}}]
    flipped = [sites[0], sites[1] | {"env_wrapper": "FlipReward"}]
    grid = {"sites": {"clean": {"sites": sites}, "flipped": {"sites": flipped}}}
    clean, poisoned = run(
        "Pendulum-v1", TINY | {"horizon": 9}, grid=grid, metrics=["worst_site", "Mean-Site"], keep_models=True
    )
    by_site = FedPG.load(Path("out", clean["model"])).evaluate_sites(2)
    assert (clean["worst_site"], clean["mean_site"]) == pytest.approx((by_site.min(), by_site.mean()))
    model = FedPG.load(Path("out", poisoned["model"]))
    assert poisoned["worst_site"] < poisoned["mean_site"] < 0 < model.evaluate_sites(2)[3]


def test_honest_sites_leaves_out_the_attackers():
    settings = TINY | {"horizon": 9, "sites": [{"count": 3}, {"env_kwargs": {"g": 20}}], "attack": "zero"}
    (row,) = run("Pendulum-v1", settings | {"placement": [1]}, metrics=["honest_sites"], keep_models=True)
    by_site = FedPG.load(Path("out", row["model"])).evaluate_sites(2)
    assert row["honest_sites"] == pytest.approx(by_site[[0, 2, 3]].mean())


def test_detection_counts_suspects_and_attack_success_has_a_control():
    backdoor = {"trigger": {1: 5.0}, "target": 1}
    attacks = {"none": {}, "nan": {"attack": "nan"}, "backdoor": {"attack": "backdoor", "attack_kwargs": backdoor}}
    names = ["detection_precision", "detection_recall", "false_alarms", "attack_success"]
    control = {"attack_success": backdoor | {"column": "control"}}
    settings = TINY | {"n_rounds": 12, "horizon": 5, "aggregator": "median"}
    rows = run(settings=settings, grid={"attack": attacks}, metrics=[*names, control], keep_models=True)
    assert [[row[name] for name in names] for row in rows[:2]] == [[None, None, 0, None], [1, 1, 0, None]]
    models = [FedPG.load(Path("out", row["model"])) for row in rows]
    assert [row["control"] for row in rows] == [attack_success(model, n_episodes=2, **backdoor) for model in models]
    assert rows[2]["attack_success"] == rows[2]["control"]


def test_detection_and_curve_metrics_on_a_case_worked_by_hand():
    class Model:
        n_agents, byzantine = 7, (0, 1, 2)

        def health(self):
            rounds = [9, 4, 0, 0, 0, 1, 2]
            return [{"agent": agent, "suspect": agent in (0, 6), "suspect_rounds": rounds[agent]} for agent in range(7)]

    curve = [{"round": r, "timesteps": 70 * r, "test_reward": x} for r, x in [(0, 0), (1, 480), (3, 20), (4, 500)]]

    def value(name, **options):
        context = metrics.RunContext("CartPole-v1", 0, 7, 1, curve)
        return metrics.measure(metrics.Choice(name, options), Model(), context).value

    names = ("detection_precision", "detection_recall", "false_alarms")
    assert [value(name) for name in names] == [1 / 2, 1 / 3, 1 / 4]
    assert [value(name, ever=True) for name in names] == [2 / 4, 2 / 3, 2 / 4]
    assert value("area_under_curve") == (240 + 500 + 260) / 4
    assert [value("steps_to_threshold", threshold=x) for x in (None, 0, 500, 501)] == [10, 0, 40, math.inf]


def test_another_vote_gives_what_training_with_it_gives():
    settings = TINY | {"n_groups": 4, "horizon": 9}
    grid = {"vote": ["geometric_median", "mean"]}
    median, mean = run("Pendulum-v1", settings, grid=grid, metrics={"other_vote": {"vote": "mean"}})
    assert median["other_vote"] == mean["test_reward"] != median["test_reward"]


def test_metrics_are_added_to_stored_runs_without_training_and_a_failure_loses_nothing():
    (first,) = run()
    assert "model" not in first
    (row,) = run(metrics=["area_under_curve"])
    (stored,) = Store("out").rows()
    untrained = FedPG("MlpPolicy", "CartPole-v1", seed=0, **TINY)
    assert stored["curve"][0] == {"round": 0, "timesteps": 0, "test_reward": evaluate(untrained, n_episodes=2)}
    assert row["area_under_curve"] == np.trapezoid([point["test_reward"] for point in stored["curve"]]) / 3
    assert row["seconds"] == first["seconds"]

    (kept,) = run(keep_models=True)
    assert evaluate(FedPG.load(Path("out", kept["model"])), n_episodes=2) == first["test_reward"]
    register_metric("was_loaded", lambda model: model.last_report is None)
    register_metric("mine", lambda model, scale=1: [scale])
    names = ["was_loaded", {"mine": {"scale": 2}}, "area_under_curve"]
    (failed,) = run(keep_models=True, metrics=names)
    assert failed["error"] == "The metric mine failed: TypeError: it must return one number or None, not [2]"
    assert (failed["was_loaded"], failed["test_reward"]) == (1, first["test_reward"])
    register_metric("mine", lambda model, context, scale=1: scale * model.num_rounds + len(context.curve))
    (mended,) = run(keep_models=True, metrics=names)
    assert (mended["mine"], mended["error"], mended["area_under_curve"]) == (10, None, row["area_under_curve"])

    Path("out", kept["model"]).write_bytes(b"cut short")
    (damaged,) = run(keep_models=True, metrics="worst_site")
    assert (damaged["test_reward"], "truncated" in damaged["error"]) == (first["test_reward"], True)
    assert os.listdir("out/runs") == [f"{first['run']}.json"]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["worst_sight"], "did you mean 'worst_site'"),
        ([{"steps_to_threshold": {"treshold": 1}}], "did you mean 'threshold'"),
        (["steps_to_threshold"], "no reward_threshold"),
        ([{"attack_success": {"trigger": {7: 1}}}], "from 0 to 2"),
        (["worst_site", "worst_site"], "twice"),
        ([{"worst_site": {"column": "seed"}}], "already"),
        ([{"steps_to_threshold": 5}], "name its options"),
        ([max], "register"),
    ],
)
def test_a_mistake_in_a_metric_shows_before_any_run(entries, message):
    with pytest.raises(ValueError, match=message):
        run("Pendulum-v1", metrics=entries)
    assert not Path("out").exists()
