"""Write docs/suite.md from the runs in docs/results/. With --run, run the sweeps `suite_*` first."""

import argparse
import functools
from pathlib import Path

import jinja2
import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from results import DOCS, chosen, export, values

from sb3_frl import evaluate, sweep
from sb3_frl.envs.heating import Heating, Thermostat
from sb3_frl.experiments import figures, plan

#: Each task's sweep and env, and the digits that its rewards are given with.
SUITE = {
    "CartPole": ("suite_control", "CartPole-v1", 0),
    "CartPole, reward noise": ("suite_noise", "CartPole-v1", 0),
    "InvertedPendulum": ("suite_control", "InvertedPendulum-v5", 0),
    "Acrobot": ("suite_control", "Acrobot-v1", 0),
    "Pendulum": ("suite_control", "Pendulum-v1", 0),
    "Pendulum, gravity 6 to 14": ("suite_gravity", "Pendulum-v1", 0),
    "FrozenLake": ("suite_lake", "FrozenLake-v1", 2),
    "LunarLander": ("suite_lander", "LunarLander-v3", 0),
    "heating, 8 sites": ("suite_heating", "sb3_frl/Heating-v0", 2),
}
HISTORY, MEDIAN = "history", "arc+trimmed_mean"


def cells(task, **labels):
    """The task's test rewards with these labels, by attack."""
    name, env, _ = SUITE[task]
    attacks = dict.fromkeys(row["attack"] for row in chosen(name, env=env, **labels))
    return {attack: values(name, env=env, **labels | {"attack": attack}) for attack in attacks}


def attacked(task, aggregator, many=False):
    return cells(task, aggregator=aggregator, n_byzantine=13 if many else 2 if "heating" in task else 9)


def references(task):
    """Plain averaging with no attack: by all agents, by those who are honest under attack, and by one."""
    counts = (8, 6, 1) if "heating" in task else (30, 21, 1)
    return [cells(task, aggregator="fedavg", n_agents=count).get("none") for count in counts]


def shown(task, rewards):
    """The mean, and the number of runs."""
    return f"{np.mean(rewards):.{SUITE[task][2]}f} ({len(rewards)})" if rewards else "not run"


def worst(task, by_attack):
    attack = min(by_attack, key=lambda attack: np.mean(by_attack[attack]), default=None)
    return shown(task, by_attack.get(attack))


def dips():
    """The runs with `history` that ended more than a fifth below their best test, and the number of all."""
    runs = [row for name, env, _ in SUITE.values() for row in chosen(name, env=env, aggregator=HISTORY)]
    best, last = (np.array([float(row[measure]) for row in runs]) for measure in ("best_test", "test_reward"))
    return np.count_nonzero(best - last > np.abs(best) / 5), len(runs)


def thermostat():
    """Its reward in the heating sweep's test episodes."""
    run = plan.load("suite_heating").runs[0]
    sites = [functools.partial(Heating, **site["env_kwargs"]) for site in run.settings["sites"]]
    return np.mean([evaluate(Thermostat(), site, run.test_episodes, seed) for seed, site in enumerate(sites)])


def picture():
    figure = Figure((10, 6), layout="constrained")
    for axis, task in zip(figure.subplots(3, 3, sharey=True).flat, SUITE, strict=True):
        lines = {
            "history, worst attack": attacked(task, HISTORY),
            "history, no attack": cells(task, aggregator=HISTORY, attack="none"),
            "default, worst attack": attacked(task, MEDIAN),
            "default, no attack": cells(task, aggregator=MEDIAN, attack="none"),
            "one agent alone": {"none": references(task)[2] or []},
        }
        for place, (label, by_attack) in enumerate(lines.items()):
            if rewards := min(filter(None, by_attack.values()), key=np.mean, default=None):
                colour, mean = "tab:blue" if HISTORY in label else "tab:gray", np.mean(rewards)
                axis.plot(rewards, [place] * len(rewards), "|", [mean], [place], "o", color=colour)
                text = f"{mean:.{SUITE[task][2]}f}"
                axis.annotate(text, (mean, place), (0, 5), textcoords="offset points", ha="center", size=8)
        axis.set(title=task, yticks=range(len(lines)), yticklabels=lines, ylim=(len(lines) - 0.5, -0.8))
        axis.margins(x=0.15)
    figure.supxlabel("test reward: the mean, and each run. 9 of 30 agents attack, or 2 of 8", size=10)
    figure.savefig(DOCS / "suite.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="store_true", help="finished runs are kept in runs/ and not repeated")
    if parser.parse_args().run:
        for name in dict.fromkeys(name for name, _, _ in SUITE.values()):
            sweep(name, Path("runs", name))
            export(name, Path("runs", name))
    helpers = {each.__name__: each for each in (cells, attacked, references, shown, worst, dips, thermostat)}
    template = jinja2.Template(Path(__file__).with_name("suite.md.j2").read_text("utf-8"), keep_trailing_newline=True)
    (DOCS / "suite.md").write_text(template.render(**helpers, tasks=SUITE), "utf-8")
    with mpl.rc_context(figures.STYLE):
        picture()


if __name__ == "__main__":
    main()
