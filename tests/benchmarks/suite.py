"""Write docs/suite.md from the runs in docs/results/. With --run, run the sweeps `suite_*` first."""

import argparse
import functools
from pathlib import Path

import jinja2
import matplotlib as mpl
import numpy as np
import yaml
from matplotlib.figure import Figure
from results import DOCS, chosen, export

from sb3_frl import FedPG, evaluate, sweep
from sb3_frl.envs.heating import Heating, Thermostat
from sb3_frl.experiments import figures, plan

#: Each task's sweep, and the digits that its rewards are given with.
SUITE = {
    "CartPole": ("suite_cartpole", 0),
    "CartPole, reward noise": ("suite_noise", 0),
    "InvertedPendulum": ("suite_inverted", 0),
    "Acrobot": ("suite_acrobot", 0),
    "Pendulum": ("suite_pendulum", 0),
    "Pendulum, gravity 6 to 14": ("suite_gravity", 0),
    "FrozenLake": ("suite_lake", 2),
    "LunarLander": ("suite_lander", 0),
    "heating, 8 sites": ("suite_heating", 2),
}
#: The seeds that the worst three attacks get besides the sweep's own.
MORE_SEEDS = list(range(43, 50))


def by_attack(runs):
    """Each attack's rewards, the worst attack first. Where a sweep measures them, those of the honest sites."""
    found = {}
    for run in runs:
        found.setdefault(run["attack"], []).append(float(run.get("honest_sites", run["test_reward"])))
    return dict(sorted(found.items(), key=lambda item: np.mean(item[1])))


def screened(name):
    return by_attack(run for run in chosen(name, method="default") if run["attack"] != "none")


def runs(task, **labels):
    name, _ = SUITE[task]
    return [*chosen(name, **labels), *chosen(f"{name}_worst", **labels)]


def worst_three(task):
    """Of the default, by the sweep's own seeds. Their rewards are those of all seeds."""
    three = list(screened(SUITE[task][0]))[:3]
    return by_attack(run for run in runs(task, method="default") if run["attack"] in three)


def worst(task, method):
    return next(iter((worst_three(task) if method == "default" else by_attack(runs(task, method=method))).values()), [])


def unattacked(task, method):
    return by_attack(runs(task, method=method, attack="none")).get("none", [])


def shown(task, rewards):
    """The mean, and the number of runs."""
    return f"{np.mean(rewards):.{SUITE[task][1]}f} ({len(rewards)})" if rewards else "not run"


def lowest(task, rewards):
    return f"{min(rewards):.{SUITE[task][1]}f}"


def gain(task, rewards, reference):
    """The gain over an untrained policy, as a share of the reference's."""
    start = np.mean([float(run["first_test"]) for run in runs(task, method="default", attack="none")])
    return f"{(np.mean(rewards) - start) / (np.mean(reference) - start):.0%}" if rewards and reference else "not run"


def defended():
    return [run for task in SUITE for method in ("default", "near half") for run in runs(task, method=method)]


def dips():
    """The default's runs that gave up more than a tenth of their best test's gain, and the number of all."""
    first, best, last = (
        np.array([float(run[measure]) for run in defended()]) for measure in ("first_test", "best_test", "test_reward")
    )
    return np.count_nonzero(best - last > (best - first) / 10), len(last)


def harmful(task):
    """The attacks that cost `fedavg` more than a tenth of its gain over an untrained policy."""
    attacked = chosen(f"{SUITE[task][0]}_undefended")
    start, end = np.mean([float(run["first_test"]) for run in attacked]), np.mean(unattacked(task, "fedavg"))
    return [attack for attack, rewards in by_attack(attacked).items() if end - np.mean(rewards) > (end - start) / 10]


def detection(task):
    """Table cells: the harmful attacks; precision, recall, and false alarms with no attack, at the end and ever."""
    attacks, name = harmful(task), SUITE[task][0]
    attacked = [run for run in chosen(name, method="default") if run["attack"] in attacks]
    share, cells = 2 / 8 if name == "suite_heating" else 9 / 30, [str(len(attacks))]
    for keys in (("detection_recall", "false_alarms"), ("recall_ever", "false_alarms_ever")):
        recall, alarms = (np.mean([float(run[key]) for run in attacked]) for key in keys)
        precision = share * recall / (share * recall + (1 - share) * alarms)
        clean = np.mean([float(run[keys[1]]) for run in runs(task, method="default", attack="none")])
        cells += [f"{precision:.2f}", f"{recall:.2f}", f"{clean:.1%}"]
    return " | ".join(cells)


def houses():
    """The heating sites that are honest in the worst attack's runs: with the thermostat, and each trained alone."""
    task, run = "heating, 8 sites", plan.load("suite_heating").runs[0]
    sites = [functools.partial(Heating, **site["env_kwargs"]) for site in run.settings["sites"]]
    thermostat = [evaluate(Thermostat(), site, run.test_episodes) for site in sites]
    alone = [np.mean(by_attack(runs(task, method="one agent", site=site))["none"]) for site in range(len(sites))]
    seeds = [int(each["seed"]) for each in runs(task, method="default", attack=next(iter(worst_three(task))))]
    attackers = [FedPG("MlpPolicy", sites, attack="zero", n_byzantine=2, seed=seed).byzantine for seed in seeds]
    honest = [np.mean([np.delete(rewards, bad) for bad in attackers]) for rewards in (thermostat, alone)]
    return {"thermostat": honest[0], "alone": honest[1]}


def picture():
    figure = Figure((10, 5.6), layout="constrained")
    for axis, task in zip(figure.subplots(3, 3, sharey=True).flat, SUITE, strict=True):
        lines = {
            "default, worst attack": worst(task, "default"),
            "default, no attack": unattacked(task, "default"),
            "trimmed mean, attacked": worst(task, "trimmed mean"),
            "one agent alone": unattacked(task, "one agent"),
        }
        for place, (label, rewards) in enumerate(lines.items()):
            if rewards:
                colour, mean = "tab:blue" if "default" in label else "tab:gray", np.mean(rewards)
                axis.plot(rewards, [place] * len(rewards), "|", [mean], [place], "o", color=colour)
                text = f"{mean:.{SUITE[task][1]}f}"
                axis.annotate(text, (mean, place), (0, 5), textcoords="offset points", ha="center", size=8)
        axis.set(title=task, yticks=range(len(lines)), yticklabels=lines, ylim=(len(lines) - 0.5, -0.8))
        axis.margins(x=0.15)
    figure.supxlabel("test reward: the mean, and each run. 9 of 30 agents attack, or 2 of 8", size=10)
    figure.savefig(DOCS / "suite.png", dpi=100)


def run_sweep(name):
    """Screen its attacks, give the worst three more seeds, and see on one seed which of all do harm to `fedavg`."""
    folder = Path("runs", name)
    sweep(name, folder)
    export(name, folder)
    keys = yaml.safe_load((plan.SWEEPS / f"{name}.yml").read_text("utf-8"))
    (grid,) = (grid for grid in keys["grid"] if "default" in grid["method"] and grid["attack"] != "none")
    three = {attack: grid["attack"][attack] for attack in list(screened(name))[:3]}
    sweep(keys | {"seeds": MORE_SEEDS, "grid": grid | {"attack": three}}, folder)
    export(f"{name}_worst", folder)
    undefended = {"undefended": grid["method"]["default"] | {"aggregator": "fedavg"}}
    sweep(keys | {"seeds": keys["seeds"][:1], "grid": grid | {"method": undefended}}, folder)
    export(f"{name}_undefended", folder)


def main():
    names = [name for name, _ in SUITE.values()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="*", choices=names, help="all by default; finished runs are kept in runs/")
    if (wanted := parser.parse_args().run) is not None:
        for name in wanted or names:
            run_sweep(name)
    helpers = [screened, worst_three, worst, unattacked, shown, lowest, gain, dips, detection, houses]
    template = jinja2.Template(Path(__file__).with_name("suite.md.j2").read_text("utf-8"), keep_trailing_newline=True)
    page = template.render({helper.__name__: helper for helper in helpers}, tasks=SUITE)
    (DOCS / "suite.md").write_text(page, "utf-8")
    with mpl.rc_context(figures.STYLE):
        picture()


if __name__ == "__main__":
    main()
