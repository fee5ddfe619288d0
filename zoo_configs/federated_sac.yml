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

# Few steps for each site: many updates, targets that follow quickly, and short rounds whose changes add up as in
# momentum SGD, since server_learning_rate x (1 - momentum) is about 1.
InvertedPendulum-v5:
  <<: *default
  n_timesteps: !!float 5e3
  local_steps: 20
  momentum: 0.7
  server_learning_rate: 3.5
  learning_rate: !!float 1e-3
  policy_kwargs: "dict(net_arch=[64, 64])"
  algorithm_kwargs: {buffer_size: 50000, batch_size: 128, gradient_steps: 2, tau: 0.1}
