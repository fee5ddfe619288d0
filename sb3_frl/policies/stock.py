"""What is known of a policy because its code is a library's."""

from typing import Any

from stable_baselines3.common.policies import BasePolicy

_LIBRARIES = ("stable_baselines3", "sb3_contrib", "sb3_frl")


def is_stock(owner: object, *methods: str) -> bool:
    """Whether those of these methods that it has are SB3's, sb3-contrib's or ours."""
    found: list[Any] = [getattr(owner, name) for name in methods if hasattr(owner, name)]
    return all(str(getattr(method, "__module__", "")).partition(".")[0] in _LIBRARIES for method in found)


def meaning_of_weights(policy: BasePolicy) -> dict[str, object]:
    """The arguments that change how a policy acts, and not the shapes of its weights."""
    return {
        "activation_fn": getattr(getattr(policy, "activation_fn", None), "__name__", None),
        "squash_output": bool(policy.squash_output),
        "normalize_images": bool(policy.normalize_images),
    }


def require_meaning(policy: BasePolicy, trained: dict[str, object]) -> None:
    for name, value in meaning_of_weights(policy).items():
        if trained[name] not in (value, None):
            raise ValueError(
                f"The networks were trained with {name}={trained[name]}, and would act differently with {value}: "
                "give policy_kwargs the value from training"
            )
