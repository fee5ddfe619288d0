# Federated PPO. n_timesteps counts the steps of all sites.

default: &default
  policy: MlpPolicy
  algorithm: PPO
  n_agents: 10
  n_timesteps: !!float 1e6
  local_steps: 2048

# Made for sites that differ, under attack. The sites share a critic, which attackers can spoil, so advantages do
# not lean on it (gae_lambda 1). The server's rate falls to 0, so that late noise cannot undo what was learned.
CartPole-v1:
  <<: *default
  envs_per_site: 16
  momentum: 0.6
  learning_rate: !!float 3e-3
  server_learning_rate: lin_1.5
  algorithm_kwargs: {n_steps: 128, batch_size: 512, n_epochs: 6, gae_lambda: 1.0}
