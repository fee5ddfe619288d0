"""Everything that has a name, as text."""

from typing import Any

from sb3_frl.aggregators import AGGREGATORS
from sb3_frl.algorithms import configs
from sb3_frl.algorithms.named_wrappers import WRAPPERS
from sb3_frl.attacks import ATTACKS
from sb3_frl.experiments.metrics import METRICS
from sb3_frl.experiments.plan import SWEEPS
from sb3_frl.federation.steps import SERVER_STEPS
from sb3_frl.registry import Registry, keywords
from sb3_frl.rollouts.estimators import ESTIMATORS
from sb3_frl.storage import yaml_files


def _parts(registry: Registry[Any]) -> dict[str, str]:
    lines = {}
    for name in registry.names:
        part = registry.find(name)
        options = f" [{', '.join(registry.options_of(part))}]" if registry.options_of(part) else ""
        lines[name] = (part.__doc__ or "").strip().partition("\n")[0] + options
    return lines


def catalogue() -> str:
    sections = {
        "Aggregators (all take max_byzantine)": _parts(AGGREGATORS),
        "Attacks (all take start_round and knowledge)": _parts(ATTACKS),
        "Estimators": _parts(ESTIMATORS),
        "Server steps": _parts(SERVER_STEPS),
        "Metrics (all take column)": _parts(METRICS),
        "Wrappers of your own": {name: ", ".join(keywords(cls)) for name, cls in WRAPPERS.custom.items()},
        "Configs": {name: ", ".join(yaml_files.read(configs.locate(name))) for name in configs.names()},
        "Sweeps": {name: yaml_files.read(SWEEPS / f"{name}.yml").get("title", "") for name in configs.names(SWEEPS)},
    }
    blocks = (
        [title, *(f"  {name:<22}{text}" for name, text in lines.items())] for title, lines in sections.items() if lines
    )
    return "\n\n".join("\n".join(block) for block in blocks)
