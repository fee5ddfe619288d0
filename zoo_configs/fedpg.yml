# FedPG with its default defence, tuned where an env has an entry. Any other env gets the constructor's defaults.

default: &default
  policy: MlpPolicy
  n_timesteps: !!float 2e7

# A smaller network is faster, and nearly as reliable.
CartPole-v1:
  <<: *default
  policy_kwargs: "dict(net_arch=[16, 16], activation_fn=nn.ReLU)"

# The defaults, for as long as they need under attack.
LunarLander-v3:
  <<: *default
  engine: compiled
  n_timesteps: !!float 9e7
  n_rounds: 187
