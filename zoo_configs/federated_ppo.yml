# Federated PPO. n_timesteps counts the steps of all sites.

default: &default
  policy: MlpPolicy
  algorithm: PPO
  n_agents: 10
  n_timesteps: !!float 1e6
  local_steps: 2048

# PPO's own settings, for speed. Those of the federation are the defaults.
CartPole-v1:
  <<: *default
  n_timesteps: !!float 6e5
  envs_per_site: 16
  learning_rate: !!float 3e-3
  algorithm_kwargs: {n_steps: 128, batch_size: 512, n_epochs: 6}
