"""The `syncline` command. Each command reads its config before it imports torch, so mistakes answer at once."""

import json
import logging
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from syncline.cli import checkpoint, report
from syncline.cli.init import init
from syncline.config.load import load_config
from syncline.errors import SynclineError
from syncline.report.text import inert

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(checkpoint.app, name="checkpoint")
app.command()(init)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Changes to the config, as YAML.")
]
AsJson = Annotated[bool, typer.Option("--json", help="End with the figures as one line of JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"syncline {metadata.version('syncline')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Post-training for language models."""


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train. The same command again resumes."""
    loaded = load_config(config, overrides or ())
    from syncline.recipes import commands

    commands.train(loaded, loaded.rewards, None)


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[
        int | None, typer.Option(min=0, help="In RL, how many rows' outputs to show; 3 by default.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score the model on data.eval, and show sample outputs."""
    loaded = load_config(config, overrides or ())
    from syncline.recipes import commands

    metrics = commands.evaluate(loaded, show)
    if as_json:
        print(json.dumps(metrics))


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    layers: Annotated[int | None, typer.Option(help="Use only the model's first layers.")] = None,
) -> None:
    """Compare this layout with one process, in float32. Exits 1 if they differ."""
    loaded = load_config(config, overrides or ())
    from syncline.recipes import check

    findings = check.check(loaded, layers)
    for finding in findings:
        print(f"{'ok' if finding.passed else 'DIFFERS':<8}{finding.text}")
    if not all(finding.passed for finding in findings):
        raise typer.Exit(1)


@app.command()
def plan(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Predict ranks, memory, sync bytes and the pipeline's bubble. Starts nothing and loads no weights."""
    loaded = load_config(config, overrides or ())
    from syncline.cli import plan as printing
    from syncline.recipes.plan import make_plan

    planned = make_plan(loaded)
    print(printing.as_text(planned))
    if as_json:
        print(json.dumps(printing.as_json(planned)))


app.command()(report.report)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress bar swaps sys.stderr to keep lines above itself.
        print(f"warning: {inert(record.getMessage())}", file=sys.stderr)


def main() -> None:
    logger, warnings = logging.getLogger("syncline"), _Warnings(logging.WARNING)
    logger.addHandler(warnings)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except SynclineError as error:
        print(f"error: {inert(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    finally:
        logger.removeHandler(warnings)
