title: "Fan et al.: CartPole"
config: fan2021
env: CartPole-v1
seeds: 3
grid:
  - method: &methods
      GPOMDP: {aggregator: fedavg, batch_size: 16}
      SVRPG: {aggregator: fedavg, server_step: svrpg, batch_size: 16}
      FedPG-BR: {}
    attack: none
    n_agents: [1, 3, 10]
  - method: *methods
    attack: [random_noise, random_action, constant_action, sign_flip, reward_flip, reward_shuffle, zero, variance]
    n_agents: 10
