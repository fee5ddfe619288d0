title: "History and the default on LunarLander"
env: LunarLander-v3
seeds: 10
test_episodes: 30
curve_points: 4
set: {n_rounds: 200, engine: compiled}
grid:
  - aggregator: [history, [arc, trimmed_mean]]
    attack: none
  - aggregator: [history, [arc, trimmed_mean]]
    n_byzantine: [9, 13]
    attack:
      hidden_shift: {attack: hidden_shift, attack_kwargs: {noise: cancelled}}
      hidden_shift along principal: {attack: hidden_shift, attack_kwargs: {noise: cancelled, towards: principal}}
      hidden_reversal: {attack: hidden_reversal, attack_kwargs: {noise: cancelled, size: 1}}
      frame: {attack: frame}
      decoy: {attack: decoy, attack_kwargs: {decoys: spread}}
      false_reports: {attack: false_reports}
      sign_flip in bursts: {attack: sign_flip, attack_kwargs: {start_round: 20, burst: 2, pause: 18}}
      blind_drift: {attack: blind_drift}
      mimic: {attack: mimic}
      adaptive: {attack: adaptive}
  - aggregator: fedavg
    attack: none
    n_agents: [30, 21, 1]
