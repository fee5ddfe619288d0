title: "How soon the paper's recipe solves CartPole with no attack"
config: fang2025
env: CartPole-v1
seeds: 3
curve_points: 104
grid:
  aggregator: [fedavg, median, fedpg_br]
