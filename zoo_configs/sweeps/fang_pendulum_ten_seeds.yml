title: "FedAvg on InvertedPendulum over ten seeds, with no attack"
config: fang2025
env: InvertedPendulum-v5
seeds: 10
