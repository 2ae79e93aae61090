"""The long-running commands."""

from typing import Annotated

import typer

from slatewise.commands.options import Broker, ConfigFile, DataDir, Overrides, settings_from


def worker_command(
    data_dir: DataDir = None, broker: Broker = None, config: ConfigFile = None, overrides: Overrides = None
) -> None:
    """Read events from Kafka, keep features in Feast, and send slates."""
    from slatewise.workers.service import ending_process, run_worker

    settings = settings_from(config, overrides, data_dir, broker)
    with ending_process():
        run_worker(settings)


def trainer_command(
    once: Annotated[bool, typer.Option("--once", help="Train now, on whatever is new, and exit.")] = False,
    data_dir: DataDir = None,
    broker: Broker = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Store the feature log, and retrain the models on their schedules."""
    from slatewise.terminal import say
    from slatewise.workers.service import ending_process
    from slatewise.workers.trainer import run_trainer

    settings = settings_from(config, overrides, data_dir, broker)
    with ending_process():
        trainings = run_trainer(settings, once)
        if once:
            say("\n".join(map(str, trainings)) or "Nothing to train on: no watch was logged since the last training.")


def up_command(
    data_dir: DataDir = None, broker: Broker = None, config: ConfigFile = None, overrides: Overrides = None
) -> None:
    """Run one worker and one trainer."""
    from slatewise.workers.supervisor import supervise

    settings = settings_from(config, overrides, data_dir, broker)
    named = {"--data-dir": data_dir, "--broker": broker, "--config": config}
    arguments = [f"{flag}={value}" for flag, value in named.items() if value] + [f"--set={o}" for o in overrides or ()]
    raise typer.Exit(supervise(settings, arguments))
