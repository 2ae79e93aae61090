"""The commands that move records in and out of Kafka."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from slatewise.commands.options import (
    Broker,
    ConfigFile,
    DataDir,
    Overrides,
    Recording,
    settings_from,
    size_of,
    time_ms,
)

_TIME = "ISO 8601, or an epoch time"


def topics_command(broker: Broker = None, config: ConfigFile = None, overrides: Overrides = None) -> None:
    """Create the topics that are missing, check them all, and show the workers' lag."""
    from slatewise.terminal import show_table
    from slatewise.workers.topics import all_topic_names, ensure_topics, lags

    settings = settings_from(config, overrides, broker=broker)
    topics = list(ensure_topics(settings, all_topic_names(settings)).values())
    by_partition, rows = lags(settings, topics), []
    for topic in sorted(topics):
        records, lag = zip(*(sizes for p, sizes in by_partition.items() if p.topic == topic.name), strict=True)
        rows.append((topic.name, topic.partitions, f"{sum(records):,}", "" if None in lag else f"{sum(lag):,}"))
    show_table(f"Topics at {settings.kafka.bootstrap_servers}", ("topic", "partitions", "records", "lag"), rows)


def publish_command(
    recording: Recording,
    speed: Annotated[
        float | None, typer.Option(min=1e-6, help="Keep the events' spacing, this many times faster.")
    ] = None,
    broker: Broker = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Send a recording into Kafka."""
    from slatewise.features.errors import SlatewiseError
    from slatewise.terminal import progress_bar, say
    from slatewise.workers.publishing import publish

    settings = settings_from(config, overrides, broker=broker)
    with progress_bar("publishing", size_of(recording)) as progress:
        done = publish(settings, recording, speed, progress)
    say(f"Published {done.items:,} items and {done.events:,} events to {settings.kafka.bootstrap_servers}.")
    if done.invalid:
        say(f"{done.invalid:,} of them are invalid, and will become dead letters: `slatewise check` says why.")
    if done.too_large:
        raise SlatewiseError(f"these lines are past the limit of 1 MiB, and were not sent: {done.too_large[:20]}")


def record_command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The recording to write (.jsonl or .gz).")],
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help=f"The first event time: {_TIME}.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Only events before this time.")] = None,
    from_offset: Annotated[int | None, typer.Option(min=0, help="The first offset, in every partition.")] = None,
    until_offset: Annotated[int | None, typer.Option(min=0, help="Only offsets below this.")] = None,
    snapshot: Annotated[Path | None, typer.Option(help="Save users' state here, and record what follows it.")] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="Also take what arrives in this time. Ctrl-C ends it early.")
    ] = 0,
    pseudonymise: Annotated[bool, typer.Option("--pseudonymise", help="Replace users' ids with keyed hashes.")] = False,
    key_file: Annotated[
        Path | None, typer.Option(help="Their key, for the same names each time. Unset: a random one.")
    ] = None,
    data_dir: DataDir = None,
    broker: Broker = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Save the catalogue and a stretch of events as a recording. By default, all that Kafka has."""
    import secrets

    from slatewise.terminal import progress_bar, say
    from slatewise.workers.recorder import Recorder, Stretch
    from slatewise.workers.service import stop_on_signals

    settings = settings_from(config, overrides, data_dir, broker)
    key = key_file.read_bytes().strip() if key_file else secrets.token_bytes() if pseudonymise else None
    if key == b"":
        raise typer.BadParameter("the file is empty", param_hint="--key-file")
    stretch = Stretch(time_ms("--from", start), time_ms("--until", until), from_offset, until_offset, seconds)
    with progress_bar("recording", None):
        done = Recorder(settings, stretch, key).record(output, snapshot, stop_on_signals() if seconds else None)
    say(f"Wrote {done.items:,} items and {done.events:,} events to {output}.")
    if done.invalid:
        say(f"{done.invalid:,} records were invalid. Those that fit a line are kept, unless mapped or pseudonymised.")
    if snapshot:
        say(f"Wrote {done.users:,} users to {snapshot}. Replay both: slatewise replay {output} --snapshot {snapshot}")


def tail_command(
    dead_letters: Annotated[bool, typer.Option("--dead-letters", help="Show dead letters, not slates.")] = False,
    user: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    from_start: Annotated[bool, typer.Option("--from-start", help="Begin with the oldest, not the last few.")] = False,
    follow: Annotated[bool, typer.Option(help="Wait for more.")] = True,
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=1, help="Stop after this many.")] = None,
    broker: Broker = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Print slates or dead letters as they arrive, as JSON Lines."""
    from itertools import islice

    from slatewise.terminal import printable
    from slatewise.workers.tailing import tail

    settings = settings_from(config, overrides, broker=broker)
    for line in islice(
        tail(settings, dead_letters=dead_letters, user=user, from_start=from_start, follow=follow), limit
    ):
        print(printable(line) if sys.stdout.isatty() else line, flush=True)


def resend_command(broker: Broker = None, config: ConfigFile = None, overrides: Overrides = None) -> None:
    """After a fix, send the dead letters back to their topics. Each is sent once."""
    from slatewise.terminal import say
    from slatewise.workers.publishing import resend_dead_letters

    say(f"Sent {resend_dead_letters(settings_from(config, overrides, broker=broker)):,} dead letters again.")
