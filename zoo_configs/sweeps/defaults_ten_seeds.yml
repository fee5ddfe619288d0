# The attacks that cost any run of the sweep `defaults` a point. With its search, alie sends what shejwalkar sends.
title: "The defaults against the attacks that hurt them, on ten seeds"
env: CartPole-v1
seeds: 10
curve_points: 1
grid:
  n_byzantine: [9, 12]
  attack:
    trim: {attack: trim}
    mimic: {attack: mimic}
    shejwalkar: {attack: shejwalkar}
    adaptive: {attack: adaptive}
    drift along principal: {attack: drift, attack_kwargs: {towards: principal}}
