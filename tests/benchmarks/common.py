"""Timing and printing for the benchmarks."""

import argparse
import contextlib
import io
import os
import sys
import tempfile
import time

import gymnasium as gym

#: A benchmark may put another in its place.
clock = time.perf_counter

#: For timing the engines: SB3's network, and a rule that takes next to no time.
WIDE = {"policy_kwargs": {"net_arch": [64, 64]}, "aggregator": ["arc", "trimmed_mean"]}


def seconds(function):
    start = clock()
    function()
    return clock() - start


def best_seconds(function, budget=0.2, most=1000):
    """The fastest of as many calls as fit in the budget, after one call to warm up."""
    function()
    times = [seconds(function)]
    while sum(times) < budget and len(times) < most:
        times.append(seconds(function))
    return min(times)


def bare_rate(env_id, duration=1.0):
    """Steps per second of a ``gym.make(id).step`` loop on one core, with random actions drawn beforehand."""
    env = gym.make(env_id)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions, count, start = [env.action_space.sample() for _ in range(1000)], 0, clock()
    while clock() - start < duration:
        for action in actions:
            result = env.step(action)
            if result[2] or result[3]:
                env.reset()
        count += len(actions)
    return count / (clock() - start)


def training_rate(model, *arguments, **keywords):
    before = model.num_timesteps
    elapsed = seconds(lambda: model.learn(*arguments, **keywords))
    return (model.num_timesteps - before) / elapsed


def command(module, *arguments):
    """Run a module's command line in this process, quietly. One that fails raises."""
    sys.argv = ["", *arguments]
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            module.main()
        except SystemExit as exit_:
            if exit_.code:
                raise


def per_second(rate):
    return f"{rate / 1e6:.1f}M" if rate >= 1e6 else f"{rate / 1e3:.1f}k"


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main(doc, sections):
    """Run the sections that the command line names, or all, in a scratch folder."""
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(by_name))
    chosen = parser.parse_args().sections or by_name
    if unknown := set(chosen) - set(by_name):
        parser.error(f"unknown section {unknown.pop()}: choose from {', '.join(by_name)}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in chosen:
            print(f"\n## {name}")
            by_name[name]()
