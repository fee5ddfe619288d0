title: "Fang et al., Figure 8: InvertedPendulum"
config: fang2025
env: InvertedPendulum-v5
seeds: 3
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [none, random_action, random_noise, trim, shejwalkar, normalized]
  n_groups: [1, 5]
