# Federated PPO. n_timesteps counts the steps of all sites.

default: &default
  policy: MlpPolicy
  algorithm: PPO
  n_agents: 10
  n_timesteps: !!float 1e6
  local_steps: 2048

CartPole-v1:
  <<: *default
  n_timesteps: !!float 2e5
  local_steps: 512
  learning_rate: !!float 1e-3
  gamma: 0.98
  algorithm_kwargs: {n_steps: 512, batch_size: 128, gae_lambda: 0.8}
