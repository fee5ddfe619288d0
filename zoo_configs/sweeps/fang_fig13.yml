# The attack starts after 1,000, 2,500 or 4,000 episodes per agent. The paper's text gives no values.
title: "Fang et al., Figure 13: attacks that start late"
config: fang2025
env: CartPole-v1
seeds: 3
grid:
  aggregator: [trimmed_mean, median, fedpg_br]
  attack: [random_action, random_noise, trim, shejwalkar, normalized]
  attack_kwargs.start_round: [63, 156, 250]
