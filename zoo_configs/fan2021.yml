# Fan et al., "Fault-Tolerant Federated Reinforcement Learning with Theoretical Guarantee" (NeurIPS 2021), with the
# settings of its reference code. As given this is FedPG-BR. The paper's baselines take the middle of the range as
# a fixed batch_size: GPOMDP is `aggregator: fedavg`, and SVRPG adds `server_step: svrpg`.
# The code's "random action" is our constant_action.
# n_timesteps is only the upper bound that RL Zoo needs.

CartPole-v1: &cartpole
  policy: MlpPolicy
  n_timesteps: !!float 4e7
  n_agents: 10
  n_rounds: 313
  batch_size: [12, 20]
  learning_rate: !!float 1e-3
  gamma: 0.999
  horizon: 500
  estimator: whitened
  momentum: 0.0
  normalize_observations: false
  policy_kwargs: "dict(net_arch=[16, 16], activation_fn=nn.ReLU, output_tanh=True, uniform_init=True, optimizer_kwargs=dict(betas=(0.9, 0.999)))"
  aggregator: fedpg_br
  aggregator_kwargs:
    max_byzantine: 0.3
    fedpg_br: {sigma: 0.06, delta: 0.6}
  server_step_kwargs:
    scsg: {batch_size: 4}
    svrpg: {batch_size: 4, n_steps: 3}
  attack_kwargs:
    random_noise: {uniform: 3}
    variance: {per_tensor: true}

LunarLander-v3:
  <<: *cartpole
  engine: compiled
  n_timesteps: !!float 1.3e8
  batch_size: [26, 38]
  gamma: 0.99
  horizon: 1000
  policy_kwargs: "dict(net_arch=[64, 64], activation_fn=nn.Tanh, output_tanh=True, uniform_init=True, optimizer_kwargs=dict(betas=(0.9, 0.999)))"
  aggregator_kwargs:
    max_byzantine: 0.3
    fedpg_br: {sigma: 0.07, delta: 0.6}
  server_step_kwargs:
    scsg: {batch_size: 8}
    svrpg: {batch_size: 8, n_steps: 3}

HalfCheetah-v5:
  <<: *cartpole
  n_timesteps: !!float 6.5e7
  n_rounds: 209
  batch_size: [46, 50]
  learning_rate: !!float 8e-5
  gamma: 0.995
  policy_kwargs: "dict(net_arch=[64, 64], activation_fn=nn.Tanh, output_tanh=True, uniform_init=True, log_std_init=-2.0, optimizer_kwargs=dict(betas=(0.9, 0.999)))"
  aggregator_kwargs:
    max_byzantine: 0.3
    fedpg_br: {sigma: 0.9, delta: 0.6}
  server_step_kwargs:
    scsg: {batch_size: 16}
    svrpg: {batch_size: 16, n_steps: 3}
