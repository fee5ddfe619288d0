# The sites are those of `heating_sites(8)`, rounded.
title: "History and the default on 8 houses"
env: sb3_frl/Heating-v0
seeds: 10
test_episodes: 10
curve_points: 4
set:
  n_rounds: 100
  sites:
    - &site0 {env_kwargs: {heat_loss: 227, climate: 273.5, prices: &flat [
        240, 240, 240, 240, 240, 240, 240, 240, 240, 240, 240, 240,
        240, 240, 240, 240, 240, 240, 240, 240, 240, 240, 240, 240]}}
    - &site1 {env_kwargs: {heat_loss: 108, climate: 270.2, prices: &night [
        120, 120, 120, 120, 120, 120, 300, 300, 300, 300, 300, 300,
        300, 300, 300, 300, 300, 300, 300, 300, 300, 300, 120, 120]}}
    - &site2 {env_kwargs: {heat_loss: 263, climate: 281.9}}
    - &site3 {env_kwargs: {heat_loss: 221, climate: 279.5, prices: *flat}}
    - &site4 {env_kwargs: {heat_loss: 209, climate: 282.2, prices: *night}}
    - &site5 {env_kwargs: {heat_loss: 263, climate: 270.0}}
    - &site6 {env_kwargs: {heat_loss: 271, climate: 270.4, prices: *flat}}
    - &site7 {env_kwargs: {heat_loss: 246, climate: 272.3, prices: *night}}
grid:
  - aggregator: [history, [arc, trimmed_mean]]
    attack: none
  - aggregator: [history, [arc, trimmed_mean]]
    n_byzantine: 2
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
    n_agents: 8
  - aggregator: fedavg
    attack: none
    n_agents: 1
    site:
      0: {sites: [*site0]}
      1: {sites: [*site1]}
      2: {sites: [*site2]}
      3: {sites: [*site3]}
      4: {sites: [*site4]}
      5: {sites: [*site5]}
      6: {sites: [*site6]}
      7: {sites: [*site7]}
