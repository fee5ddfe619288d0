"""An ensemble's members as constructor arguments, for saving, and back."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.policies import BasePolicy

#: Constructor arguments that SB3 and sb3-contrib leave out of their own lists.
_LEFT_OUT = {"share_features_extractor", "shared_lstm", "enable_critic_lstm", "lstm_kwargs"}
_LEFT_OUT |= {"batch_norm", "batch_norm_momentum", "batch_norm_eps", "renorm_warmup_steps"}


def _arguments(policy: Any) -> dict[str, Any]:
    known = getattr(policy, "actor_kwargs", {}) | vars(policy)
    arguments = policy._get_constructor_parameters() | {name: known[name] for name in sorted(_LEFT_OUT & known.keys())}
    if lstm := getattr(policy, "lstm_actor", None):
        arguments |= {"lstm_hidden_size": lstm.hidden_size, "n_lstm_layers": lstm.num_layers}
    return arguments


def flatten(policy: Any, entries: dict[str, Any]) -> Any:
    """The tree of ensembles, whose leaves number the policies. Their arguments go to `entries`."""
    if hasattr(policy, "members"):
        return {"vote": policy.vote, "trim": policy.trim, "members": [flatten(m, entries) for m in policy.members]}
    index = sum(name.endswith(".policy_class") for name in entries)
    arguments = _arguments(policy) | {"policy_class": type(policy)}
    entries |= {f"{index}.{name}": None if name == "lr_schedule" else value for name, value in arguments.items()}
    return index


def rebuild(layout: Any, entries: Mapping[str, Any], ensemble_class: type[Any]) -> BasePolicy:
    if isinstance(layout, dict):
        members = [rebuild(member, entries, ensemble_class) for member in layout["members"]]
        return ensemble_class(members, layout["vote"], layout["trim"])
    arguments = {name.partition(".")[2]: value for name, value in entries.items() if name.startswith(f"{layout}.")}
    cls = arguments.pop("policy_class")
    if "lr_schedule" in arguments:
        arguments["lr_schedule"] = BasePolicy._dummy_schedule
    return cls(**arguments)
