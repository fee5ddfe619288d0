title: "Fan et al.: HalfCheetah"
config: fan2021
env: HalfCheetah-v5
seeds: 1
grid:
  - method: &methods
      GPOMDP: {aggregator: fedavg, batch_size: 48}
      SVRPG: {aggregator: fedavg, server_step: svrpg, batch_size: 48}
      FedPG-BR: {}
    attack: none
    n_agents: [1, 3, 10]
  - method: *methods
    # What Fan's code runs as "random action" is constant_action.
    attack: [random_noise, constant_action, sign_flip, variance, random_action, reward_flip, reward_shuffle, zero]
    n_agents: 10
