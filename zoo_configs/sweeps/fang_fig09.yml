title: "Fang et al., Figure 9: the number of agents"
config: fang2025
env: CartPole-v1
seeds: 3
grid:
  aggregator: [fedavg, trimmed_mean, median, fedpg_br]
  attack: [none, random_action, random_noise, trim, shejwalkar, normalized]
  agents:
    30: {n_groups: 5}
    50: {n_agents: 50, n_groups: 7}
    70: {n_agents: 70, n_groups: 7}
    90: {n_agents: 90, n_groups: 9}
