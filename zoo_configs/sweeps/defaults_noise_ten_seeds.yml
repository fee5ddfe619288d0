title: "Reward noise: the default estimator against `baseline`, under the attacks that hurt most"
env: CartPole-v1
seeds: 10
curve_points: 1
set: {env_wrapper: RewardNoise}
grid:
  estimator: [damped, baseline]
  case:
    "12 attackers, drift along principal": {n_byzantine: 12, attack: drift, attack_kwargs: {towards: principal}}
    "9 attackers, mimic": {n_byzantine: 9, attack: mimic}
    "12 attackers, mimic": {n_byzantine: 12, attack: mimic}
    "12 attackers, trim": {n_byzantine: 12, attack: trim}
