# FedPG with its default defence, tuned for each environment. Any other env gets the constructor's defaults.

default: &default
  policy: MlpPolicy
  n_timesteps: !!float 2e7

# A small network solves these two as well, several times as fast.
CartPole-v1:
  <<: *default
  policy_kwargs: "dict(net_arch=[16, 16], activation_fn=nn.ReLU)"

InvertedPendulum-v5:
  <<: *default
  n_timesteps: !!float 3e7
  policy_kwargs: "dict(net_arch=[32, 32], log_std_init=-1.0)"

LunarLander-v3:
  <<: *default
  n_timesteps: !!float 3e7
