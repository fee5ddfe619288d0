title: "Fang et al.: the ensemble when attackers gather in three of its five groups"
config: fang2025
env: CartPole-v1
seeds: 3
set: {n_groups: 5}
grid:
  aggregator: [trimmed_mean, median, fedpg_br]
  attack: [random_action, random_noise, trim, shejwalkar, normalized]
  placement: [random, worst]
