# 187 rounds of 16 episodes are 2,992 episodes per agent.
title: "The defaults on LunarLander"
env: LunarLander-v3
seeds: 1
test_episodes: 50
set: {n_rounds: 187, engine: compiled}
grid:
  attack: [normalized, adaptive]
