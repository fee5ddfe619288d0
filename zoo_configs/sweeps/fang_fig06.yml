title: "Fang et al., Figure 6: geometric median and FLAME"
config: fang2025
env: CartPole-v1
seeds: 3
grid:
  aggregator: [geometric_median, flame]
  attack: [none, random_action, random_noise, trim, shejwalkar, normalized]
  n_groups: [1, 5]
