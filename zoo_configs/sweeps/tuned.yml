title: "The tuned config under attack"
config: fedpg
env: CartPole-v1
seeds: 3
curve_points: 1
grid:
  attack: [none, normalized, adaptive]
