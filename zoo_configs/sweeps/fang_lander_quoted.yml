title: "The LunarLander cells that Fang et al. quote"
config: fang2025
env: LunarLander-v3
seeds: 3
curve_points: 4
set: {aggregator: median}
grid:
  - {attack: none, n_groups: 1}
  - {attack: normalized, n_groups: [1, 5]}
