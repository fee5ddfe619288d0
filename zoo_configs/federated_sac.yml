# Federated SAC. n_timesteps counts the steps of all sites.

default: &default
  policy: MlpPolicy
  algorithm: SAC
  n_agents: 5
  n_timesteps: !!float 5e5
  local_steps: 256

Pendulum-v1:
  <<: *default
  n_timesteps: !!float 4e4
  local_steps: 200
  learning_rate: !!float 1e-3
  gamma: 0.98
  policy_kwargs: "dict(net_arch=[64, 64])"
  algorithm_kwargs: {buffer_size: 50000, batch_size: 128}
