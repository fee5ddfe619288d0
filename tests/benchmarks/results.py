"""Write docs/results.md and its tables from docs/results/*.csv. Sweeps that are named are run first."""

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
PAGES = {"results.md.j2": "results.md", "results_tables.md.j2": "results/tables.md"}


def export(name, folder):
    """Keep of each finished run its labels, its last, best and first test reward, and its metrics."""
    store = Store(folder)
    keys, metrics, lines = store.plan()["keys"], store.plan()["metrics"], []
    for run in (run for run in store.rows() if "curve" in run):
        rewards = [round(point["test_reward"], 2) for point in run["curve"]]
        measured = ["" if value is None else round(value, 4) for value in run["metrics"].values()]
        labels = [run["labels"].get(key, "") for key in keys]
        lines.append([run["env"], *labels, run["seed"], rewards[-1], max(rewards), rewards[0], *measured])
    with (DOCS / "results" / f"{name}.csv").open("w", newline="") as file:
        header = ["env", *keys, "seed", "test_reward", "best_test", "first_test", *metrics]
        csv.writer(file, lineterminator="\n").writerows([header, *lines])


@functools.cache
def rows(name):
    path = DOCS / "results" / f"{name}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def chosen(name, **labels):
    return [row for row in rows(name) if all(row[key] == str(value) for key, value in labels.items())]


def values(name, measure="test_reward", **labels):
    return [float(row[measure]) for row in chosen(name, **labels) if row[measure]]


def agrees(paper, top, ours):
    """The paper's number is in our interval, or within 5% of the env's top reward of our mean."""
    result, number = statistics.mean(ours), float(str(paper).lstrip("< "))
    if str(paper).startswith("<"):
        return result.value < number
    return result.low <= number <= result.high or abs(result.value - number) <= top / 20


def quoted(paper, top, name, **labels):
    """Table cells: our number, our seeds, and whether it agrees with the paper's."""
    if not (ours := values(name, **labels)):
        return "not run | |"
    return f"{statistics.mean(ours).text()} | {len(ours)} | {'yes' if agrees(paper, top, ours) else 'no'}"


def reading(paper, top, name, **labels):
    """One table cell, in bold if it agrees with the paper's number."""
    if not (ours := values(name, **labels)):
        return ""
    text = statistics.mean(ours).text(0)
    return (f"**{text}**" if agrees(paper, top, ours) else text) + f" ({len(ours)} of 10 seeds)" * (len(ours) < 10)


def as_table(runs, measure="test_reward", without=()):
    keys = [key for key in itertools.takewhile("seed".__ne__, runs[0]) if key not in ("env", *without)]
    labelled = [{"labels": {key: run[key] for key in keys}, "test_reward": float(run[measure])} for run in runs]
    return Table(runs[0]["env"], keys, labelled)


def table(name, measure="test_reward", **labels):
    if not (runs := chosen(name, **labels)):
        return "Not run.\n"
    laid_out = as_table(runs, measure, without=labels)
    seeds = " to ".join(map(str, dict.fromkeys(f(len(cell.runs) for cell in laid_out.cells) for f in (min, max))))
    return f"Seeds: {seeds}.\n\n" + markup.markdown(laid_out.lines(digits=0))


def lowest(name, measure="test_reward", **labels):
    """The lowest mean of any cell with a robust rule."""
    robust = [row for row in chosen(name, **labels) if row.get("aggregator") != "fedavg"]
    return f"{min(cell.reward.value for cell in as_table(robust, measure).cells):.0f}" if robust else "not run"


def mean(name, measure="test_reward", **labels):
    return f"{np.mean(ours):.0f}" if (ours := values(name, measure, **labels)) else "not run"


def picture():
    rules = {"fedavg": "FedAvg", "trimmed_mean": "trimmed mean", "median": "median", "fedpg_br": "FedPG-BR"}
    runs = []
    for suffix, name, labels in [
        ("", "fang_fig03", {"n_groups": 1}),
        (", 5 groups", "fang_fig03", {"n_groups": 5}),
        (", 5 groups, worst placement", "fang_placement", {"placement": "worst"}),
    ]:
        for row in chosen(name, **labels):
            cell = {"env": "CartPole, 9 of 30 agents attack", "method": rules[row["aggregator"]] + suffix}
            runs.append(cell | {key: row[key] for key in ("attack", "seed", "test_reward")})
    with mpl.rc_context(figures.STYLE):
        figures.heat_map(as_table(runs)).savefig(DOCS / "results.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help="shipped sweeps; finished runs are kept in runs/ and not repeated")
    for name in parser.parse_args().sweeps:
        sweep(name, Path("runs", name))
        export(name, Path("runs", name))
    plans = {name: plan.load(name) for name in configs.names(SWEEPS) if name.startswith("fan")}
    functions = quoted, reading, table, lowest, mean, values, rows, np.median
    helpers = {function.__name__: function for function in functions}
    for source, page in PAGES.items():
        template = jinja2.Template(Path(__file__).with_name(source).read_text("utf-8"), keep_trailing_newline=True)
        (DOCS / page).write_text(template.render(**helpers, plans=plans), "utf-8")
    picture()


if __name__ == "__main__":
    main()
