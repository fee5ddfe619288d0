title: "Fan et al.: FedPG-BR on HalfCheetah, with and without attackers"
config: fan2021
env: HalfCheetah-v5
seeds: 1
grid:
  attack: [none, sign_flip]
