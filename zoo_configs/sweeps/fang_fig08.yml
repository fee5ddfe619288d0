# The vote has no part in training, so the metrics of the runs with 5 groups are Figures 15 and 16.
title: "Fang et al., Figure 8: InvertedPendulum"
config: fang2025
env: InvertedPendulum-v5
seeds: 3
curve_points: 2
metrics:
  - other_vote: {vote: mean, column: mean_vote}
  - other_vote: {vote: trimmed_mean, column: trimmed_mean_vote}
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [none, random_action, random_noise, trim, shejwalkar, normalized]
  n_groups: [1, 5]
