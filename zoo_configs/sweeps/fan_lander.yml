title: "Fan et al.: LunarLander"
config: fan2021
env: LunarLander-v3
seeds: 1
grid:
  - method: &methods
      GPOMDP: {aggregator: fedavg, batch_size: 32}
      SVRPG: {aggregator: fedavg, server_step: svrpg, batch_size: 32}
      FedPG-BR: {}
    attack: none
    n_agents: [1, 3, 10]
  - method: *methods
    attack: [random_noise, random_action, constant_action, sign_flip, reward_flip, reward_shuffle, zero, variance]
    n_agents: 10
