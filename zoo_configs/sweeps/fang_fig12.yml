title: "Fang et al., Figure 12: partial knowledge"
config: fang2025
env: CartPole-v1
seeds: 3
set: {attack_kwargs.knowledge: partial}
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [trim, shejwalkar, normalized]
  n_groups: [1, 5]
