"""30 agents train CartPole while 9 of them run the Normalized attack."""

import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_frl import FedPG

model = FedPG("MlpPolicy", "CartPole-v1", aggregator="median", attack="normalized", tensorboard_log="logs")
model.learn(progress_bar=True)

mean, deviation = evaluate_policy(model, Monitor(gym.make("CartPole-v1")))
print(f"Test reward: {mean:.1f} +/- {deviation:.1f} ({model.num_timesteps:,} steps on the {model.engine_name} engine)")
print(f"See the curves with: tensorboard --logdir {model.logger.dir}")
