title: "Fang et al., Figure 14: heterogeneous rewards"
config: fang2025
env: CartPole-v1
seeds: 3
set:
  env_wrapper:
    - sb3_frl.wrappers.RewardNoise: {variance: 0.1}
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [none, random_action, random_noise, trim, shejwalkar, normalized]
  n_groups: [1, 5]
