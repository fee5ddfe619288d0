"""From settings and a method to a server."""

import copy
import functools

from sb3_frl import limits, rng
from sb3_frl.aggregators import make_pipeline
from sb3_frl.federation.adversary import Adversary, make_attack
from sb3_frl.federation.group import Group
from sb3_frl.federation.placement import deal, place
from sb3_frl.federation.server import Server
from sb3_frl.methods.base import Method
from sb3_frl.methods.learners import PolicyLearner
from sb3_frl.policies.isolation import seeded


def make_server(method: Method, seed: int) -> tuple[Server, list[PolicyLearner]]:
    """The server, and each group's learner. Groups share no random stream, and no instance of a rule."""
    settings = method.settings
    members = deal(settings.agent_count, settings.n_groups)
    attack, threat = make_attack(settings.attack, settings.attack_kwargs)
    if attack is not None and attack.poison is not None:
        spaces = copy.deepcopy([method.observation_space, method.action_space])
        attack.poison.check(*(space.sample() for space in spaces))
    groups, learners = [], []
    for index, agents in enumerate(members):
        pipeline = make_pipeline(settings.aggregator, settings.aggregator_kwargs)
        with seeded(rng.seed(seed, "initialisation", index)):
            learners.append(learner := method.make_learner())
        limits.UPDATE_VALUES.check(settings.agent_count * learner.flat.size)
        groups.append(Group(index, agents, settings.agent_count, learner, pipeline, method.workload))
    placement = functools.partial(place, settings.placement, settings.attacker_count, members)
    adversary = Adversary(attack, threat, placement, seed)
    return Server(
        seed=seed, groups=groups, workload=method.workload, step=method.server_step, adversary=adversary
    ), learners
