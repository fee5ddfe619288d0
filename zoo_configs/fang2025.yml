# Fang, Wang and Gong, "Provably Robust Federated Reinforcement Learning" (WWW 2025): section 6.1.5, Tables 3-5.
# n_rounds is the paper's episodes per agent over batch_size. n_timesteps is only the upper bound that RL Zoo needs.
# Options under the name of a rule, a server step or an attack apply only when that one is chosen.

CartPole-v1: &cartpole
  policy: MlpPolicy
  n_timesteps: !!float 8e7
  n_agents: 30
  n_rounds: 313
  batch_size: 16
  learning_rate: !!float 1e-3
  gamma: 0.999
  horizon: 500
  estimator: whitened
  momentum: 0.0
  normalize_observations: false
  policy_kwargs: "dict(net_arch=[16, 16], activation_fn=nn.ReLU, output_tanh=True, uniform_init=True, optimizer_kwargs=dict(betas=(0.9, 0.999)))"
  aggregator: fedavg
  aggregator_kwargs:
    max_byzantine: 0.3
    fedpg_br: {sigma: 0.06, delta: 0.6}
  server_step_kwargs:
    scsg: {batch_size: 4}
    svrpg: {batch_size: 4}
  attack_kwargs:
    normalized: {search: paper, lambda_hat: 0.83, zeta_hat: 0.03}

LunarLander-v3:
  <<: *cartpole
  engine: compiled
  n_timesteps: !!float 3.5e8
  n_rounds: 157
  batch_size: 64
  learning_rate: !!float 3e-3
  gamma: 0.99
  horizon: 1000
  policy_kwargs: "dict(net_arch=[64, 64], activation_fn=nn.Tanh, output_tanh=True, uniform_init=True, optimizer_kwargs=dict(betas=(0.9, 0.999)))"
  aggregator_kwargs:
    max_byzantine: 0.3
    fedpg_br: {sigma: 0.07, delta: 0.6}
  server_step_kwargs:
    scsg: {batch_size: 8}
    svrpg: {batch_size: 8}
  attack_kwargs:
    normalized: {search: paper, lambda_hat: 1.0, zeta_hat: 0.02}

InvertedPendulum-v5:
  <<: *cartpole
  n_timesteps: !!float 1.8e8
  n_rounds: 157
  batch_size: 32
  gamma: 0.995
  horizon: 1000
  # The paper gives no action deviation. Fan's code, on which it builds, caps the log deviation at -2.
  policy_kwargs: "dict(net_arch=[64, 64], activation_fn=nn.Tanh, output_tanh=True, uniform_init=True, log_std_init=-2.0, optimizer_kwargs=dict(betas=(0.9, 0.999)))"
  aggregator_kwargs:
    max_byzantine: 0.3
    fedpg_br: {sigma: 0.25, delta: 0.6}
  server_step_kwargs:
    scsg: {batch_size: 12}
    svrpg: {batch_size: 12}
  attack_kwargs:
    normalized: {search: paper, lambda_hat: 0.83, zeta_hat: 0.2}
