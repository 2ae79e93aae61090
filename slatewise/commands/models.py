"""List, pin and roll back models."""

from typing import TYPE_CHECKING, Annotated

import typer

from slatewise.commands.options import ConfigFile, DataDir, Overrides, settings_from

if TYPE_CHECKING:
    from slatewise.models.files import Kind, Manifest

app = typer.Typer(help="List, pin and roll back models.")
KindArgument = Annotated[str, typer.Argument(metavar="[intent|candidates]")]


def _kind(name: str) -> "Kind":
    from slatewise.models.files import KINDS

    for kind in KINDS:
        if kind == name:
            return kind
    raise typer.BadParameter(f"the kinds are {' and '.join(KINDS)}")


def _summary(manifest: "Manifest") -> str:
    if manifest.kind == "candidates":
        return f"nDCG@50 {manifest.metrics.get('next_watch', {}).get('ndcg', 0):.4f}"
    auc = manifest.metrics.get("exploration", {}).get("auc")
    return (f"AUC {auc:.3f}; " if auc else "") + f"heads: {', '.join(manifest.details.get('served', ())) or 'none'}"


@app.callback(invoke_without_command=True)
def _models(
    context: typer.Context, data_dir: DataDir = None, config: ConfigFile = None, overrides: Overrides = None
) -> None:
    if not context.invoked_subcommand:
        list_command(data_dir, config, overrides)
    elif data_dir or config or overrides:
        raise typer.BadParameter(f"give the settings after `{context.invoked_subcommand}`")


@app.command("list")
def list_command(data_dir: DataDir = None, config: ConfigFile = None, overrides: Overrides = None) -> None:
    """Show every version, and which are served."""
    from slatewise.models.files import KINDS, RefusedModelError
    from slatewise.terminal import say, show_table
    from slatewise.workers.assembly import make_model_loader

    loader = make_model_loader(settings_from(config, overrides, data_dir))
    for kind in KINDS:
        rows = []
        for version in loader.files.versions(kind):
            state = "refused" if version in loader.refused else "serving" if version == loader.version(kind) else ""
            try:
                m = loader.files.manifest(kind, version)
                rows.append(
                    (version, state, f"{m.created:%Y-%m-%d %H:%M}", f"{m.examples:,}", f"{m.skewness:.2f}", _summary(m))
                )
            except RefusedModelError as error:
                rows.append((version, "refused", "", "", "", str(error)))
        title = f"{kind}: serving {loader.version(kind)}{' (pinned)' if loader.files.pinned(kind) else ''}"
        if rows:
            show_table(title, ("version", "", "trained (UTC)", "examples", "skewness", "held out"), rows)
        else:
            say(f"{title}; no model in {loader.files.folder.url}")


@app.command("pin")
def pin_command(
    version: Annotated[str, typer.Argument(help="A version, or `counts` or `catalog` for no model.")],
    data_dir: DataDir = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Have every worker serve this version, until it is unpinned."""
    from slatewise.models.files import kind_of
    from slatewise.terminal import say
    from slatewise.workers.assembly import make_model_loader

    loader, kind = make_model_loader(settings_from(config, overrides, data_dir)), kind_of(version)
    loader.load(kind, version)  # a version that cannot be served is not pinned
    loader.files.pin(kind, version)
    say(f"Pinned {version}. Newer models are not served until `slatewise models unpin {kind}`.")


@app.command("rollback")
def rollback_command(
    kind: KindArgument = "intent", data_dir: DataDir = None, config: ConfigFile = None, overrides: Overrides = None
) -> None:
    """Pin the version before the one being served."""
    from slatewise.features.errors import SlatewiseError
    from slatewise.models.files import NO_MODEL
    from slatewise.workers.assembly import make_model_loader

    loader, which = make_model_loader(settings_from(config, overrides, data_dir)), _kind(kind)
    versions = [NO_MODEL[which], *loader.files.versions(which)]
    if not (place := versions.index(loader.version(which))):
        raise SlatewiseError(f"no {kind} model is being served, so there is nothing to roll back")
    pin_command(versions[place - 1], data_dir, config, overrides)


@app.command("unpin")
def unpin_command(
    kind: KindArgument = "intent", data_dir: DataDir = None, config: ConfigFile = None, overrides: Overrides = None
) -> None:
    """Go back to serving the newest version."""
    from slatewise.terminal import say
    from slatewise.workers.assembly import make_model_files

    make_model_files(settings_from(config, overrides, data_dir)).pin(_kind(kind), None)
    say(f"The newest {kind} model is served.")
