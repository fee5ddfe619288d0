title: "Fang et al., Figure 10: the number of groups"
config: fang2025
env: CartPole-v1
seeds: 3
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [none, random_action, random_noise, trim, shejwalkar, normalized]
  n_groups: [1, 3, 5, 7]
