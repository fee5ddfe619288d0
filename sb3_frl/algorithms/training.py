"""A model's training loop: its budget, its callbacks, and a round with simulated or real sites."""

from typing import TYPE_CHECKING

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_frl.algorithms import callbacks, interrupts, logs
from sb3_frl.algorithms.environment import LazyServerAgent
from sb3_frl.algorithms.remote import RemoteSites
from sb3_frl.federation.messages import Reply
from sb3_frl.federation.report import RoundReport
from sb3_frl.kernels import threads
from sb3_frl.methods.base import Job
from sb3_frl.policies.isolation import one_thread

if TYPE_CHECKING:
    from sb3_frl.algorithms.base import FederatedAlgorithm


def plan(model: FederatedAlgorithm, total_timesteps: int | None, *, from_start: bool) -> None:
    steps = model.default_timesteps if total_timesteps is None else int(total_timesteps)
    for group in model.server.groups:
        group.budget.plan(model.settings.n_rounds, steps, from_start=from_start)


def policy_structure(model: FederatedAlgorithm) -> tuple[list[bool], list[int]]:
    modules = list(model.policy.modules())
    hooks = [key for module in modules for key in (*module._forward_hooks, *module._forward_pre_hooks)]
    return [parameter.requires_grad for parameter in model.policy.parameters()], hooks


def follow_env_changes(model: FederatedAlgorithm) -> None:
    if model.remote_sites is None or model._environment is not None:
        model.environment.follow_changes()


def _follow_policy_changes(model: FederatedAlgorithm) -> None:
    structure = policy_structure(model)
    if structure[0] != model._structure[0]:
        raise ValueError("Which parameters learn is fixed at construction: freeze them in the policy's __init__")
    if structure != model._structure and model.remote_sites is None:
        model.environment.update(model.server.seed)
        model._structure = structure


def train(model: FederatedAlgorithm, given: MaybeCallback, log_interval: int | None, bar: bool) -> None:
    server, budget = model.server, model.server.groups[0].budget
    _follow_policy_changes(model)
    server.discard_round()
    callback: BaseCallback = model._init_callback(given)
    if bar:
        rounds = budget.rounds and callbacks.RoundBar(budget.rounds - budget.rounds_done)
        callback = model._init_callback(CallbackList([callback, rounds or ProgressBarCallback()]))
    model._total_timesteps = model.num_timesteps + round(budget.steps - budget.steps_done if budget.steps else 0)
    callback.on_training_start(
        {"self": model, "total_timesteps": model._total_timesteps, "tb_log_name": model.run_log.name}, globals()
    )
    try:
        with one_thread():
            going = True
            while going and not server.is_done:
                callback.on_rollout_start()
                if given is not None:
                    follow_env_changes(model)
                previous_steps = model.num_timesteps
                report = _run_round(model) if model.remote_sites is None else _run_remotely(model, model.remote_sites)
                logs.log_round(model, report, log_interval)
                if given is not None or bar:
                    going = callbacks.after_round(callback, model, report, previous_steps)
    finally:
        server.discard_round()
        callback.on_training_end()


def _run_round(model: FederatedAlgorithm) -> RoundReport:
    server, environment = model.server, model.environment
    jobs = [Job(sent, sent.agents, server.adversary.poisons(sent.round)) for sent in server.broadcast()]
    replies = environment.sites.exchange(jobs, server.note_fault)
    with interrupts.postponed():
        for reply in replies:
            submit(model, reply)
        report = _finish_round(model)
        environment.sites.confirm(replies)
        # Our own programs have counted these steps, so they are real even where they are not plausible.
        model.num_timesteps += sum(int(group.claimed_steps.sum()) + group.step.n_steps for group in report.groups)
    return report


def _run_remotely(model: FederatedAlgorithm, sites: RemoteSites) -> RoundReport:
    for reply in sites.exchange(model.server.broadcast()):
        submit(model, reply)
    return finish_claimed_round(model)


def submit(model: FederatedAlgorithm, reply: Reply) -> str:
    if (verdict := model.server.submit(reply)) == "accepted":
        model.site_metrics.receive(reply)
    return verdict


def finish_claimed_round(model: FederatedAlgorithm) -> RoundReport:
    """Others have counted the steps, so only those that are plausible count."""
    with interrupts.postponed():
        report = _finish_round(model)
        model.num_timesteps += sum(group.n_steps for group in report.groups)
    return report


def _finish_round(model: FederatedAlgorithm) -> RoundReport:
    with threads.allowed(model.settings.n_workers or threads.n_cores()):
        report = model.server.finish_round(LazyServerAgent(lambda: model.environment.server_agent()))
    if model.site_metrics:
        report = model.site_metrics.add_to(report, model.groups, model.server.adversary.attackers(report.round))
    model.last_report, model._current_progress_remaining = report, model.server.progress_remaining
    model._n_updates += 1
    return report


def prepare_round(model: FederatedAlgorithm) -> None:
    """Once the budget is spent, the next round begins a new one, as a call of ``learn()`` would."""
    if model.server.is_done:
        plan(model, None, from_start=False)
        logs.open_logs(model)
    elif model.ep_info_buffer is None:
        logs.open_logs(model)
