"""Attacks: what simulated Byzantine agents send."""

from sb3_frl.attacks.adaptive import Adaptive
from sb3_frl.attacks.backdoor import Backdoor
from sb3_frl.attacks.base import Attack, Claims, FunctionAttack, View
from sb3_frl.attacks.blind import Nan, RandomNoise, SignFlip, Variance, Zero
from sb3_frl.attacks.data import ConstantAction, RandomAction, RewardFlip, RewardShuffle
from sb3_frl.attacks.drift import BlindDrift, Drift
from sb3_frl.attacks.informed import Mimic, Trim
from sb3_frl.attacks.normalized import Normalized
from sb3_frl.attacks.poison import Affine, Poison
from sb3_frl.attacks.shifts import Alie, Ipm, MinMax, MinSum, Shejwalkar
from sb3_frl.attacks.stealth import AcrossGroups, Decoy, FalseReports, Frame, HiddenReversal, HiddenShift
from sb3_frl.registry import Registry

__all__ = ["ATTACKS", "Affine", "Attack", "Claims", "Poison", "View", "register_attack"]

ATTACKS: Registry[Attack] = Registry(
    "attack",
    {
        "random_action": RandomAction,
        "constant_action": ConstantAction,
        "reward_flip": RewardFlip,
        "reward_shuffle": RewardShuffle,
        "random_noise": RandomNoise,
        "sign_flip": SignFlip,
        "zero": Zero,
        "nan": Nan,
        "variance": Variance,
        "trim": Trim,
        "mimic": Mimic,
        "shejwalkar": Shejwalkar,
        "min_max": MinMax,
        "min_sum": MinSum,
        "alie": Alie,
        "ipm": Ipm,
        "normalized": Normalized,
        "drift": Drift,
        "blind_drift": BlindDrift,
        "hidden_shift": HiddenShift,
        "hidden_reversal": HiddenReversal,
        "decoy": Decoy,
        "frame": Frame,
        "false_reports": FalseReports,
        "across_groups": AcrossGroups,
        "adaptive": Adaptive,
        "backdoor": Backdoor,
    },
    bases=(Attack,),
    adapt=FunctionAttack,
)
register_attack = ATTACKS.register
