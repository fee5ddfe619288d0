"""The ``sb3-frl`` command. Heavy imports wait until a command runs, so that ``--help`` is quick."""

import contextlib
import logging
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Byzantine-robust federated reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Progress = Annotated[bool, typer.Option(help="Show a progress bar.")]
Config = Annotated[str | None, typer.Option("--config", "-c", help="A config file, or a shipped one's name.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", "-s", metavar="KEY=VALUE", help="Change a setting, such as attack=trim.")
]
ServerFolder = Annotated[Path, typer.Argument(help="The server's folder.")]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="Import a module that registers parts of your own."),
]
AllowPickle = Annotated[bool, typer.Option("--allow-pickle", help="Load custom objects. This runs code from the file.")]


def _import(modules: list[str] | None, env: str | None = None) -> tuple[list[str], str | None]:
    """Import the modules, and return them with the env's id. An env typed as ``module:Env`` names one more."""
    module, colon, env_id = (env or "").rpartition(":")
    modules = [*(modules or []), *([module] if colon else [])]
    if modules:
        sys.path.insert(0, str(Path.cwd()))
    for module in modules:
        __import__(module.removesuffix(".py"))
    return modules, env_id or None


@app.command()
def train(
    env: Annotated[str | None, typer.Argument(help="A Gymnasium id. Not needed with --resume.")] = None,
    config: Config = None,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The run's folder. [default: runs/ENV_N]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the model in --out.")] = False,
    checkpoint_every: Annotated[float, typer.Option(min=0, help="Seconds between checkpoints.")] = 30.0,
    with_buffers: Annotated[
        bool, typer.Option("--save-replay-buffer", help="Also save Federated sites' buffers and optimisers.")
    ] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write TensorBoard logs to the run's folder.")
    ] = False,
    progress: Progress = True,
    allow_pickle: AllowPickle = False,
    modules: Imports = None,
) -> None:
    """Train a model, save it as OUT/model.zip and print its test reward. Ctrl-C saves it too."""
    from sb3_frl.algorithms.evaluation import evaluate
    from sb3_frl.experiments import single

    modules, env = _import(modules, env)
    settings = single.parse_overrides(overrides or [])
    opened = (
        single.reopen(out, env, config, settings, allow_pickle) if resume else single.start(out, env, config, settings)
    )
    with opened as training:
        model, path, _ = training
        if tensorboard:
            model.tensorboard_log = str(path.parent)
        if not single.train(training, checkpoint_every, progress, with_buffers):
            command = single.resume_command(path, modules, allow_pickle, overrides or [])
            command += " --save-replay-buffer" * with_buffers
            print(f"Interrupted after round {model.num_rounds}. Go on with: {command}", file=sys.stderr)
            raise typer.Exit(130)
    print(f"Saved {path}")
    print(f"Test reward: {evaluate(model):.1f} after {model.num_rounds} rounds and {model.num_timesteps:,} steps")


@app.command()
def evaluate(
    models: Annotated[list[Path], typer.Argument(help="Saved models or ensembles, or runs' folders.")],
    env: Annotated[str | None, typer.Option(help="A Gymnasium id. [default: the model's own env]")] = None,
    episodes: Annotated[int, typer.Option(min=1)] = 10,
    seed: int = 0,
    video: Annotated[
        Path | None, typer.Option(help="An .mp4 or .gif file for the first episode, with the models side by side.")
    ] = None,
    allow_pickle: AllowPickle = False,
    modules: Imports = None,
) -> None:
    """Print each saved model's test reward and, for an ensemble, its certified shares."""
    from sb3_frl.algorithms.evaluation import evaluate_and_certify
    from sb3_frl.experiments import single
    from sb3_frl.experiments.video import record

    _, env = _import(modules, env)
    loaded = {str(path): single.to_assess(path, env, allow_pickle) for path in models}
    for path, (model, env_id) in loaded.items():
        reward, shares = evaluate_and_certify(model, env_id, episodes, seed)
        print(f"{path}\n" * (len(loaded) > 1) + f"Test reward: {reward:.1f} over {episodes} episodes")
        for name, share in shares.items():
            print(f"{name}: {share:.3f}")
    if video is not None:
        record(loaded, video, seed)
        print(f"Wrote {video}")


@app.command()
def sweep(
    file: Annotated[str, typer.Argument(help="A sweep file, or a shipped one's name.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", help="The folder for results. Runs that it holds are not repeated.")
    ],
    workers: Annotated[int | None, typer.Option(min=1, help="Runs at a time. [default: one for each core]")] = None,
    cluster: Annotated[str | None, typer.Option(help="The address of a Ray cluster to run on.")] = None,
    with_report: Annotated[bool, typer.Option("--report/--no-report", help="Write the report at the end.")] = True,
    progress: Progress = True,
    modules: Imports = None,
) -> None:
    """Run a grid of settings over seeds, and write OUT/results.csv and OUT/report.html."""
    from sb3_frl.experiments import runner

    _import(modules)
    rows = runner.sweep(file, out, n_workers=workers, cluster=cluster, progress_bar=progress)
    failed = [row for row in rows if row["error"]]
    print(f"{len(rows) - len(failed)} of {len(rows)} runs are in {out / 'results.csv'}")
    if with_report and len(failed) < len(rows):
        try:
            report(out)
        except ImportError as error:
            print(f"No report was written. {error}", file=sys.stderr)
    if failed:
        raise ValueError(
            f"{len(failed)} runs failed, and the same command tries them again. The first: {failed[0]['error']}"
        )


@app.command()
def report(folder: Annotated[Path, typer.Argument(help="A sweep's folder.")]) -> None:
    """Write results.csv, report.html, figures and tables for a sweep, finished or not."""
    from sb3_frl.experiments.report import report as write

    print(f"Wrote {write(folder)}")


@app.command()
def serve(
    env: Annotated[str, typer.Argument(help="A Gymnasium id or MODULE:FUNCTION, for the spaces.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The server's folder. A run in it is carried on.")],
    sites: Annotated[int | None, typer.Option(min=1, help="The number of sites to invite.")] = None,
    config: Config = None,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="The interface to listen on: 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="0 for a free one. [default: the folder's last, or 8443]")
    ] = None,
    address: Annotated[str | None, typer.Option(help="The server's name as the sites know it.")] = None,
    certificate: Annotated[Path | None, typer.Option(help="A PEM file. [default: the server makes its own]")] = None,
    key: Annotated[Path | None, typer.Option(help="The certificate's key, as a PEM file.")] = None,
    linger: Annotated[float, typer.Option(min=0, help="Seconds to wait at the end for absent sites.")] = 30.0,
    tensorboard: Annotated[bool, typer.Option(help="Write TensorBoard logs to the folder.")] = True,
    progress: Annotated[bool, typer.Option(help="Show the sites as they work.")] = True,
    allow_pickle: AllowPickle = False,
    modules: Imports = None,
) -> None:
    """Train with real sites over HTTPS. Writes OUT/invitations/, one file for each site, and OUT/model.zip."""
    from sb3_frl import network
    from sb3_frl.experiments import single
    from sb3_frl.network import commands, terminal

    _import(modules, env)
    with commands.open_run(out, env, sites, config, single.parse_overrides(overrides or []), allow_pickle) as training:
        model = training.model
        if tensorboard and model.tensorboard_log is None:
            model.tensorboard_log = str(out)
        with network.serve(
            model, out, host=host, port=port, address=address, certificate=certificate, key=key, linger=linger
        ) as service:
            commands.invite_up_to(out, sites or 0)
            print(f"Serving at {service.address}. Give each site one file from {service.invitations[0].parent}")
            print(f"That is also the status page: any user name, the password in {service.operator_secret}", flush=True)
            with terminal.watching(service.status) if progress else contextlib.nullcontext():
                finished = single.train(training, math.inf, progress_bar=False)
            if not finished:
                print(f"Interrupted after round {model.num_rounds}. The same command carries on", file=sys.stderr)
                raise typer.Exit(130)
            print(f"Saved {training.path} after {model.num_rounds} rounds. Handing it to the sites", flush=True)


@app.command()
def join(
    invitation: Annotated[Path, typer.Argument(help="This site's file from the server's invitations folder.")],
    env: Annotated[str, typer.Option(help="A Gymnasium id, or MODULE:FUNCTION that returns an env.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The site's folder. A run in it is carried on.")],
    env_kwargs: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="An argument of the env, such as g=9.8.")
    ] = None,
    name: Annotated[str, typer.Option(help="What the operator sees beside this site's id.")] = "",
    address: Annotated[str | None, typer.Option(help="https://HOST:PORT. [default: the invitation's]")] = None,
    max_parameters: Annotated[int | None, typer.Option(help="The largest model to accept.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="The most env steps in a round to accept.")] = None,
    max_buffer_bytes: Annotated[int | None, typer.Option(help="The most memory for observations to accept.")] = None,
    share_errors: Annotated[
        bool, typer.Option("--share-errors", help="Tell the server an error's text, and not only its type.")
    ] = False,
    patience: Annotated[float, typer.Option(min=0, help="Give up after so many seconds with no server.")] = math.inf,
    personalize: Annotated[
        bool, typer.Option("--personalize", help="Then tune the model on this env, and save OUT/personal.pth.")
    ] = False,
    device: str = "auto",
    modules: Imports = None,
) -> None:
    """Train as one site of a server, in your own env, and save the finished model as OUT/model.zip."""
    from sb3_frl import network, registry
    from sb3_frl.experiments import single
    from sb3_frl.network import commands

    _import(modules, env)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sb3_frl.site").setLevel(logging.INFO)
    most = {"max_parameters": max_parameters, "max_steps": max_steps, "max_buffer_bytes": max_buffer_bytes}
    model = network.join(
        invitation,
        commands.site_env(env, single.parse_overrides(env_kwargs or [])),
        out,
        name=name,
        address=address,
        limits=registry.build(network.Limits, {limit: value for limit, value in most.items() if value is not None}),
        share_errors=share_errors,
        patience=patience,
        device=device,
    )
    print(f"Saved {out / single.MODEL} after {model.num_rounds} rounds")
    if personalize:
        (policy,) = model.personalize(agents=[0])
        policy.save(str(out / "personal.pth"))
        kept, shared, tuned = policy.personalization  # type: ignore[misc]
        choice = "tuned" if kept else "shared"
        print(f"Test reward: {shared:.1f} shared, {tuned:.1f} tuned. Saved the {choice} one as {out / 'personal.pth'}")


@app.command()
def invite(folder: ServerFolder) -> None:
    """Invite one more site, also during a run. It takes the place of a revoked one, if there is any."""
    from sb3_frl import network

    print(f"Wrote {network.invite(folder)}")


@app.command()
def revoke(folder: ServerFolder, agent: Annotated[int, typer.Argument(help="The site's agent id.")]) -> None:
    """Refuse a site's secret from now on, also during a run."""
    from sb3_frl import network

    network.revoke(folder, agent)
    print(f"Agent {agent} is revoked")


@app.command("list")
def list_(modules: Imports = None) -> None:
    """List the rules, attacks, estimators, server steps, metrics, configs and sweeps, with their options."""
    from sb3_frl.experiments.catalogue import catalogue

    _import(modules)
    print(catalogue())


def main() -> None:
    try:
        app()
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"Error: {error}")
    except RuntimeError as error:
        from sb3_frl.errors import TooFewAgentsError

        if isinstance(error, TooFewAgentsError):
            sys.exit(f"Error: {error}")
        raise


if __name__ == "__main__":
    main()
