import importlib.util
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def template():
    """template(name) -> a real model's chat template, from TRL's collection."""
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return lambda name: (folder / f"{name}.jinja").read_text()
