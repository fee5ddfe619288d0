title: "Fang et al.: FedPG-BR on CartPole over ten seeds, with no attack"
config: fang2025
env: CartPole-v1
seeds: 10
set: {aggregator: fedpg_br}
