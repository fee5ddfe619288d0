title: "Fang et al., Figure 7: LunarLander"
config: fang2025
env: LunarLander-v3
seeds: 3
curve_points: 4
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [none, random_action, random_noise, trim, shejwalkar, normalized]
  n_groups: [1, 5]
