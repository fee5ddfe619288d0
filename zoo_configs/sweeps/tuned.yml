title: "The tuned config under attack"
config: fedpg
env: [CartPole-v1, InvertedPendulum-v5]
seeds: 3
curve_points: 1
grid:
  attack: [none, normalized, adaptive]
