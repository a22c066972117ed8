"""`syncline report`."""

from pathlib import Path
from typing import Annotated

import typer

from syncline.cli.output import say
from syncline.errors import InputError


def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Each run's output_dir.")],
    output: Annotated[
        Path | None,
        typer.Option(help="By default report.html: in the run's folder or, for several, in the current one."),
    ] = None,
) -> None:
    """Write one self-contained HTML page of a run, or of several overlaid."""
    from syncline.report.folder import REPORT
    from syncline.report.history import read_config
    from syncline.report.page import write_report

    output = output or (run_dirs[0] if len(run_dirs) == 1 else Path.cwd()) / REPORT
    if output.suffix not in (".html", ".htm"):  # a slip would replace one of the run's own files
        raise InputError(f"--output {output} is not an HTML file's name. Use one that ends in .html.")
    for path in run_dirs:
        read_config(path)  # refuses one that `train` would
    write_report(run_dirs, output)
    say(f"The report is {output}")
