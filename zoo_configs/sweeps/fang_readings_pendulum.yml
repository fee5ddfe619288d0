# Each reading changes one thing that the paper leaves open. "literal" is the config as it is shipped.
title: "Fang et al.: open readings of random action against 5 trimmed means on InvertedPendulum"
config: fang2025
env: InvertedPendulum-v5
seeds: 10
curve_points: 1
set: {aggregator: trimmed_mean, attack: random_action, n_groups: 5}
grid:
  reading:
    literal: {}
    spread placement: {placement: spread}
    worst placement: {placement: worst}
    constant action: {attack: constant_action}
    log deviation -1: {policy_kwargs.log_std_init: -1.0}
    log deviation 0: {policy_kwargs.log_std_init: 0.0}
