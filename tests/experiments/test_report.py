import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_frl import report, sweep
from sb3_frl.experiments import figures, markup, statistics
from sb3_frl.experiments.comparison import Comparison
from sb3_frl.experiments.store import Store
from sb3_frl.experiments.summary import Table, tables


def test_the_report_has_every_figure_and_keeps_labels_as_text():
    hostile = "=1+$x_$ <b>&|"
    file = {"env": "CartPole-v1", "title": "<script>", "seeds": 2, "curve_points": 2, "test_episodes": 2}
    file["set"] = {"n_rounds": 12, "n_agents": 6, "batch_size": 2, "horizon": 12, "placement": [1]}
    file["grid"] = {"rule": {hostile: {"aggregator": "median"}}, "attack": ["none", "nan"], "n_groups": [1, 3]}
    file |= {"baselines": ["single_agent", "honest_only"], "metrics": ["detection_recall"]}
    rows = sweep(file, "out", n_workers=1, progress_bar=False)
    steps = {row["baseline"]: row["timesteps"] for row in rows}
    assert steps["single_agent"] < steps["honest_only"] / 2
    page = report("out").read_text()
    assert not re.search(r'<script|<b>|(src|href)="(?!data:)', page)
    assert (page.count("<img"), "single_agent" in page, "&lt;b&gt;" in page) == (6, True, True)
    names = ("heat_map", "curves", "ensemble", "certified", "trust", "ranking")
    assert set(os.listdir("out/figures")) == {f"CartPole-v1_{name}.{end}" for name in names for end in ("png", "pdf")}
    assert f"'{hostile}" in Path("out/results.csv").read_text()
    assert r"=1+\$x\_\$ \textless{}b\textgreater{}\&\textbar{}" in Path("out/tables/CartPole-v1.tex").read_text()
    assert "n_groups=1 |  | 1.00 |" in Path("out/tables/CartPole-v1_metric_detection_recall.md").read_text()
    assert markup.markdown([["a|b"], ["[x](y)"]]) == "| a\\|b |\n| --- |\n| [x]\\(y) |\n"

    (table,) = tables(Store("out").plan()["keys"], Store("out").rows())
    assert all(cell.curve()[0].tolist() == [0, 6, 12] for cell in table.cells)
    panel = figures.trust(table, [table.cells[2]]).axes[0]
    trust = panel.collections[0].get_array()
    assert (trust.shape, trust[:, -1].argmin(), list(panel.lines[0].get_ydata())) == ((6, 12), 1, [1])


def table(keys, rewards, env="Env"):
    """`rewards` has a list over seeds for each cell's labels."""
    runs = [
        {"labels": dict(zip(keys, cell, strict=True)) if cell[0] != "alone" else {"baseline": "alone"}}
        | {"seed": seed, "test_reward": reward, "metrics": {"m": reward if reward < 30 else np.inf}}
        for cell, by_seed in rewards.items()
        for seed, reward in enumerate(by_seed)
    ]
    return Table(env, [*keys, "baseline"], runs)


def test_worst_case_is_only_over_attacks_and_baselines_are_not_under_it():
    rewards = {("a", "none"): [40], ("a", "zero"): [20], ("b", "none"): [10], ("alone",): [25]}
    attacked = table(["method", "attack"], rewards)
    assert attacked.lines() == [
        ["attack:", "none", "zero", "worst case"],
        ["a", "40.0", "20.0", "20.0"],
        ["b", "10.0", "", ""],
    ]
    assert attacked.baseline_lines(["m"]) == [["baseline", "test reward", "m"], ["alone", "25.0", "25.0"]]
    assert table(["method", "gamma"], rewards).lines()[0] == ["gamma:", "none", "zero"]
    assert table(["method"], {("a",): [20, 40], ("b",): [50]}).metric_lines("m")[1][1:] == ["20.0 (1 of 2)", "inf"]


def test_methods_are_paired_by_seed_and_attack_and_envs_are_scaled():
    keys = ["method", "attack"]
    first = table(
        keys, {("a", "x"): [1, 5], ("a", "y"): [2, 0], ("b", "x"): [0, 4, 9], ("b", "y"): [2, 10], ("c", "z"): [3]}
    )
    alone = Comparison([first])
    assert {name: each.value for name, each in alone.iqm.items()} == {"b": 3, "c": 3, "a": 1.5}
    assert (alone.improvement("a", "b").value, alone.improvement("a", "c")) == (2.5 / 4, None)
    assert [line[2][:4] for line in alone.improvement_lines()] == ["a", "0.38", "", ""]
    assert alone.label("c") == "c (1 of 3 attacks)"
    across = Comparison([first, table(keys, {("a", "x"): [-100], ("a", "y"): [-200], ("b", "x"): [-300]})])
    assert list(across.iqm) == ["a", "b"]
    assert across.iqm["a"].value == pytest.approx(np.mean([0.1, 0.2, 0.5, 0.5]))
    assert across.improvement("a", "b").value == (2.5 / 4 + 1) / 2


def test_intervals_are_those_of_every_possible_draw_of_each_tasks_seeds():
    generator = np.random.default_rng(0)
    tasks = [generator.exponential(size=(4, 2)), generator.normal(3, size=(3, 4))]
    draws = itertools.product(*(itertools.product(task, repeat=len(task)) for task in tasks))
    exact = [np.sort(np.concatenate([*first, *second]))[5:15].mean() for first, second in draws]
    ours = statistics.iqm(tasks)
    assert ours == statistics.iqm(tasks)
    assert [np.mean(exact < bound) for bound in (ours.low, ours.high)] == pytest.approx([0.025, 0.975], abs=0.012)
    values = generator.normal(size=(200, 2))
    mean = statistics.mean(values)
    assert (mean.high - mean.low) / 2 == pytest.approx(1.96 * values.std(axis=0) / 200**0.5, rel=0.08)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=6))
def test_the_chances_of_two_methods_to_beat_each_other_add_up_to_one(pairs):
    x, y = np.transpose(pairs)
    ours, theirs = statistics.improvement([x], [y]), statistics.improvement([y], [x])
    assert ours.value == pytest.approx(np.mean(x > y) + np.mean(x == y) / 2)
    assert (ours.value + theirs.value, ours.low + theirs.high) == pytest.approx((1, 1))
