"""SB3's face on a federation. A model owns a method, a server and its envs' sites, and leaves the round to them."""

import copy
import functools
import inspect
import os
import secrets
import weakref
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch as th
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_frl import registry
from sb3_frl.algorithms import configs, entries, logs, saving, training
from sb3_frl.algorithms.assembly import make_server
from sb3_frl.algorithms.environment import (
    NO_ENV,
    SERVER_ENV_NOT_SAVED,
    Environment,
    fixed_statistics,
    implied_by,
    match_statistics,
    policy_spaces,
    sources_for,
)
from sb3_frl.algorithms.evaluation import evaluate_sites
from sb3_frl.algorithms.from_sb3 import start_from
from sb3_frl.algorithms.logs import RunLog
from sb3_frl.algorithms.options import owner_of_option
from sb3_frl.algorithms.personalization import personalize
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.algorithms.remote import RemoteSites
from sb3_frl.algorithms.sb3_files import Normalizer
from sb3_frl.algorithms.to_sb3 import stock_model
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.federation.budget import Budget
from sb3_frl.federation.health import AgentHealth, health_of
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.federation.metrics import SiteMetrics
from sb3_frl.federation.report import RoundReport
from sb3_frl.frozen import frozen
from sb3_frl.methods.base import Method, RewardScaling
from sb3_frl.policies.actors import note_masks
from sb3_frl.policies.isolation import one_thread
from sb3_frl.policies.masks import takes_masks
from sb3_frl.policies.normalization import for_raw_observations
from sb3_frl.policies.spaces import check_actions, check_observations
from sb3_frl.settings import Mark, Settings, make_settings, marked
from sb3_frl.sites.momentum import Momentum
from sb3_frl.sources import normalizers
from sb3_frl.sources.base import EnvLike, EnvSource, SpacesOnly
from sb3_frl.storage import archive
from sb3_frl.storage.literals import interpret


def constructor[Init: Callable[..., None]](signature: Init) -> Init:
    """Make an ``__init__`` of a signature. Its arguments after `policy` and `env` are the class's settings."""
    parameters = inspect.signature(signature)

    @functools.wraps(signature)
    def init(self: FederatedAlgorithm, *args: object, **kwargs: object) -> None:
        registry.check_keys("argument", kwargs, parameters.parameters)
        bound = parameters.bind(self, *args, **kwargs)
        bound.apply_defaults()
        FederatedAlgorithm.__init__(**bound.arguments)

    return cast(Init, init)


class FederatedAlgorithm(BaseAlgorithm):
    #: The class's name in saved files.
    kind: ClassVar[str]
    settings_class: ClassVar[type[Settings]]
    method_class: ClassVar[Callable[..., Method]]

    def __init__(self, policy: object, env: EnvLike, **arguments: Any) -> None:
        statistics = fixed_statistics(env)
        settings = make_settings(self.settings_class, implied_by(env, arguments))
        sources = [] if isinstance(env, SpacesOnly) else sources_for(env, settings, None)
        first = env if isinstance(env, SpacesOnly) else sources[0].info
        check_observations(first.observation_space, policy)
        check_actions(first.action_space)
        method = type(self).method_class(settings, policy, *policy_spaces(env, sources))
        server, self.learners = make_server(method, secrets.randbits(63) if settings.seed is None else settings.seed)

        self._environment: Environment | None = None
        super().__init__(
            method.policy_class,
            None,
            settings.learning_rate,  # type: ignore[arg-type]
            frozen(settings.policy_kwargs or {}),
            settings.stats_window_size,
            settings.tensorboard_log,  # type: ignore[arg-type]
            settings.verbose,
            method.device,
            seed=settings.seed,
        )
        self.observation_space, self.action_space, self.n_envs = method.observation_space, method.action_space, 1
        self.policy = EnsembleVotingPolicy(self.policies, settings.vote) if settings.n_groups > 1 else self.policies[0]
        self.server, self.run_log = server, RunLog(type(self).__name__)
        self.agent_momentum = Momentum(method.site_momentum)
        self.site_metrics = SiteMetrics(settings.stats_window_size)
        self.policy_argument, self._structure = policy, training.policy_structure(self)
        self.fixed_statistics = statistics
        #: Set if the critics came in trained on normalised rewards, which the sites then go on with.
        self.reward_scaling: RewardScaling = None
        #: How to build the env again, if it came from an id or a config.
        self.env_recipe: EnvRecipe | None = None
        #: What ``learn()`` takes for `total_timesteps` if it gets none: a config's ``n_timesteps``.
        self.default_timesteps: int | None = None
        self.last_report: RoundReport | None = None
        #: Real sites, which take the place of the agents' envs while the model is served.
        self.remote_sites: RemoteSites | None = None
        self.method = method
        if sources:
            self._connect(env, sources)

    def _setup_model(self) -> None:
        """SB3's second step of construction. There is none here."""

    # Settings and state, as attributes.

    @property
    def settings(self) -> Settings:
        return self.method.settings

    @property
    def policies(self) -> list[Any]:
        """One for each group."""
        return [learner.policy for learner in self.learners]

    @property
    def groups(self) -> list[list[int]]:
        return [group.agents.tolist() for group in self.server.groups]

    @property
    def byzantine(self) -> list[int]:
        return sorted(self.server.adversary.byzantine)

    @property
    def n_agents(self) -> int:
        return self.settings.agent_count

    @property
    def n_byzantine(self) -> int:
        return len(self.byzantine)

    @property
    def num_rounds(self) -> int:
        """Rounds trained in all. It never starts again from 0."""
        return self.server.round

    @property
    def faults(self) -> deque[tuple[int, Fault]]:
        return self.server.faults

    @property
    def counts(self) -> Counter[str]:
        return self.server.counts

    @property
    def engine_name(self) -> str:
        return self.environment.sites.program.engine_name

    def health(self) -> list[AgentHealth]:
        """A dict for each agent: agent, trust, suspect, suspect_rounds, replies, missed, screened and mean_return."""
        return health_of(self.server.groups)

    @abstractmethod
    def _rate(self, progress_remaining: float) -> float: ...

    def __getattr__(self, name: str) -> Any:
        if "method" in vars(self):
            if name == "lr_schedule":
                return self._rate
            if name in vars(self.settings):
                return frozen(getattr(self.settings, name))
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """A change takes effect, or is refused."""
        name = "learning_rate" if name == "lr_schedule" else name
        if "method" not in vars(self):
            super().__setattr__(name, value)
        elif name in marked(Mark.ASSIGNABLE) and name in vars(self.settings):
            self._assign(name, value)
        elif name in vars(self.settings) or (name[0] != "_" and name in self.inner_arguments(vars(self.settings))):
            raise AttributeError(f"{name} is fixed at construction: save the model and pass {name}= to load")
        elif name not in vars(self) and not hasattr(type(self), name) and (owner := owner_of_option(name, self)):
            change = f"{owner}={{{name!r}: ...}}"
            raise AttributeError(f"{name} is fixed at construction: save the model and pass {change} to load")
        elif name == "policy":
            raise AttributeError("The policy cannot be replaced: copy its weights with set_parameters")
        else:
            super().__setattr__(name, value)

    def _assign(self, name: str, value: object) -> None:
        values = self.changed_settings(vars(self.settings), {name: value})
        self.method.settings = settings = make_settings(self.settings_class, values)
        if name in vars(self):  # SB3 reads its own copy
            super().__setattr__(name, getattr(settings, name))
        if name == "seed":
            self.server.seed = secrets.randbits(63) if settings.seed is None else settings.seed
            self.server.discard_round()
        if self._environment is not None and name in self.method.read_by_sites:
            self._environment.update(self.server.seed)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Key all further rounds by `seed`. No global generator is touched."""
        if seed is not None:
            self.seed = seed

    @classmethod
    def inner_arguments(cls, settings: Mapping[str, Any]) -> set[str]:
        """The names that are no settings of the federation, but of the algorithm that its sites run."""
        return set()

    @classmethod
    def changed_settings(cls, settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """A part's options merge with its old ones, unless the part itself changes or they are empty."""
        result = dict(settings)
        for name, value in changes.items():
            part = name.removesuffix("_kwargs")
            if part != name and value and changes.get(part, settings.get(part)) == settings.get(part):
                value = configs.merged(settings, [(name, value)])[name]
            result[name] = value
        if "attack" in changes and interpret("attack", changes["attack"]) is None:
            unused = {"n_byzantine": None, "placement": "random", "attack_kwargs": None}
            result |= {name: default for name, default in unused.items() if name not in changes}
        return result

    # Envs.

    @property
    def environment(self) -> Environment:
        """A loaded model builds its env when it first needs it."""
        if self._environment is None and (recipe := self.env_recipe) is not None:
            self.set_env(recipe.make(self.gamma))
            self.env_recipe = recipe
        if self._environment is None:
            raise ValueError(NO_ENV)
        return self._environment

    @property
    def env(self) -> VecEnv | None:
        """Built when it is first asked for: the agents play in envs of their own."""
        return None if self._environment is None else self._environment.venv

    @env.setter
    def env(self, env: EnvLike | None) -> None:
        if env is None:
            del self.env
        else:
            self.set_env(env)

    @env.deleter
    def env(self) -> None:
        self.close()
        self._environment = None

    def _connect(self, env: EnvLike, sources: list[EnvSource]) -> None:
        """Check that the envs suit this model, and only then take them on."""
        statistics = fixed_statistics(env) or self.fixed_statistics
        masked = any(source.info.has_masks for source in sources) and not isinstance(self.action_space, Box)
        if masked and self.kind == "FedPG" and not self.takes_masks:
            raise ValueError("SB3's policies ignore the env's action masks: subclass sb3_frl.policies.MlpPolicy")
        environment = Environment(
            env,
            sources,
            method=self.method,
            groups=self.groups,
            seed=self.server.seed,
            momentum=self.agent_momentum,
            statistics=statistics,
            rewards=self.reward_scaling,
        )
        if self.server.needs_env:
            environment.server_agent()
        if normalizer := normalizers.observation_normalizer(env):
            self.copy_statistics_to(normalizer)
        self.close()
        weakref.finalize(environment, environment.sites.close).atexit = False
        self._environment, self.n_envs, self.fixed_statistics = environment, environment.n_envs, statistics
        note_masks(self.policies if masked else [])
        self._vec_normalize_env = environment.normalizer
        self.env_recipe = EnvRecipe(env_id=env.strip()) if isinstance(env, str) and ":" not in env else None

    def set_env(self, env: EnvLike, force_reset: bool = True) -> None:
        """Train on other envs from now on. `env` takes all the forms that the constructor takes."""
        match_statistics(env, self.fixed_statistics, self.normalizes)
        sources = sources_for(env, self.settings, self.fixed_statistics)
        check_for_correct_spaces(SpacesOnly(*policy_spaces(env, sources)), self.observation_space, self.action_space)
        self._connect(env, sources)

    @property
    def fixed_statistics(self) -> normalizers.FixedStatistics | None:
        """Those of the ``VecNormalize`` whose output the policy takes, if it does. Every policy knows them."""
        return normalizers.statistics_of(self.policy)

    @fixed_statistics.setter
    def fixed_statistics(self, statistics: normalizers.FixedStatistics | None) -> None:
        for policy in (self.policy, *self.policies):
            vars(policy)["fixed_statistics"] = statistics

    @property
    def normalizes(self) -> bool:
        """Whether the policy normalises observations itself."""
        return bool(len(self.learners[0].scaling()[0]))

    def copy_statistics_to(self, normalizer: VecNormalize) -> None:
        """Make a ``VecNormalize`` that has no statistics give the observations that the policy takes."""
        if not normalizer.norm_obs or normalizers.has_statistics(normalizer):
            return
        if self.fixed_statistics:
            self.fixed_statistics.copy_to(normalizer)
        else:
            normalizers.switch_off(normalizer)

    def _agents_environment(self) -> Environment:
        if self.remote_sites is not None:
            raise ValueError("The agents' envs are at real sites: each does this with the model that join gives it")
        self.environment.follow_changes()
        return self.environment

    @property
    def takes_masks(self) -> bool:
        return takes_masks(self.policy)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """:param action_masks: The actions to choose among, as sb3-contrib's ``MaskablePPO`` takes them."""
        if action_masks is not None and not self.takes_masks:
            raise ValueError("Only FedPG with discrete actions and Federated with MaskablePPO take action_masks")
        masks: dict[str, Any] = {} if action_masks is None else {"action_masks": action_masks}
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def evaluate_sites(self, n_episodes: int = 10, seed: int = 0) -> np.ndarray:
        """Each agent's mean test return in its own env, played at its site. NaN for a site whose env fails."""
        sources = self._agents_environment().sites.sources
        return evaluate_sites(self.policy, sources, n_episodes, seed, getattr(self, "horizon", None))

    def personalize(
        self, n_rounds: int | None = None, *, n_episodes: int = 20, agents: Iterable[int] | None = None
    ) -> list[BasePolicy]:
        """A policy for each agent: the shared one tuned on its own env alone if that is better there, or else a copy.

        The model does not change. Each policy's ``personalization`` has the two test returns, and which was kept.

        :param n_rounds: Rounds of a site's usual work. By default as many as the model has trained, from 10 to 100.
        :param n_episodes: Test episodes for each of the two policies.
        :param agents: The ids to do this for; all by default.
        """
        return personalize(self, self._agents_environment(), n_rounds, n_episodes, agents)

    def close(self) -> None:
        """Stop the workers and close the copies of the envs. Training starts them again."""
        if self._environment is not None:
            self._environment.close()

    # Training.

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = False,
        progress_bar: bool = False,
    ) -> Self:
        """Train for `n_rounds` rounds or until the round that reaches `total_timesteps`, whichever comes first.

        With neither, train for 100 rounds. Unlike SB3's algorithms, a further call carries on by default: steps,
        schedules and the TensorBoard run continue.

        :param total_timesteps: Env steps of all agents and the server in this call. Each group gets its share.
        :param log_interval: Rounds between logs; None for no logs.
        :param reset_num_timesteps: Count steps from 0 again, restart the schedules and open a new TensorBoard run.
        """
        if total_timesteps is not None and not 0 <= total_timesteps < np.inf:
            raise ValueError(f"total_timesteps={total_timesteps} must be finite, and at least 0")
        training.follow_env_changes(self)
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = 0
            self.ep_info_buffer = None
            for group in self.server.groups:
                group.budget = Budget()
        training.plan(self, total_timesteps, from_start=False)
        logs.open_logs(self, tb_log_name, reset_num_timesteps)
        training.train(self, callback, log_interval, progress_bar)
        return self

    def resume(
        self,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        progress_bar: bool = False,
        new_budget: bool = False,
    ) -> Self:
        """Finish the last ``learn()`` call, after an interruption or from a checkpoint, with its own schedules.

        :param new_budget: Go on until the run as a whole has `n_rounds` rounds, or the config's ``n_timesteps``.
        """
        training.follow_env_changes(self)
        if new_budget or not self.server.groups[0].budget.is_planned:
            training.plan(self, None, from_start=True)
        logs.open_logs(self)
        training.train(self, callback, log_interval, progress_bar)
        return self

    def dump_logs(self) -> None:
        """Log the last round."""
        logs.dump(self)

    # The same round, driven by hand.

    def broadcast(self) -> list[Broadcast]:
        """Open the next round, unless it is open, and return what to send to each group's agents."""
        training.prepare_round(self)
        return [copy.deepcopy(sent) for sent in self.server.broadcast()]

    def reply(self, broadcast: Broadcast, agent: int) -> Reply:
        """Do an agent's work in this process, with its momentum. A site calls this on its own copy of the model."""
        self.environment.follow_changes()
        return self.environment.sites.reply(broadcast, agent, self.server.adversary.poisons(broadcast.round))

    def submit(self, reply: Reply) -> str:
        """Hand in a reply. Returns "accepted", or why not: "late", "unexpected", "duplicate" or "malformed"."""
        training.prepare_round(self)
        return training.submit(self, reply)

    def finish_round(self) -> dict[str, float]:
        """Aggregate what was handed in, step, log, and return the round's log tags. `last_report` has the rest.

        If too few have replied, this raises `TooFewAgentsError` and the round stays open.
        """
        training.prepare_round(self)
        if self._environment is not None:
            self._environment.follow_changes()
        with one_thread():
            report = training.finish_claimed_round(self)
        if not self._custom_logger:
            self._logger = self.run_log.open(self.settings.tensorboard_log, self.verbose)
        logs.log_round(self, report, 1)
        return report.tags(len(self.learners) > 1)

    # Files.

    @classmethod
    def from_config(cls, name_or_path: str | os.PathLike | None, env_id: str, **overrides: Any) -> Self:
        """Build a model from a file in RL Zoo's format, or from a shipped one by its name, such as ``"fang2025"``.

        :param overrides: Replace the file's settings. The ``*_kwargs`` merge with the file's, key by key.
        """
        return cls.from_entry(env_id, configs.merged(configs.entry(name_or_path, env_id), overrides.items()))

    @classmethod
    def from_entry(cls, env_id: str, entry: Mapping[str, Any]) -> Self:
        """Build a model from one env's entry of a config."""
        arguments, recipe, steps = entries.split(env_id, entry, registry.keywords(cls.settings_class))
        env = recipe.make(interpret("gamma", arguments.get("gamma")))
        model = cls(arguments.pop("policy", "MlpPolicy"), env, **arguments)
        model.env_recipe = None if ":" in env_id else recipe
        model.default_timesteps = steps
        return model

    @classmethod
    def from_sb3(
        cls, model: BaseAlgorithm | archive.File, env: EnvLike, *, vec_normalize: Normalizer = None, **kwargs: Any
    ) -> Self:
        """A federation that starts from an SB3 model's policy, and acts on the observations of `env` as that does.

        :param model: It does not change. A file is unpickled, as by SB3's ``load``: trusted files only.
        :param vec_normalize: The ``VecNormalize`` that it was trained under, or its file. By default the model's own.
        :param kwargs: Settings, which take the place of those that come from the model.
        """
        return start_from(cls, model, env, vec_normalize, kwargs)

    def to_sb3(self, policy: BasePolicy | None = None) -> BaseAlgorithm:
        """A stock SB3 model with the same actions, on raw observations. Its file loads without this package.

        :param policy: One of `policies`, or of those that `personalize` gave, in place of the model's own.
        """
        return stock_model(self, self.policy if policy is None else policy)

    def saved_settings(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self.settings).items() if name not in marked(Mark.MACHINE)}
        values |= {"n_agents": self.n_agents, "normalize_observations": self.normalizes}
        server_env = values["server_env"]
        if server_env is not None and not (isinstance(server_env, str) and ":" not in server_env):
            values["server_env"] = SERVER_ENV_NOT_SAVED
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {"policy": self.policy_argument, **spaces, **values}

    @staticmethod
    def _read_parameters(given: Any, device: th.device | str) -> dict[str, Any]:
        """What `set_parameters` is given, a dict or a file, as a dict of its own."""
        return dict(given if isinstance(given, dict) else load_from_zip_file(given, False, device=device)[1])

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        parameters = self._read_parameters(load_path_or_dict, device)
        if "policy" in parameters:
            parameters["policy"] = for_raw_observations(self.policy, parameters["policy"])
        super().set_parameters(parameters, exact_match, device)
        self.server.discard_round()

    def save(
        self, path: archive.File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the model to a zip, atomically. Envs are not saved; all that the next round depends on is.

        :param exclude: Settings to leave out, which then have their defaults after loading.
        :param include: Attributes of your own to save with the model.
        """
        saving.save(self, path, set(exclude or ()), include or ())

    @classmethod
    def load(
        cls,
        path: archive.File,
        env: EnvLike | None = None,
        device: th.device | str = "auto",
        custom_objects: Mapping[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        allow_pickle: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load what `save` wrote. This runs no code from the file unless `allow_pickle` is set.

        :param env: The env to go on training in. A model made from an id or a config builds that env if it needs one.
        :param custom_objects: Replacements for what was saved, by name.
        :param allow_pickle: Unpickle custom objects, such as a schedule or a rule of your own. Trusted files only.
        :param kwargs: Settings to change.
        """
        if print_system_info:
            get_system_info()
        return saving.load(cls, path, env, custom_objects or {}, {**kwargs, "device": device}, allow_pickle)
