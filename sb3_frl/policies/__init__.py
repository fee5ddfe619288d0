"""The torch side: FedPG's policies, and views of any SB3 policy as flat vectors or as a plain MLP."""

from sb3_frl.policies.actors import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
