# The cells of the sweep `defaults` in which a run with reward noise ended below 480.
title: "The defaults with reward noise against the attacks that hurt them, on ten seeds"
env: CartPole-v1
seeds: 10
curve_points: 1
set: {env_wrapper: RewardNoise}
grid:
  - {n_byzantine: 12, attack: {drift along principal: {attack: drift, attack_kwargs: {towards: principal}}}}
  - {n_byzantine: 9, attack: mimic}
