"""Five PPO models vote, one of them trained on flipped rewards, and the vote comes with a certificate."""

import argparse

import gymnasium as gym
from stable_baselines3 import PPO

from sb3_frl import EnsembleVotingPolicy, evaluate_ensemble
from sb3_frl.wrappers import FlipReward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20_000)
steps = parser.parse_args().steps

envs = [gym.make("CartPole-v1") for _ in range(4)] + [FlipReward(gym.make("CartPole-v1"))]
models = [PPO("MlpPolicy", env, n_steps=512, seed=seed, device="cpu").learn(steps) for seed, env in enumerate(envs)]
ensemble = EnsembleVotingPolicy(models)

observation, _ = envs[0].reset(seed=0)
certificate = ensemble.certify(observation, n_byzantine=1)
print(f"Action {certificate.actions} stands against {certificate.tolerance} corrupted members")
for tag, value in evaluate_ensemble(ensemble, "CartPole-v1", n_eval_episodes=3).items():
    print(f"{tag:<36}{value:.2f}")
