# The first fifth of the paper's training: about 2,000 episodes per agent. fan_cheetah has all of it.
title: "Fan et al.: FedPG-BR on HalfCheetah, with and without attackers"
config: fan2021
env: HalfCheetah-v5
seeds: 1
set: {n_rounds: 42}
grid:
  attack: [none, sign_flip]
