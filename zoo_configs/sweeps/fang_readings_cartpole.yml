# Each reading changes one thing that the paper leaves open. "literal" is the config as it is shipped.
title: "Fang et al.: open readings of Normalized against FedPG-BR on CartPole"
config: fang2025
env: CartPole-v1
seeds: 10
curve_points: 1
set: {aggregator: fedpg_br, attack: normalized}
grid:
  - case:
      single policy: {}
      5 groups: &groups {n_groups: 5}
      partial knowledge: {attack_kwargs.knowledge: partial}
      reward noise: &noise {env_wrapper: [{RewardNoise: {variance: 0.1}}]}
    reading:
      literal: {}
      start at 0: {attack_kwargs.start: 0}
      start at 1: {attack_kwargs.start: 1}
      stop after 2 moves: {attack_kwargs.moves: 2}
      keep the best: {attack_kwargs.keep_best: true}
  - case: {5 groups: *groups}
    reading:
      spread placement: {placement: spread}
      worst placement: {placement: worst}
  - case: {reward noise: *noise}
    reading:
      noise of deviation 0.1: {env_wrapper: [{RewardNoise: {variance: 0.01}}]}
