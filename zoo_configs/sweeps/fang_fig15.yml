title: "Fang et al., Figure 15: the mean of the members' actions"
config: fang2025
env: InvertedPendulum-v5
seeds: 3
set: {n_groups: 5, vote: mean}
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [none, random_action, random_noise, trim, shejwalkar, normalized]
