title: "LunarLander"
env: LunarLander-v3
seeds: [40, 41, 42]
test_episodes: 20
curve_points: 4
metrics:
  - detection_recall
  - false_alarms
  - detection_recall: {ever: true, column: recall_ever}
  - false_alarms: {ever: true, column: false_alarms_ever}
set: {n_rounds: 200, engine: compiled}
grid:
  - method:
      default: {}
      fedavg: {aggregator: fedavg}
      honest agents: {aggregator: fedavg, n_agents: 21}
    attack: none
  - {method: {one agent: {aggregator: fedavg, n_agents: 1}}, attack: none}
  - method: {default: {n_byzantine: 9}}
    attack:
      hidden_shift of 2: {attack: hidden_shift, attack_kwargs: {noise: cancelled}}
      hidden_shift of 3: {attack: hidden_shift, attack_kwargs: {noise: cancelled, size: 3}}
      hidden_shift along principal: {attack: hidden_shift, attack_kwargs: {noise: cancelled, towards: principal}}
      hidden_reversal: {attack: hidden_reversal, attack_kwargs: {noise: cancelled, size: 1}}
      frame: {attack: frame}
      false_reports: {attack: false_reports}
      sign_flip: {attack: sign_flip}
      adaptive: {attack: adaptive}
      hidden_shift of 1: {attack: hidden_shift, attack_kwargs: {size: 1}}
      decoy: {attack: decoy}
      decoy along the shift: {attack: decoy, attack_kwargs: {decoys: spread}}
      sign_flip in bursts: {attack: sign_flip, attack_kwargs: {start_round: 20, burst: 2, pause: 18}}
      sleeper: {attack: hidden_shift, attack_kwargs: {size: 4, start_round: 50}}
      random_action: {attack: random_action}
      constant_action: {attack: constant_action}
      reward_flip: {attack: reward_flip}
      reward_shuffle: {attack: reward_shuffle}
      random_noise: {attack: random_noise}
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
      drift: {attack: drift}
      blind_drift: {attack: blind_drift}
  - method: {near half: {n_byzantine: 13}}
    attack:
      hidden_shift of 1: {attack: hidden_shift, attack_kwargs: {size: 1}}
      hidden_shift of 2: {attack: hidden_shift, attack_kwargs: {noise: cancelled}}
      ipm: {attack: ipm}
  - method: {trimmed mean: {aggregator: [arc, trimmed_mean], n_byzantine: 9}}
    attack:
      hidden_shift along principal: {attack: hidden_shift, attack_kwargs: {noise: cancelled, towards: principal}}
      ipm: {attack: ipm}
