"""`syncline migrate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from syncline.cli.output import complain, say
from syncline.config.limits import MOST_RANKS


def migrate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A YAML file for TRL or verl.")],
    algorithm: Annotated[
        str | None, typer.Option(help="Such as sft, dpo or grpo. By default it is told from the file.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=MOST_RANKS, help="The devices that it ran on. TRL's batch grows with them."),
    ] = None,
) -> None:
    """Print the config for a TRL or verl file, and list the keys that aren't carried over."""
    from syncline.migration import migrate, page

    translation = migrate.migrate(str(file), algorithm, gpus)
    say(page.page(translation, str(file)))
    if not sys.stdout.isatty():
        for warning in page.warnings(translation):
            complain("warning", warning)
