"""Setting up what FedPG and Federated share: the settings, the sites, the groups and their policies."""

import functools
import secrets
import weakref
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_frl import limits, rng
from sb3_frl.agents.cluster import call_at_site, connect
from sb3_frl.agents.crews import why_local
from sb3_frl.agents.momentum import Beta, Momentum
from sb3_frl.agents.team import Crew, Team
from sb3_frl.aggregators import make_pipeline
from sb3_frl.algorithms.budget import Budget
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.algorithms.settings import Settings, make_settings
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.federation.adversary import Adversary
from sb3_frl.federation.groups import deal, place
from sb3_frl.federation.inbox import Inbox
from sb3_frl.federation.messages import Fault
from sb3_frl.federation.round import Federation, RoundReport
from sb3_frl.federation.steps import Learner, Plain
from sb3_frl.policies.isolation import seeded
from sb3_frl.policies.spaces import check_actions, check_observations
from sb3_frl.registry import unknown
from sb3_frl.rollouts.sites import Site, SpacesOnly, make_sites, require_same_spaces

#: In a loaded model's settings: the server had an env of its own, and envs are not saved.
SERVER_ENV_NOT_SAVED = "<not saved>"
#: Settings that may be assigned to on a model.
_ASSIGNABLE = ("learning_rate", "n_rounds", "tensorboard_log", "verbose", "seed", "device", "policy_kwargs")


def _close_all(parts: list[Any]) -> None:
    while parts:
        parts.pop().close()


class FederationCore(BaseAlgorithm):
    settings_class: ClassVar[type[Settings]]
    #: VecEnv wrappers that the subclass honours without stepping them.
    _look_through: ClassVar[tuple[type, ...]] = ()

    def __init__(self, policy: Any, env: Any, arguments: Mapping[str, Any]) -> None:
        if isinstance(env, list | tuple):
            if not env or arguments["n_agents"] not in (None, len(env)):
                raise ValueError(
                    f"The list of {len(env)} envs sets n_agents: give one env for each agent, or one for all"
                )
            arguments = {**arguments, "n_agents": len(env)}
        self.settings: Any = make_settings(self.settings_class, arguments)
        settings = self.settings
        self._policy_argument = policy
        self._entropy = self._first_entropy = secrets.randbits(63) if settings.seed is None else settings.seed
        self.groups = deal(settings.agent_count, settings.n_groups)
        self._federation = Federation(
            self._entropy,
            self.groups,
            [],
            make_pipeline(settings.aggregator, settings.aggregator_kwargs),
            Adversary(settings.attack, settings.attack_kwargs, []),
            Plain(),
            participation=settings.participation,
        )
        self._configure()
        self._federation.pipeline.check(min(map(self._federation.n_invited, range(settings.n_groups))))
        self._place_attackers()

        #: The last faults: ``(round, Fault)``.
        self.faults: deque[tuple[int, Fault]] = deque(maxlen=1000)
        #: Totals of rejected replies, ``missing`` replies, ``screened`` rows and ``skipped_steps``.
        self.counts: Counter[str] = Counter()
        self.env_recipe: EnvRecipe | None = None
        self._group_steps = [0] * settings.n_groups
        self._scheduled_rounds, self._budget = 0, Budget(None, None)
        self._learning_began = [False] * settings.n_groups
        self._inbox: Inbox | None = None
        self._report: RoundReport | None = None
        self._sites: list[Site] = []
        self._crew: Crew | None = None
        self._server: Any = None
        self._own_site: Site | None = None
        self._own_team: Team | None = None
        self._open: list[Any] = []
        weakref.finalize(self, _close_all, self._open).atexit = False

        sites = [] if isinstance(env, SpacesOnly) else self._make_sites(env)
        policy_class, sb3_env = self._policy_class(policy), self._sb3_env(env, sites)
        check_observations(sb3_env.observation_space, policy)
        check_actions(sb3_env.action_space)
        super().__init__(
            policy_class,
            sb3_env,
            settings.learning_rate,
            settings.policy_kwargs,
            settings.stats_window_size,
            settings.tensorboard_log,
            settings.verbose,
            settings.device,
            support_multi_env=True,
            seed=settings.seed,
        )
        self._setup_model()
        if sites:
            self._connect(env, sites)
        else:
            self.env = None

    # What a subclass decides.

    def _configure(self) -> None:
        """Check the subclass's own settings, and complete the federation."""

    @abstractmethod
    def _policy_aliases(self) -> Mapping[str, type[BasePolicy]]: ...

    @abstractmethod
    def _make_group(self) -> tuple[BasePolicy, Learner]: ...

    @abstractmethod
    def _momentum_factor(self) -> Beta: ...

    @abstractmethod
    def _check_sites(self, sites: Sequence[Site]) -> str:
        """Refuse sites that cannot be used, and return the engine's name."""

    @abstractmethod
    def _make_team(self, sites: Sequence[Site], seed: int) -> Team: ...

    @abstractmethod
    def _make_server(self, sites: Sequence[Site]) -> Any: ...

    def _use_normalizer(self, normalizer: VecNormalize | None) -> None:
        """Take note of the ``VecNormalize`` around the envs, if the subclass honours it itself."""

    def _expected_steps(self) -> int:
        """An agent's steps in one round, if they are known beforehand."""
        return 0

    # Settings as attributes.

    def __getattr__(self, name: str) -> Any:
        if "settings" in vars(self) and name in vars(self.settings):
            return getattr(self.settings, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.settings_class.__dataclass_fields__ and name not in _ASSIGNABLE:
            raise AttributeError(f"{name} is fixed at construction: save the model and pass {name}= to load")
        super().__setattr__(name, value)

    @property
    def n_agents(self) -> int:
        return self.settings.agent_count

    @property
    def n_byzantine(self) -> int:
        return len(self.byzantine)

    @property
    def num_rounds(self) -> int:
        """Rounds trained in all. Random draws are keyed by it, so it never starts again from 0."""
        return self._federation.round

    # Setting up.

    def _policy_class(self, policy: Any) -> type[BasePolicy]:
        if isinstance(policy, type) and issubclass(policy, BasePolicy):
            return policy
        if not isinstance(policy, str) or policy not in self._policy_aliases():
            raise unknown("policy", policy, self._policy_aliases())
        return self._policy_aliases()[policy]

    def _place_attackers(self) -> None:
        count = self.settings.attacker_count
        self.byzantine = place(self.settings.placement, count, self.groups, self._first_entropy) if count else []
        self._federation.adversary.byzantine = frozenset(self.byzantine)

    def _setup_model(self) -> None:
        self.policies: list[BasePolicy] = []
        learners = []
        for group in range(len(self.groups)):
            with seeded(rng.seed(self._entropy, "initialisation", group)):
                policy, learner = self._make_group()
            size = len(learner.parameters())
            limits.UPDATE_VALUES.check(self.n_agents * size)
            self.policies.append(policy)
            learners.append(learner)
        self._federation.learners = learners
        self.policy = EnsembleVotingPolicy(self.policies, self.settings.vote) if len(learners) > 1 else self.policies[0]
        self._momentum = Momentum(self._momentum_factor(), self.n_agents)

    def _make_sites(self, env: Any) -> list[Site]:
        if isinstance(env, list | tuple) and len(env) != self.n_agents:
            raise ValueError(
                f"This model has {self.n_agents} agents, but the list has {len(env)} envs: give one for each"
            )
        cluster, resources = self.settings.cluster, self.settings.resources
        remote = functools.partial(call_at_site, cluster, resources) if cluster and connect(cluster) else None
        return make_sites(env, self.n_agents, look_through=self._look_through, call_at_site=remote)

    @staticmethod
    def _sb3_env(env: Any, sites: Sequence[Site]) -> gym.Env | VecEnv:
        """What ``get_env()`` wraps: the user's VecEnv, or the first site's env."""
        if isinstance(env, VecEnv | SpacesOnly):
            return env
        return sites[0].env or SpacesOnly(*sites[0].facts[:2])

    def _connect(self, env: Any, sites: list[Site]) -> None:
        """Check that the sites suit this model, and only then take them on."""
        normalizer = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
        if len(self.groups) > 1 and normalizer is not None and normalizer.training:
            raise ValueError(
                "VecNormalize would couple the groups: one group's attackers could move the statistics that all "
                "use, which voids the certificate. Freeze it (training=False), or use n_groups=1"
            )
        server_site = self._server_site(env, sites) if self._federation.needs_server_env else None
        self._adopt(sites)
        self._own_site = server_site
        self._use_normalizer(normalizer)
        self._momentum.fit(len(self._federation.learners[0].parameters()))
        plain_id = isinstance(env, str) and ":" not in env
        self.env_recipe = EnvRecipe(env_id=env.strip()) if plain_id else None

    def _adopt(self, sites: list[Site]) -> None:
        if reason := why_local(sites):
            for name in ("cluster", "deadline"):
                if getattr(self.settings, name) is not None:
                    raise ValueError(f"{name}= needs agents in other processes, but {reason}. Pass a factory instead")
        self.engine_name = self._check_sites(sites)
        self.close()
        self._sites = sites
        if reason and self.verbose and self.engine_name != "compiled":
            print(f"Using one core: {reason}")

    def _server_site(self, env: Any, sites: Sequence[Site]) -> Site:
        server_env = self.settings.server_env
        differ = len(set(sites)) > 1 and not isinstance(env, VecEnv)
        if server_env is None and not differ and sites[0].env is not None:
            return sites[0]
        if server_env is None or (isinstance(server_env, str) and server_env == SERVER_ENV_NOT_SAVED):
            raise ValueError(
                "This aggregator or server step plays episodes on the server, which cannot borrow an agent's env "
                "here: pass server_env= with an env that you trust"
            )
        (site,) = make_sites(server_env, 1)
        require_same_spaces(site, sites[0], "server_env")
        return site

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on other envs from now on. `env` takes all the forms that the constructor takes."""
        sites = self._make_sites(env)
        wrapped = self._wrap_env(self._sb3_env(env, sites), self.verbose)
        check_for_correct_spaces(wrapped, self.observation_space, self.action_space)
        self._connect(env, sites)
        self.env, self.n_envs, self._vec_normalize_env = wrapped, wrapped.num_envs, unwrap_vec_normalize(wrapped)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Key all further rounds by `seed`. No global generator is touched."""
        if seed is not None:
            self.seed = self._entropy = self._federation.seed = seed
            self.close()

    def _follow_env_changes(self) -> None:
        """Copies of an env would miss a change that the user or a callback made to it."""
        fresh = {site: site.refreshed() for site in set(self._sites)}
        if any(new is not old for old, new in fresh.items()):
            self._adopt([fresh[site] for site in self._sites])
            if self._own_site is not None:
                self._own_site = fresh.get(self._own_site, self._own_site)

    def close(self) -> None:
        """Stop the workers and close the copies of the envs. Training starts them again."""
        _close_all(self._open)
        self._crew = self._server = self._own_team = None

    def _opened(self, part: Any) -> Any:
        self._open.append(part)
        return part

    def _require_env(self) -> None:
        if not self._sites:
            raise ValueError("This model has no env: pass env= to load, or call set_env")
