"""Write docs/results.md from the runs in docs/results/. Naming sweeps runs them first, and replaces their rows."""

import argparse
import csv
import functools
import itertools
from pathlib import Path

import jinja2
import matplotlib as mpl
import numpy as np

from sb3_frl import sweep
from sb3_frl.algorithms import configs
from sb3_frl.experiments import figures, markup, plan, statistics
from sb3_frl.experiments.plan import SWEEPS
from sb3_frl.experiments.store import Store
from sb3_frl.experiments.summary import Table

DOCS = Path(__file__).parents[2] / "docs"
MEASURES = ["test_reward", "first_test", "at_round_100", "first_round_at_475", "best_test"]


def export(name, folder):
    """Keep of each finished run what the page needs."""
    store = Store(folder)
    keys, metrics, lines = store.plan()["keys"], store.plan()["metrics"], []
    for run in (run for run in store.rows() if "curve" in run):
        curve = {point["round"]: round(point["test_reward"], 2) for point in run["curve"]}
        solved = next((round_ for round_, reward in curve.items() if reward >= 475), "")
        measures = [curve[max(curve)], curve[min(curve)], curve.get(100, ""), solved, max(curve.values())]
        measures += ["" if value is None else round(value, 4) for value in run["metrics"].values()]
        lines.append([run["env"], *(run["labels"].get(key, "") for key in keys), run["seed"], *measures])
    with (DOCS / "results" / f"{name}.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([["env", *keys, "seed", *MEASURES, *metrics], *lines])


@functools.cache
def rows(name):
    path = DOCS / "results" / f"{name}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def chosen(name, **labels):
    return [row for row in rows(name) if all(row[key] == str(value) for key, value in labels.items())]


def values(name, measure="test_reward", **labels):
    return [float(row[measure] or "inf") for row in chosen(name, **labels)]


def quoted(paper, top, name, **labels):
    """Table cells: the paper's number, ours, our seeds, and whether they agree."""
    ours = values(name, **labels)
    if not ours:
        return f"{paper} | not run | |"
    result, below = statistics.mean(ours), str(paper).startswith("<")
    number = float(str(paper).lstrip("< "))
    near = result.low <= number <= result.high or abs(result.value - number) <= top / 20
    agrees = result.value < number if below else near
    return f"{paper} | {result.text()} | {result.n} | {'yes' if agrees else 'no'}"


def as_table(runs, title=""):
    keys = [key for key in itertools.takewhile(lambda key: key not in ("seed", "test_reward"), runs[0]) if key != "env"]
    labelled = [{"labels": {key: run[key] for key in keys}, "test_reward": float(run["test_reward"])} for run in runs]
    return Table(title, keys, labelled)


def table(name, **labels):
    runs = [{key: value for key, value in run.items() if key not in labels} for run in chosen(name, **labels)]
    if not runs:
        return "Not run.\n"
    return f"Seeds: {len({run['seed'] for run in runs})}.\n\n" + markup.markdown(as_table(runs).lines(digits=0))


def worst(name, measure="test_reward", **labels):
    """Table cells: the attack with the lowest mean, that mean, the lowest single run of all, and the runs."""
    attacks = dict.fromkeys(row["attack"] for row in chosen(name, **labels))
    by_attack = {attack: values(name, measure, attack=attack, **labels) for attack in attacks}
    attack = min(by_attack, key=lambda attack: np.mean(by_attack[attack]))
    everything = np.concatenate(list(by_attack.values()))
    label = "all alike" if everything.min() == everything.max() else f"`{attack}`"
    return f"{label} | {np.mean(by_attack[attack]):.1f} | {everything.min():.1f} | {len(everything)}"


def lowest(name, **labels):
    """The lowest mean of any cell with a robust rule."""
    robust = [row for row in chosen(name, **labels) if row["aggregator"] != "fedavg"]
    return f"{min(cell.reward.value for cell in as_table(robust).cells):.0f}" if robust else "not run"


def mean(name, **labels):
    return f"{np.mean(values(name, **labels)):.0f}" if values(name, **labels) else "not run"


def episodes_to_solve(name, **labels):
    episodes = 16 * np.array(values(name, "first_round_at_475", **labels))
    return f"{np.median(episodes):,.0f} ({episodes.min():,.0f} to {episodes.max():,.0f})".replace("inf", "never")


def picture():
    attacks = ["random_action", "random_noise", "trim", "shejwalkar", "normalized"]
    sources = {
        "FedAvg": ("fang_fig03", {"aggregator": "fedavg", "n_groups": 1}),
        "median": ("fang_fig03", {"aggregator": "median", "n_groups": 1}),
        "FedPG-BR": ("fang_fig03", {"aggregator": "fedpg_br", "n_groups": 1}),
        "median x 5 groups, random placement": ("fang_fig03", {"aggregator": "median", "n_groups": 5}),
        "median x 5 groups, worst placement": ("worst_placement", {"aggregator": "median", "placement": "worst"}),
        "FedPG-BR x 5 groups, random placement": ("fang_fig03", {"aggregator": "fedpg_br", "n_groups": 5}),
        "FedPG-BR x 5 groups, worst placement": ("worst_placement", {"aggregator": "fedpg_br", "placement": "worst"}),
        "our defaults": ("defaults", {"case": "9 attackers"}),
    }
    runs = [
        {"defence": defence, "attack": attack, "test_reward": value}
        for defence, (name, labels) in sources.items()
        for attack in attacks
        for value in values(name, attack=attack, **labels)
    ]
    with mpl.rc_context(figures.STYLE):
        figures.heat_map(as_table(runs, "CartPole-v1, 9 of 30 agents attack")).savefig(DOCS / "results.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help="shipped sweeps; finished runs are kept in runs/ and not repeated")
    for name in parser.parse_args().sweeps:
        sweep(name, Path("runs", name))
        export(name, Path("runs", name))
    not_run = [name for name in configs.names(SWEEPS) if not rows(name)]
    names = [name for name in configs.names(SWEEPS) if name.startswith("fang_fig")]
    titles = [(name, plan.load(name).title.removeprefix("Fang et al., ")) for name in names]
    functions = quoted, table, worst, lowest, mean, episodes_to_solve, values, rows, np.median
    helpers = {function.__name__: function for function in functions}
    template = jinja2.Template(Path(__file__).with_name("results.md.j2").read_text("utf-8"), keep_trailing_newline=True)
    (DOCS / "results.md").write_text(template.render(**helpers, figures=titles, not_run=not_run), "utf-8")
    picture()


if __name__ == "__main__":
    main()
