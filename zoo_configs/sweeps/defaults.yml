title: "The defaults against every attack"
env: CartPole-v1
seeds: 3
curve_points: 3
grid:
  case:
    9 attackers: {n_byzantine: 9, n_rounds: 300}
    12 attackers: {n_byzantine: 12, n_rounds: 300}
    14 attackers: {n_byzantine: 14}
    9 attackers, reward noise: {n_byzantine: 9, env_wrapper: RewardNoise}
    12 attackers, reward noise: {n_byzantine: 12, env_wrapper: RewardNoise}
  attack:
    none: {}
    random_action: {attack: random_action}
    constant_action: {attack: constant_action}
    reward_flip: {attack: reward_flip}
    reward_shuffle: {attack: reward_shuffle}
    random_noise: {attack: random_noise}
    sign_flip: {attack: sign_flip}
    zero: {attack: zero}
    nan: {attack: nan}
    variance: {attack: variance}
    trim: {attack: trim}
    mimic: {attack: mimic}
    shejwalkar: {attack: shejwalkar}
    min_max: {attack: min_max}
    min_sum: {attack: min_sum}
    alie: {attack: alie}
    ipm: {attack: ipm}
    normalized: {attack: normalized}
    adaptive: {attack: adaptive}
    drift: {attack: drift}
    drift to zero: {attack: drift, attack_kwargs: {towards: zero}}
    drift to infinity: {attack: drift, attack_kwargs: {towards: infinity}}
    drift along principal: {attack: drift, attack_kwargs: {towards: principal}}
