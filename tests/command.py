"""The `syncline` command, run in this process."""

import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from syncline.cli.main import main
from syncline.config.document import to_yaml


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def syncline(command, config, *arguments):
    """Any error that would show a traceback is raised here."""
    path = Path(f"{config.output_dir}.yaml")
    path.write_text(to_yaml(config.model_dump(by_alias=True, exclude_unset=True)))
    with (
        mock.patch.object(sys, "argv", ["syncline", command, str(path), *arguments]),
        mock.patch.dict(os.environ),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return Ended(ending.value.code, out.getvalue(), err.getvalue())
