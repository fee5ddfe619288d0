"""A model whose agents are real sites, which it reaches through something else and not through envs of its own."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from sb3_frl import limits
from sb3_frl.algorithms.environment import SERVER_ENV_NOT_SAVED
from sb3_frl.federation.messages import Broadcast, Reply
from sb3_frl.methods.base import RewardScaling
from sb3_frl.settings import make_settings

if TYPE_CHECKING:
    from sb3_frl.algorithms.base import FederatedAlgorithm


class RemoteSites(Protocol):
    def exchange(self, broadcasts: Sequence[Broadcast]) -> list[Reply]:
        """The replies of enough agents to finish the round. Anything in them may be false."""


def check(model: FederatedAlgorithm) -> None:
    """Raise unless real sites can train this model. Its env, if it has one, is only the server's own."""
    attack, server_env = model.server.adversary.attack, model.settings.server_env
    if model.remote_sites is not None:
        raise ValueError("This model is being served already")
    if attack is not None and attack.poison:
        raise ValueError(
            "A server cannot poison the experience of real sites: leave out the attack, and wrap a site's env instead"
        )
    if model.fixed_statistics:
        raise ValueError(
            "This model takes the output of a VecNormalize, which sites do not have: "
            "train one with normalize_observations=True"
        )
    has_env = model._environment is not None or model.env_recipe is not None
    if not has_env and server_env is not None and server_env != SERVER_ENV_NOT_SAVED:
        model.set_env(server_env)
    elif not has_env and model.server.needs_env:
        raise ValueError(
            "This aggregator or server step plays episodes on the server: pass server_env= with an env that you trust"
        )


def reward_scaling(model: FederatedAlgorithm) -> RewardScaling:
    """What the model's env asks of its sites."""
    if model._environment is None and not (model.env_recipe and model.env_recipe.normalize):
        return model.reward_scaling
    return model.environment.rewards


@contextlib.contextmanager
def training_at(model: FederatedAlgorithm, sites: RemoteSites) -> Iterator[None]:
    model.remote_sites = sites
    try:
        yield
    finally:
        model.remote_sites = None
        if model._environment is not None and len(model._environment.sites.sources) != model.n_agents:
            del model.env


def why_no_more_agents(model: FederatedAlgorithm) -> str:
    """Empty if there can be more."""
    if model.settings.n_groups > 1:
        return "the groups of an ensemble are dealt once"
    return "" if model.settings.attack is None else "a simulated attack is placed among the agents"


def seat(model: FederatedAlgorithm, agent: int) -> None:
    """Give an agent id to a new site. An id beyond the last adds agents."""
    if agent >= model.n_agents and (reason := why_no_more_agents(model)):
        raise ValueError(f"No agent can be added, because {reason}")
    settings = make_settings(model.settings_class, vars(model.settings) | {"n_agents": max(model.n_agents, agent + 1)})
    limits.UPDATE_VALUES.check(settings.agent_count * model.learners[0].flat.size)
    model.server.seat(agent)
    model.method.settings = settings
    model.agent_momentum.last.pop(agent, None)
