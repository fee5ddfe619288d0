title: "The LunarLander cells that Fang et al. quote"
config: fang2025
env: LunarLander-v3
seeds: 1
set: {aggregator: median}
grid:
  - {attack: none, n_groups: 1}
  - {attack: normalized, n_groups: [1, 5]}
