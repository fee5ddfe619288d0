# Federated PPO. n_timesteps counts the steps of all sites.

default: &default
  policy: MlpPolicy
  algorithm: PPO
  n_agents: 10
  n_timesteps: !!float 1e6
  local_steps: 2048

CartPole-v1:
  <<: *default
  n_timesteps: !!float 6e5
  local_steps: 256
  momentum: 0.5
  learning_rate: !!float 1e-3
  algorithm_kwargs: {n_steps: 256, batch_size: 256}
