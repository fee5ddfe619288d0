import csv
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import CASES, FIXTURES, living, start, wait_until
from stable_baselines3 import PPO

from sb3_frl import Federated, FedPG, evaluate, register_aggregator, report, sweep
from sb3_frl.algorithms import configs
from sb3_frl.experiments import fingerprints, plan
from sb3_frl.experiments.store import Store
from sb3_frl.experiments.summary import tables

SETTINGS = {"n_rounds": 4, "n_agents": 6, "batch_size": 4, "learning_rate": 0.05}
GRID = {"aggregator": ["fedavg", "Median"], "attack": ["none", "normalized"]}


def run(out="out", n_workers=1, **changes):
    file = {"env": "CartPole-v1", "config": "fang2025", "set": SETTINGS, "grid": GRID, "curve_points": 2}
    return sweep(file | changes, out, n_workers=n_workers, progress_bar=False)


def stored(out="out"):
    return {path.name: path.stat().st_mtime_ns for path in Path(out, "runs").glob("*.json")}


def test_results_equal_the_same_calls_by_hand():
    rows = run(
        n_workers=2, seeds=2, grid=[GRID | {"n_groups": 1}, {"aggregator": "median", "attack": "zero", "n_groups": 3}]
    )
    assert len(rows) == 10
    for row in rows:
        cell = {"aggregator": row["aggregator"], "attack": row["attack"], "n_groups": int(row["n_groups"])}
        model = FedPG.from_config("fang2025", "CartPole-v1", seed=row["seed"], **SETTINGS, **cell).learn()
        assert (row["test_reward"], row["timesteps"]) == (evaluate(model), model.num_timesteps)
    with open("out/results.csv", newline="") as file:
        assert [float(row["test_reward"]) for row in csv.DictReader(file)] == [row["test_reward"] for row in rows]
    settings = {"n_agents": 2, "n_timesteps": 64, "local_steps": 32, "algorithm_kwargs": CASES[PPO][1]}
    (row,) = run("ppo", config="federated_ppo", set=settings, grid=None)
    assert row["test_reward"] == evaluate(
        Federated.from_config("federated_ppo", "CartPole-v1", seed=0, **settings).learn()
    )


def test_only_new_runs_are_run_and_changed_settings_never_reuse_a_result():
    run()
    first = stored()
    assert len(run(seeds=2, grid={"attack": [None, "Normalized", "zero"], "aggregator": ["fedavg", "median"]})) == 12
    assert first.items() < stored().items()
    assert len(stored()) == 12
    shutil.copy(configs.locate("fang2025"), "mine.yml")
    run(config="mine.yml")
    assert len(stored()) == 12
    Path("mine.yml").write_text(Path("mine.yml").read_text().replace("gamma: 0.999", "gamma: 0.9"))
    assert len(run(config="mine.yml")) == 4
    assert len(stored()) == 16


def test_a_killed_sweep_loses_no_run_repeats_none_and_leaves_no_process():
    Path("sweep.yml").write_text("env: CartPole-v1\nseeds: 6\nset: {n_rounds: 15, n_agents: 9}\n")
    process = start("sweep", "sweep.yml", "--out", "out", "--workers", "1")
    wait_until(stored)
    with pytest.raises(ValueError, match="Another sweep is running"):
        sweep("sweep.yml", "out")
    os.kill(process.pid, signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not living(process.pid))
    before = stored()
    assert len(before) < 6
    assert len(sweep("sweep.yml", "out", n_workers=1, progress_bar=False)) == 6
    assert before.items() < stored().items()


def test_a_failing_cell_is_recorded_the_rest_go_on_and_an_edited_rule_runs_again():
    register_aggregator("fragile", lambda rows: 1 / 0)
    register_aggregator("fatal", lambda rows: os._exit(1))
    rows = run(grid={"aggregator": ["fragile", "fatal", "median"]})
    assert [row["error"] for row in rows] == ["ZeroDivisionError: division by zero", "The run lost its process", None]
    assert "ZeroDivisionError" in report("out").read_text()
    register_aggregator("fragile", lambda rows: rows[0])
    (first,) = run(grid={"aggregator": ["fragile"]})
    register_aggregator("fragile", lambda rows: -rows[0])
    assert first["error"] is None
    assert run(grid={"aggregator": ["fragile"]})[0]["run"] != first["run"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {"aggregator": ["median", "krun"]}}, "aggregator=krun.*did you mean 'krum'"),
        ({"grid": {"n_groups": [1, 7]}}, "n_groups=7.*more than the 6 agents"),
        ({"grid": {"atack": ["zero"]}}, "did you mean 'attack'"),
        ({"grid": {"attack": ["none", None]}}, "none twice"),
        ({"grid": {"seed": [1, 2]}}, "list seeds"),
        ({"grids": {}}, "did you mean 'grid'"),
        ({"seeds": 10**9}, "above the limit"),
        ({"baselines": ["single"]}, "single_agent"),
        ({"set": {"aggregator": max}, "grid": None}, "register it"),
    ],
)
def test_every_cell_is_checked_before_the_first_runs(changes, message):
    with pytest.raises(ValueError, match=message):
        run(**changes)
    assert not Path("out").exists()


def planned(text):
    Path("sweep.yml").write_text("env: CartPole-v1\n" + text)
    return {tuple(each.labels.values()): each for each in plan.load("sweep.yml").runs}


def test_labels_stay_apart_and_as_they_are_written():
    cells = planned("grid: {version: {1.1: {gamma: 0.1}, 1.10: {gamma: 0.2}, 010: {gamma: 0.3}, no: {gamma: 0.4}}}")
    gammas = {labels[0]: each.settings["gamma"] for labels, each in cells.items()}
    assert gammas == {"1.1": 0.1, "1.10": 0.2, "010": 0.3, "no": 0.4}
    assert list(planned("grid: {env_kwargs.version: ['1.1', '1.10']}")) == [("1.1",), ("1.10",)]


def test_overlapping_grids_count_each_run_once():
    grids = [{"aggregator": ["fedavg", "median"], "attack": "zero"}, {"attack": "zero", "aggregator": "Median"}]
    rows = run(env=["CartPole-v1"] * 2, seeds=2, grid=grids, baselines=["no_attack"] * 2)
    assert len(rows) == 6
    (table,) = tables(Store("out").plan()["keys"], Store("out").rows())
    assert [cell.reward.n for cell in [*table.cells, *table.baselines]] == [2, 2, 2]
    with pytest.raises(ValueError, match="different settings"):
        run(grid=[{"case": {"a": {"gamma": 0.1}}}, {"case": {"a": {"gamma": 0.2}}}])


def test_cells_without_an_attack_drop_its_settings_and_baselines_count_the_agents_of_the_cells():
    cells = planned("set: {n_agents: 10, placement: [0, 4]}\ngrid: {attack: [none, zero]}\nbaselines: [honest_only]")
    models = {labels[0]: each.build() for labels, each in cells.items()}
    counts = {name: (model.n_agents, model.byzantine) for name, model in models.items()}
    assert counts == {"none": (10, []), "zero": (10, [0, 4]), "honest_only": (8, [])}
    cells = planned(
        "set: {attack_kwargs.zeta_hat: 0.1}\ngrid: {attack: [none, normalized], n_byzantine: [3, 12]}\n"
        "baselines: [honest_only, no_attack]"
    )
    assert [each.build().n_byzantine for each in cells.values()] == [0, 0, 3, 12, 0, 0, 0]
    agents = {labels[0]: each.settings["n_agents"] for labels, each in cells.items() if len(labels) == 1}
    assert agents == {"honest_only (18 agents)": 18, "honest_only (27 agents)": 27, "no_attack": 30}
    cells = planned("grid: {env_kwargs.max_episode_steps: [7, 9]}\nbaselines: [single_agent]")
    alone = [each.settings["env_kwargs"] for each in cells.values() if each.settings.get("n_agents") == 1]
    assert alone == [{"max_episode_steps": 7}, {"max_episode_steps": 9}]
    cells = planned(
        "set: {sites: [{count: 2}, {count: 3, env_wrapper: RewardNoise}]}\nbaselines: [no_attack, single_agent]"
    )
    agents = {labels: each.build().n_agents for labels, each in cells.items()}
    assert agents == {
        (): 5,
        ("no_attack",): 5,
        ("single_agent (sites entry 0)",): 1,
        ("single_agent (sites entry 1)",): 1,
    }
    assert cells["single_agent (sites entry 1)",].settings["sites"] == [{"env_wrapper": "RewardNoise"}]


@pytest.mark.parametrize(
    "text",
    [
        "env: sprung_module:Env-v0",
        "env: CartPole-v1\nset: {server_env: 'sprung_module:Env-v0'}",
        "env: CartPole-v1\ngrid: {case: {a: {server_env: 'sprung_module:Env-v0'}}}",
    ],
)
def test_a_sweep_file_imports_nothing(text, monkeypatch):
    Path("sprung_module.py").write_text("open('sprung', 'w')")
    Path("sweep.yml").write_text(text)
    monkeypatch.syspath_prepend(".")
    with pytest.raises(ValueError, match="--import sprung_module"):
        sweep("sweep.yml", "out")
    assert not Path("sprung").exists()
    Path("sweep.yml").write_text("env: gymnasium:CartPole-v1")
    assert plan.load("sweep.yml").runs[0].env == "CartPole-v1"


def test_a_damaged_run_is_left_out_of_the_table_and_made_again(caplog):
    whole = [row["test_reward"] for row in run(seeds=2)]
    paths = sorted(Path("out/runs").glob("*.json"))
    record = json.loads(paths[0].read_text())
    damage = [b"", b"[]", b"{}", b"\xff\xfe\x00", b'{"format_version": 1}', json.dumps(record | {"curve": []}).encode()]
    for path, content in zip(paths, damage, strict=False):
        path.write_bytes(content)
    assert len(Store("out").rows()) == 2
    assert all(f"{path} is damaged" in caplog.text for path in paths[:6])
    Path("out/plan.json").write_text('{"format_version": 1}')
    with pytest.raises(ValueError, match=r"plan\.json is damaged"):
        report("out")
    assert [row["test_reward"] for row in run(seeds=2)] == whole


def test_another_version_reuses_no_result(monkeypatch):
    (first,) = run(grid=None)
    versions = fingerprints.versions()
    monkeypatch.setattr(fingerprints, "versions", lambda: versions | {"gymnasium": "9.0"})
    (second,) = run(grid=None)
    monkeypatch.setattr(fingerprints, "own_code", lambda: "edited")
    assert len({first["run"], second["run"], run(grid=None)[0]["run"]}) == len(stored()) == 3


def test_a_sweep_folder_of_format_1_opens_whole():
    shutil.copytree(FIXTURES / "format1_sweep", "out")
    written = Path("out/results.csv").read_text()
    assert "2 of 2 runs" in report("out").read_text()
    assert Path("out/results.csv").read_text() == written
    listed = json.loads(Path("out/plan.json").read_text())  # overlapping grids used to list a run twice
    Path("out/plan.json").write_text(json.dumps(listed | {"runs": listed["runs"] * 2}))
    assert len(Store("out").rows()) == 2


@pytest.mark.parametrize("name", configs.names(plan.SWEEPS))
def test_every_two_labels_of_a_shipped_sweep_build_together(name):
    seen = set()
    for each in plan.load(name).runs:
        pairs = set(itertools.combinations_with_replacement([each.env, *each.labels.items()], 2))
        if not pairs <= seen:
            assert each.build().num_rounds == 0
        seen |= pairs
