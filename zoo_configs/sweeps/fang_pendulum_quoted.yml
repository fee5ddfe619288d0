# constant_action is what Fan's code runs under the name "random action".
title: "The InvertedPendulum cells that Fang et al. quote"
config: fang2025
env: InvertedPendulum-v5
seeds: 3
grid:
  - {aggregator: fedavg, attack: none, n_groups: 1}
  - {aggregator: trimmed_mean, attack: [none, random_action, constant_action], n_groups: [1, 5]}
