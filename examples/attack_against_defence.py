"""A small table of attacks against defences. For seeds, intervals and figures, use `sb3-frl sweep`."""

import argparse

from sb3_frl import FedPG, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=60)
rounds = parser.parse_args().rounds

attacks = [None, "sign_flip", "normalized", "adaptive"]
defences = {"fedavg": "fedavg", "median": "median", "history": "history"}

print(f"{'12 of 30 attack':<16}" + "".join(f"{attack or 'none':>12}" for attack in attacks))
for name, aggregator in defences.items():
    print(f"{name:<16}", end="")
    for attack in attacks:
        model = FedPG(
            "MlpPolicy",
            "CartPole-v1",
            aggregator=aggregator,
            attack=attack,
            n_byzantine=attack and 12,
            n_rounds=rounds,
            seed=0,
        )
        print(f"{evaluate(model.learn()):>12.1f}", end="", flush=True)
    print()
