title: "FedPG-BR on CartPole over ten seeds"
config: fang2025
env: CartPole-v1
seeds: 10
set: {aggregator: fedpg_br}
grid:
- {attack: none, n_groups: 1}
- {attack: normalized, n_groups: [1, 5]}
