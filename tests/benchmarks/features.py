"""What is done before and after training, on a small and a large input."""

import logging
from functools import partial

import common
from common import best_seconds, command, header, row, seconds

from sb3_frl import FedPG, cli, evaluate, report, sweep

#: The agents, the sites among them that differ, and the hidden layers.
SIZES = (6, 2, [16, 16]), (300, 30, [128, 128])
METRICS = ["worst_site", "detection_recall", "area_under_curve"]


def settings(n_agents, n_sites, layers):
    sites = [{"count": n_agents // n_sites, "env_kwargs": {"g": 7 + 6 * site / n_sites}} for site in range(n_sites)]
    return {"sites": sites, "policy_kwargs": {"net_arch": layers}, "n_rounds": 1}


def model_calls(size):
    build = partial(FedPG.from_entry, "Pendulum-v1", settings(*size) | {"seed": 0})
    model = build().learn()
    model.save("model")
    stock = model.to_sb3()
    return {
        "building the model, with `sites`": build,
        "a round": model.learn,
        "`health()`": model.health,
        "`evaluate`": partial(evaluate, model),
        "`evaluate_sites()`": model.evaluate_sites,
        "`personalize()`, one agent": partial(model.personalize, agents=[0]),
        "`save`": partial(model.save, "again"),
        "`load`": partial(FedPG.load, "model"),
        "`to_sb3()`": model.to_sb3,
        "`from_sb3`": partial(FedPG.from_sb3, stock, "Pendulum-v1", n_agents=size[0]),
        "`sb3-frl evaluate`": partial(command, cli, "evaluate", "model.zip"),
        "`sb3-frl evaluate --video`": partial(command, cli, "evaluate", "model.zip", "--video", "film.mp4"),
    }


def sweep_times(n_seeds, rules, attacks):
    grid = {"aggregator": rules, "attack": attacks}
    keys = {"env": "Pendulum-v1", "seeds": n_seeds, "set": settings(*SIZES[0]), "grid": grid, "metrics": METRICS}
    run = partial(sweep, keys | {"test_episodes": 1}, folder := f"sweep{n_seeds}", progress_bar=False)
    return {
        "a sweep of one-round runs, with three metrics": seconds(run),
        "the same again, all stored": best_seconds(run),
        "`report`": best_seconds(partial(report, folder)),
    }


def print_table(names, small, large):
    header("seconds", *names)
    for name in small:
        row(name, f"{small[name]:.2g}", f"{large[name]:.2g}")


def models():
    times = [{name: best_seconds(call) for name, call in model_calls(size).items()} for size in SIZES]
    print_table([f"{n} agents, {layers}" for n, _, layers in SIZES], *times)


def sweeps():
    rules, attacks = ["fedavg", "median", "krum", "history"], ["none", "sign_flip", "trim", "ipm", "alie"]
    print_table(["8 runs", "200 runs"], sweep_times(2, rules[:2], attacks[:2]), sweep_times(10, rules, attacks))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    common.main(__doc__, [models, sweeps])
