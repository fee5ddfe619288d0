# Each reading changes one thing that the paper leaves open. "literal" is the config as it is shipped.
title: "Fang et al.: open readings of Normalized against the median on LunarLander"
config: fang2025
env: LunarLander-v3
seeds: 10
curve_points: 1
set: {aggregator: median, attack: normalized}
grid:
  reading:
    literal: {}
    start at 0: {attack_kwargs.start: 0}
    start at 1: {attack_kwargs.start: 1}
    stop after 2 moves: {attack_kwargs.moves: 2}
    keep the best: {attack_kwargs.keep_best: true}
