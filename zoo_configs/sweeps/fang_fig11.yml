title: "Fang et al., Figure 11: perturbation vectors"
config: fang2025
env: CartPole-v1
seeds: 3
set: {attack: normalized}
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  perturbation:
    uv: {attack_kwargs.perturbation: uv}
    std: {attack_kwargs.perturbation: std}
    sgn: {}
  n_groups: [1, 5]
