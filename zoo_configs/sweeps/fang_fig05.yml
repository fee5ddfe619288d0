# We read variants I, II and III as switching off the magnitude stage, the direction stage and normalisation.
title: "Fang et al., Figure 5: variants of the Normalized attack"
config: fang2025
env: CartPole-v1
seeds: 3
set: {attack: normalized}
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  variant:
    I: {attack_kwargs.magnitude_stage: false}
    II: {attack_kwargs.direction_stage: false}
    III: {attack_kwargs.normalization: false}
    IV: {}
  n_groups: [1, 5]
