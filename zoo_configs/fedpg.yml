# FedPG with its default defence, tuned for each environment. Any other env gets the constructor's defaults.
# n_timesteps is only the upper bound that RL Zoo needs, where n_rounds is given.

default: &default
  policy: MlpPolicy
  n_timesteps: !!float 2e7

# A small network solves it as well, at five times the speed.
CartPole-v1:
  <<: *default
  n_timesteps: !!float 2.4e7
  n_rounds: 100
  policy_kwargs: "dict(net_arch=[16, 16], activation_fn=nn.ReLU)"
