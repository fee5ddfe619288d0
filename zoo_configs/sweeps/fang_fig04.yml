# The paper's text names 30% and 40%; the other shares are our choice.
title: "Fang et al., Figure 4: the share of attackers, against the ensemble"
config: fang2025
env: CartPole-v1
seeds: 3
set: {n_groups: 5}
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [random_action, random_noise, trim, shejwalkar, normalized]
  attackers:
    10%: {n_byzantine: 3}
    20%: {n_byzantine: 6}
    30%: {}
    40%: {n_byzantine: 12}
