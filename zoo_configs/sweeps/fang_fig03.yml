title: "Fang et al., Figure 3: CartPole"
config: fang2025
env: CartPole-v1
seeds: 5
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [none, random_action, random_noise, trim, shejwalkar, normalized]
  n_groups: [1, 5]
